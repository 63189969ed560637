"""CSV, text, Delta tables and flat token files, each against the usual way to read them."""

import functools
import importlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import contenders
import data
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch
from harness import Result, isolated, medians, show, timed, versus

from pipeline import Loader
from stages import Batch, Collate, ReadCsv, ReadParquet, ReadText, ReadTokens, Shuffle

SIZE, LENGTH, PACKS = 64, 2048, 8


def ours_csv(paths: list[str]) -> Result:
    """Rows a second, with the indexing."""
    recipe = ReadCsv(paths) | Shuffle(window=contenders.BUFFER) | Batch(SIZE)
    return timed(lambda: (len(batch["text"]) for batch in Loader(recipe)))


def datasets_csv(paths: list[str]) -> Result:
    """The same from `datasets` streaming and a DataLoader."""
    import datasets

    rows = datasets.load_dataset("csv", data_files=paths, streaming=True, split="train")
    loader = torch.utils.data.DataLoader(rows.shuffle(0, buffer_size=contenders.BUFFER), SIZE)
    return timed(lambda: (len(batch["text"]) for batch in loader))


def ours_text(paths: list[str]) -> Result:
    """Lines a second, with the indexing."""
    recipe = ReadText(paths) | Shuffle(window=contenders.BUFFER) | Batch(SIZE)
    return timed(lambda: (len(batch["text"]) for batch in Loader(recipe)))


def datasets_text(paths: list[str]) -> Result:
    """The same from `datasets` streaming and a DataLoader."""
    import datasets

    rows = datasets.load_dataset("text", data_files=paths, streaming=True, split="train")
    loader = torch.utils.data.DataLoader(rows.shuffle(0, buffer_size=contenders.BUFFER), SIZE)
    return timed(lambda: (len(batch["text"]) for batch in loader))


def _token_job(paths: str | list[str]) -> Result:
    recipe = ReadParquet(paths) | Shuffle() | Batch(SIZE) | Collate(contenders.LONGEST)
    return timed(lambda: contenders.sizes(Loader(recipe)))


def with_log(paths: list[str]) -> Result:
    """The token job from a Delta table. Reading its log is on the clock."""
    importlib.import_module("deltalake")
    return _token_job(str(Path(paths[0]).parent))


def without_log(paths: list[str]) -> Result:
    """The same from a list of that table's files."""
    return _token_job(paths)


def ours_tokens(paths: list[str]) -> Result:
    """Rows of `LENGTH` tokens a second."""
    rows = ReadTokens(paths, dtype="uint16", length=LENGTH) | Shuffle(window="all")
    recipe = rows | Batch(PACKS, "drop") | Collate(columns=["input_ids"])
    return timed(lambda: (len(batch["input_ids"]) for batch in Loader(recipe)))


def _from_a_map(path: str, batch: Callable[[np.ndarray, np.ndarray], torch.Tensor]) -> Result:
    rows = np.memmap(path, "<u2", "r").reshape(-1, LENGTH)

    def batches() -> Iterator[int]:
        order = np.random.default_rng(0).permutation(len(rows))
        for at in range(0, len(rows) - PACKS + 1, PACKS):
            yield len(batch(rows, order[at : at + PACKS]))

    return timed(batches)


def stacking_loop(paths: list[str]) -> Result:
    """The same from a memory map, by stacking a tensor for each row, as nanoGPT does."""

    def stacked(rows: np.ndarray, chosen: np.ndarray) -> torch.Tensor:
        return torch.stack([torch.from_numpy(rows[n].astype(np.int64)) for n in chosen])

    return _from_a_map(paths[0], stacked)


def gathering_loop(paths: list[str]) -> Result:
    """The same with one numpy gather for each batch, which is the least that can be done."""

    def gathered(rows: np.ndarray, chosen: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.asarray(rows)[chosen].astype(np.int64))

    return _from_a_map(paths[0], gathered)


def _write(root: Path) -> dict[str, list[str]]:
    """Ten copies each of the text as CSV, of it as lines and of half the tokens; and a table."""
    import deltalake

    texts = pa.concat_tables([pq.read_table(data.files("text"))] * 2)
    pyarrow.csv.write_csv(texts.append_column("id", [range(len(texts))]), root / "0.csv")
    (root / "0.txt").write_text("\n".join(texts["text"].to_pylist()), errors="replace")
    values, _, lengths = contenders.ragged(pq.read_table(data.files("tokens")))
    values[: lengths.sum() // 2 // LENGTH * LENGTH].astype("<u2").tofile(root / "0.bin")
    files = {kind: [str(root / f"{n}.{kind}") for n in range(10)] for kind in ("csv", "txt", "bin")}
    for first, *others in files.values():
        for other in others:
            shutil.copy(first, other)
    table = shutil.copytree(Path(data.files("tokens")[0]).parent, root / "table")
    deltalake.convert_to_deltalake(table)
    return files | {"table": sorted(map(str, table.glob("*.parquet")))}


def measures(root: Path, rounds: int) -> Iterator[list[str]]:
    """Each ratio beside its target."""
    files = _write(root)
    for label, target, paths, *both in [
        ("CSV, over `datasets` and DataLoader", 3, files["csv"], ours_csv, datasets_csv),
        ("Text, over `datasets` and DataLoader", 5, files["txt"], ours_text, datasets_text),
        ("A Delta table, over its files", 0.95, files["table"], with_log, without_log),
        ("Flat tokens, over stacking rows", 0.9, files["bin"][:1], ours_tokens, stacking_loop),
        ("Flat tokens, over one gather", None, files["bin"][:1], ours_tokens, gathering_loop),
    ]:
        runs = {each.__name__: functools.partial(isolated, each, paths) for each in both}
        ours, peer = (result["rate"] for result in medians(runs, rounds).values())
        yield [
            f"{label} ({ours:,.0f} rows/s)",
            *(versus(ours / peer, target) if target else [f"{ours / peer:.2f}x"]),
        ]
    for label, job, paths in [
        ("CSV", ours_csv, files["csv"]),
        ("tokens", ours_tokens, files["bin"]),
    ]:
        small, large = (isolated(job, some, memory=True)["memory"] for some in (paths[:1], paths))
        label = f"Peak memory for {label} at ten times the size: {small:.0f} to {large:.0f} MB"
        yield [label, *versus(large / small, 1.2, at_most=True)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rounds = int(sys.argv[1]) if sys.argv[1:] else 3
        show(["Measure", "Result", "Target", "Met"], measures(Path(folder), rounds))
