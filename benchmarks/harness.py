"""Runs each contender in a process of its own, in turns, and prints tables."""

import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
from tabulate import tabulate

Result = dict[str, float]
LEAST_SECONDS = 4  # a quick contender makes several passes
MOST_SECONDS = 10  # a slow one is rated on what it has done by then
HEADLINES = Path(__file__).parent / "data/headlines.json"


def isolated(
    function: Callable[..., Result], *arguments: Any, memory: bool = False, **environment: str
) -> Result:
    """The result of a function in a new process, and on request its peak memory in MB.

    Memory is the proportional set size of the process and its workers, sampled every 50 ms.
    Sampling slows the process down, so rates come from other runs.
    """
    module = Path(sys.modules[function.__module__].__file__ or "").stem
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        code = (
            f"import json, {module}; result = {module}.{function.__name__}(*{arguments!r}); "
            f"json.dump(result, open({str(result)!r}, 'w'))"
        )
        environment = {
            **os.environ,
            "EVENFEED_CACHE": folder,
            "HF_DATASETS_CACHE": folder,
            **environment,
        }
        process = psutil.Popen(
            [sys.executable, "-c", code],
            cwd=Path(__file__).parent,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        peak = [0]
        watcher = threading.Thread(target=_watch, args=(process, peak, memory))
        watcher.start()
        output = process.communicate()[0].decode()
        watcher.join()
        if not result.exists():
            raise RuntimeError(f"{function.__name__}{arguments} failed:\n{output[-3000:]}")
        return {"memory": peak[0] / 1e6, **json.loads(result.read_text())}


def _watch(process: psutil.Popen, peak: list[int], wanted: bool) -> None:
    while wanted and process.returncode is None:
        try:
            family = [process, *process.children(recursive=True)]
            peak[0] = max(peak[0], sum(member.memory_full_info().pss for member in family))
        except psutil.Error:
            pass
        time.sleep(0.05)


def warm_up_pyarrow() -> None:
    """Keep pandas' import off the clock. pyarrow imports it when it makes its first array."""
    pa.array([0])


def timed(batches: Callable[[], Iterable[int]], least_seconds: float = LEAST_SECONDS) -> Result:
    """Rate a source of batch sizes over whole passes, each from its start to its last batch."""
    gc.collect()  # or the imports' objects set off a full collection on the clock
    rows, first, elapsed, began = 0, 0.0, 0.0, time.perf_counter()
    while elapsed <= least_seconds:
        for size in batches():
            rows, elapsed = rows + size, time.perf_counter() - began
            first = first or elapsed
            if elapsed > MOST_SECONDS:
                break
    return {"rate": rows / elapsed, "first": first, "rows": rows}


def medians(runs: dict[str, Callable[[], Result]], rounds: int) -> dict[str, Result]:
    """Run all in turn several times, so that a slow spell of the machine hits them alike."""
    results = [{name: run() for name, run in runs.items()} for _ in range(rounds)]
    return {
        name: {key: statistics.median(each[name][key] for each in results) for key in first}
        for name, first in results[0].items()
    }


def show(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table."""
    print(tabulate(list(rows), headers, "github", disable_numparse=True), end="\n\n", flush=True)


def headline(job: str, peer: str, ratio: float) -> None:
    """Keep Evenfeed's rate over a peer's, for `chart.py`."""
    kept = json.loads(HEADLINES.read_text()) if HEADLINES.exists() else {}
    HEADLINES.write_text(json.dumps(kept | {f"{job}, over {peer}": ratio}))


def versus(value: float, target: float, unit: str = "x", at_most: bool = False) -> list[str]:
    """A measurement, its target, and whether it meets it."""
    met = value <= target if at_most else value >= target
    return [
        f"{value:,.2f}{unit}",
        f"{'<=' if at_most else '>='} {target:,g}{unit}",
        "yes" if met else "NO",
    ]
