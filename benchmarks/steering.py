"""What it costs to steer a run, and to ask about its past."""

import json
import time

import data
import numpy as np
from harness import show, versus, warm_up_pyarrow

from pipeline import Loader
from stages import Collate, GlobalBatch, Mix, Pack, ReadParquet, Repeat, Shuffle, SplitByNode

NAMES, SIZE, LENGTH, STEPS, EVERY = "abcde", 64, 2048, 300, 100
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


def run(running: Loader, is_steered: bool = False) -> None:
    """Take `STEPS` updates."""
    for _ in running:
        if running.step == STEPS:
            return
        if is_steered and running.step % EVERY == 0:
            running.steer(weights=weights())


def resume(state: dict[str, object]) -> None:
    """Take one update after a state."""
    (resumed := loader()).load_state_dict(state)
    next(iter(resumed))


def main() -> None:
    """Print each figure beside its target."""
    warm_up_pyarrow()
    plain, steered, blocked, long = loader(), loader(), loader(), loader()
    blocked.steer(block={name: RANDOM.choice(data.TOKEN_ROWS, 20_000, False) for name in NAMES})
    usual = seconds(run, plain)
    for change in range(1000):
        long.steer(weights=weights(), after=change)
    long.seek(1000)
    sizes = [len(json.dumps(each.state_dict())) / 1e3 for each in (long, blocked)]
    lines = [
        ["New weights every 100 updates", *versus(usual / seconds(run, steered, True), 0.9)],
        ["The state after 1,000 changes", *versus(sizes[0], 200, " KB", at_most=True)],
        ["A resume after them", *versus(seconds(resume, long.state_dict()), 5, " s", at_most=True)],
        ["The state with 100,000 rows blocked", *versus(sizes[1], 1000, " KB", at_most=True)],
        ["The rate with them", *versus(usual / seconds(run, blocked), 0.9)],
        [
            "`find`, scaled to 100,000 updates",
            *versus(seconds(plain.find, 7, "a") * 100_000 / STEPS, 10, " s", at_most=True),
        ],
    ]
    plain.seen()
    plain.seek(STEPS + EVERY)
    ratio = seconds(plain.seen) / (usual / STEPS)
    lines.append(["`seen()` every 100 updates, over one update", *versus(ratio, 1, at_most=True)])
    show(["Measure", "Result", "Target", "Met"], lines)


if __name__ == "__main__":
    main()
