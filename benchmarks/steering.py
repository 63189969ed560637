"""What it costs to steer a run, and to ask about its past."""

import functools
import itertools
import json
import statistics
import time

import data
import numpy as np
from harness import Result, isolated, medians, show, versus, warm_up_pyarrow

from pipeline import Loader
from stages import Collate, GlobalBatch, Mix, Pack, ReadParquet, Repeat, Shuffle, SplitByNode

NAMES, SIZE, LENGTH, STEPS, EVERY = "abcde", 64, 2048, 1000, 100
RANDOM = np.random.default_rng(0)


def loader() -> Loader:
    """An endless mix of five sources of packs. Its census is taken beforehand."""
    rows = ReadParquet(data.files("tokens"))
    len(rows | Pack(LENGTH))
    packs = rows | Shuffle() | SplitByNode() | Repeat() | Pack(LENGTH)
    mix = Mix(dict.fromkeys(NAMES, packs), dict.fromkeys(NAMES, 1), "never")
    return Loader(mix | GlobalBatch(SIZE, 8) | Collate())


def weights() -> dict[str, float]:
    """Some new shares."""
    return dict(zip(NAMES, RANDOM.random(len(NAMES)).tolist(), strict=True))


def seconds(function: object, *arguments: object) -> float:
    """How long a call takes."""
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def run(is_steered: bool = False, is_blocked: bool = False) -> Result:
    """Updates a second, with the start on the clock, and the time of `seen` in updates."""
    running, asking = loader(), []
    if is_blocked:
        running.steer(block=blocked())
    began = time.perf_counter()
    for _ in itertools.islice(running, STEPS):
        if is_steered and running.step % EVERY == 0:
            running.steer(weights=weights())
    update = (time.perf_counter() - began) / STEPS
    running.seen()
    for _ in itertools.islice(running, 5 * EVERY):
        if running.step % EVERY == 0:
            asking.append(seconds(running.seen))
    return {"rate": 1 / update, "seen": statistics.median(asking) / update}


def blocked() -> dict[str, np.ndarray]:
    """100,000 rows in all."""
    return {name: RANDOM.choice(data.TOKEN_ROWS, 20_000, False) for name in NAMES}


def resume(state: dict[str, object]) -> None:
    """Take one update after a state."""
    (resumed := loader()).load_state_dict(state)
    next(iter(resumed))


def main(rounds: int = 3) -> None:
    """Print each figure beside its target."""
    warm_up_pyarrow()
    kinds = {"plain": (), "steered": (True,), "blocked": (False, True)}
    runs = medians({n: functools.partial(isolated, run, *k) for n, k in kinds.items()}, rounds)
    ratios = {name: each["rate"] / runs["plain"]["rate"] for name, each in runs.items()}
    changed, blocking, long = loader(), loader(), loader()
    blocking.steer(block=blocked())
    for change in range(1000):
        changed.steer(weights=weights(), after=change)
    changed.seek(1000)
    long.seek(100_000)
    sizes = [len(json.dumps(each.state_dict())) / 1e3 for each in (changed, blocking)]
    resuming, finding = seconds(resume, changed.state_dict()), seconds(long.find, 7, "a")
    lines = [
        ["New weights every 100 updates", *versus(ratios["steered"], 0.9)],
        ["The state after 1,000 changes", *versus(sizes[0], 200, " KB", at_most=True)],
        ["A resume after them", *versus(resuming, 5, " s", at_most=True)],
        ["The state with 100,000 rows blocked", *versus(sizes[1], 1000, " KB", at_most=True)],
        ["The rate with them", *versus(ratios["blocked"], 0.9)],
        ["`seen()` every 100 updates", *versus(runs["plain"]["seen"], 1, " updates", at_most=True)],
        ["`find` over 100,000 updates", *versus(finding, 10, " s", at_most=True)],
    ]
    show(["Measure", "Result", "Target", "Met"], lines)


if __name__ == "__main__":
    main()
