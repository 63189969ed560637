"""Decoding, cropping and resizing JPEGs: speed and memory against the usual loaders."""

import functools
import io
from pathlib import Path
from typing import Any

import data
import numpy as np
import pyarrow as pa
import torch
from harness import Result, headline, isolated, medians, show, timed, versus, warm_up_pyarrow
from PIL import Image
from torch.utils.data import DataLoader

from pipeline import Loader
from stages import Batch, Collate, Map, ReadParquet, Repeat, Shuffle

FOLDER, COUNT, SIZE = data.FOLDER / "images", 4800, 64


def build() -> None:
    """Pictures of 500 by 375 and about 90 KB: as files, as Parquet, and as WebDataset shards."""
    import webdataset

    if (FOLDER / "parquet").exists():
        return
    (FOLDER / "files").mkdir(parents=True, exist_ok=True)
    random, pictures = np.random.default_rng(0), []
    with webdataset.ShardWriter(str(FOLDER / "%d.tar"), COUNT // data.FILES, verbose=0) as shards:
        for number in range(COUNT):
            coarse = Image.fromarray(random.integers(0, 256, (94, 125, 3), np.uint8))
            coarse.resize((500, 375)).save(path := FOLDER / f"files/{number}.jpg", quality=84)
            pictures.append(path.read_bytes())
            shards.write({"__key__": str(number), "jpg": pictures[-1], "cls": number % 10})
    table = pa.table({"jpg": pictures, "label": np.arange(COUNT) % 10})
    data.write(table, FOLDER / "parquet", group_rows=100)


def pixels(content: bytes) -> np.ndarray:
    """The work that every contender does for a picture."""
    return np.array(Image.open(io.BytesIO(content)).resize((224, 224), 2, (60, 0, 435, 375)))


def _rate(loader: Any, field: Any) -> Result:
    def sizes() -> Any:
        for batch in loader:
            assert batch[field].shape[1:] == (224, 224, 3) and batch[field].dtype == torch.uint8
            yield len(batch[field])

    return timed(sizes)


def evenfeed(workers: int, threads: int | None = None) -> Result:
    """From Parquet, with the default window."""
    warm_up_pyarrow()
    decode = Map(lambda row: {"pixels": pixels(row["jpg"])}, remove_columns="jpg", threads=threads)
    recipe = ReadParquet(FOLDER / "parquet") | Shuffle() | decode | Batch(SIZE) | Collate()
    return _rate(Loader(recipe, workers), "pixels")


def _from_file(number: int) -> tuple[np.ndarray, int]:
    return pixels(Path(FOLDER, f"files/{number}.jpg").read_bytes()), number % 10


class _Files(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return COUNT

    def __getitem__(self, number: int) -> tuple[np.ndarray, int]:
        return _from_file(number)


def map_style() -> Result:
    """A DataLoader over files."""
    return _rate(DataLoader(_Files(), SIZE, shuffle=True, num_workers=2), 0)


def web_dataset() -> Result:
    """From tars, with a buffer of 1,000 in each worker."""
    import webdataset

    shards = webdataset.WebDataset(sorted(map(str, FOLDER.glob("*.tar"))), shardshuffle=data.FILES)
    batches = shards.shuffle(1000).to_tuple("jpg", "cls").map_tuple(pixels, int).batched(SIZE)
    return _rate(DataLoader(batches, None, num_workers=2), 0)


def spdl_threads() -> Result:
    """SPDL's pipeline over files, with the same function on two threads."""
    from spdl.pipeline import PipelineBuilder

    class Passes:
        def __iter__(self) -> Any:
            steps = PipelineBuilder().add_source(
                np.random.default_rng(0).permutation(COUNT).tolist()
            )
            steps = steps.pipe(_from_file, concurrency=2).aggregate(SIZE)
            built = steps.pipe(torch.utils.data.default_collate).add_sink(3).build(num_threads=3)
            with built.auto_stop():
                yield from built

    return _rate(Passes(), 0)


def reader_alone() -> Result:
    """What the rank's own process can feed to workers whose function costs nothing."""
    free = Map(lambda row: None, remove_columns="jpg")
    rows = ReadParquet(FOLDER / "parquet") | Shuffle() | Repeat()
    loader = Loader(rows | free | Batch(SIZE) | Collate(), 2)
    return timed(lambda: (len(batch.valid) for batch in loader))


CONTENDERS = {
    "Evenfeed, 2 workers": (evenfeed, 2),
    "Evenfeed, 4 workers": (evenfeed, 4),
    "Evenfeed, threads=2": (evenfeed, 0, 2),
    "map-style DataLoader, 2 workers": (map_style,),
    "WebDataset, 2 workers": (web_dataset,),
    "SPDL, 2 threads": (spdl_threads,),
    "Evenfeed, no decoding": (reader_alone,),
}


def main() -> None:
    """Print the rates, then the ratios."""
    build()
    found = medians({n: functools.partial(isolated, *call) for n, call in CONTENDERS.items()}, 3)
    for name, result in found.items():
        result["memory"] = isolated(*CONTENDERS[name], memory=True)["memory"]
    lines = ([name, f"{r['rate']:,.0f}", f"{r['memory']:,.0f} MB"] for name, r in found.items())
    show(["Contender", "Pictures/s", "Peak memory"], lines)
    two, four, threads, plain, tars, _, reader = found.values()
    headline("JPEGs on 2 workers", "a map-style DataLoader", two["rate"] / plain["rate"])
    each = sum(path.stat().st_size for path in FOLDER.glob("files/*")) / COUNT
    fed = f"Workers that the reader keeps busy ({reader['rate'] * each / 1e6:,.0f} MB/s)"
    further = (four["memory"] - two["memory"]) / 2
    lines = [
        ["2 workers, over map-style", *versus(two["rate"] / plain["rate"], 0.95)],
        ["2 threads, over map-style", *versus(threads["rate"] / plain["rate"], 1.1)],
        ["Memory, over WebDataset's", *versus(two["memory"] / tars["memory"], 1.5, at_most=True)],
        ["Memory for each further worker", *versus(further, 100, " MB", at_most=True)],
        [fed, *versus(reader["rate"] / (plain["rate"] / 2), 16, "")],
    ]
    show(["Measure", "Result", "Target", "Met"], lines)


if __name__ == "__main__":
    main()
