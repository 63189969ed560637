"""JSON Lines, tars and token files, each against the usual way to read them."""

import functools
import gc
import io
import json
import os
import struct
import time
from collections.abc import Iterator

import contenders
import data
import images
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from harness import Result, isolated, medians, show, timed, versus
from PIL import Image

from pipeline import Loader
from stages import Batch, Collate, Pack, ReadJson, ReadTar, ReadTokens, Shuffle

FOLDER, SIZE, LENGTH, PACKS = data.FOLDER / "formats", 64, 2048, 8
THUMBNAILS = data.FOLDER / "thumbnails"


def build() -> None:
    """The benchmark's text, 16 times over, as JSON Lines; and its tokens as a token file."""
    images.build()
    _build_thumbnails()
    if (FOLDER / "tokens.idx").exists():
        return
    FOLDER.mkdir(exist_ok=True)
    for number, path in enumerate(data.files("text")):
        texts = pq.read_table(path)["text"].to_pylist() * 16
        lines = "".join(json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(texts))
        for suffix in ("jsonl", "jsonl.zst"):
            with pa.output_stream(FOLDER / f"{number}.{suffix}") as file:
                file.write(lines.encode())
    values, starts, lengths = contenders.ragged(pq.read_table(data.files("tokens")))
    values[: lengths.sum()].astype("<u2").tofile(FOLDER / "tokens.bin")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    arrays = lengths.astype("<i4"), 2 * starts.astype("<i8"), np.arange(len(lengths) + 1)
    (FOLDER / "tokens.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))


def _build_thumbnails() -> None:
    """Shards as img2dataset writes them: a small picture, its caption and some facts."""
    import webdataset

    if THUMBNAILS.exists():
        return
    THUMBNAILS.mkdir(parents=True)
    count = 4 * images.COUNT
    with webdataset.ShardWriter(f"{THUMBNAILS}/%d.tar", count // data.FILES, verbose=0) as shards:
        for number in range(count):
            picture = Image.open(images.FOLDER / f"files/{number % images.COUNT}.jpg")
            picture.crop((0, 0, 256, 256)).save(small := io.BytesIO(), "jpeg", quality=84)
            facts = {"caption": f"Picture {number}", "width": 256, "height": 256}
            members = {"jpg": small.getvalue(), "txt": facts["caption"], "json": facts}
            shards.write({"__key__": f"{number:09}", **members})


def _files(suffix: str) -> list[str]:
    return sorted(map(str, FOLDER.glob(f"*.{suffix}")))


def ours_json(suffix: str) -> Result:
    """Batches of text. The index is made on the clock."""
    recipe = ReadJson(_files(suffix), "text") | Shuffle() | Batch(SIZE)
    return timed(lambda: (len(batch["text"]) for batch in Loader(recipe)))


def datasets_json(suffix: str, loader: bool) -> Result:
    """Batches of text from a DataLoader, or from `iter`, which keeps them in Arrow until then."""
    import datasets

    rows = datasets.load_dataset("json", data_files=_files(suffix), split="train", streaming=True)
    rows = rows.select_columns("text").shuffle(0, buffer_size=contenders.BUFFER)
    batches = functools.partial(torch.utils.data.DataLoader, rows) if loader else rows.iter
    return timed(lambda: (len(batch["text"]) for batch in batches(SIZE)))


def _stored_files(cached: bool) -> list[str]:
    """The plain files, which are then all in the page cache, or not in it at all."""
    for path in _files("jsonl"):
        with open(path, "rb", buffering=0) as file:
            while cached and file.read(2**20):
                pass
            if not cached:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return _files("jsonl")


def indexing(columns: str | None, cached: bool) -> Result:
    """Megabytes a second."""
    paths = _stored_files(cached)
    gc.collect()
    began = time.perf_counter()
    len(ReadJson(paths, columns))
    return {"rate": sum(map(os.path.getsize, paths)) / 1e6 / (time.perf_counter() - began)}


def reading_bytes(cached: bool) -> Result:
    """Megabytes a second, one at a time."""
    paths, began = _stored_files(cached), time.perf_counter()
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.read(2**20):
                pass
    return {"rate": sum(map(os.path.getsize, paths)) / 1e6 / (time.perf_counter() - began)}


def ours_tars(folder: str) -> Result:
    """Raw samples. The index is made on the clock."""
    recipe = ReadTar(data.FOLDER / folder / "*.tar") | Shuffle(window=1000)
    return timed(lambda: (bool(sample["jpg"]) for sample in recipe))


def webdataset_tars(folder: str) -> Result:
    """Raw samples, with a buffer of the same size."""
    import webdataset

    paths = sorted(map(str, data.FOLDER.glob(f"{folder}/*.tar")))
    samples = webdataset.WebDataset(paths, shardshuffle=data.FILES).shuffle(1000)
    return timed(lambda: (bool(sample["jpg"]) for sample in samples))


def ours_tokens() -> Result:
    """Packs a second."""
    packs = ReadTokens(FOLDER / "tokens") | Shuffle(window="all") | Pack(LENGTH)
    recipe = packs | Batch(PACKS, "drop") | Collate()
    return timed(lambda: (len(batch["input_ids"]) for batch in Loader(recipe)))


def memmap_loop() -> Result:
    """The same ids and positions from a loop over a memory map."""
    index = np.fromfile(FOLDER / "tokens.idx", np.uint8)
    count = int(index[18:26].view("<u8")[0])
    lengths, starts = index[34:][: 4 * count].view("<i4"), index[34 + 4 * count :].view("<i8") // 2
    tokens = np.asarray(np.memmap(FOLDER / "tokens.bin", "<u2", "r"))
    counting, size = np.arange(LENGTH), PACKS * LENGTH

    def batches() -> Iterator[int]:
        order, filled = np.random.default_rng(0).permutation(count), 0
        ids, positions = np.empty((2, size), np.int64)
        for start, left in zip(starts[order].tolist(), lengths[order].tolist(), strict=True):
            while left:
                taken = min(left, LENGTH - filled % LENGTH)
                ids[filled : filled + taken] = tokens[start : start + taken]
                positions[filled : filled + taken] = counting[:taken]
                start, left, filled = start + taken, left - taken, filled + taken
                if filled == size:
                    batch = [
                        torch.from_numpy(each).view(PACKS, LENGTH) for each in (ids, positions)
                    ]
                    yield len(batch[0])
                    (ids, positions), filled = np.empty((2, size), np.int64), 0

    return timed(batches)


PAIRS = {
    "JSON Lines, `datasets` and DataLoader": (3, (ours_json, "jsonl"), (datasets_json, "jsonl", 1)),
    "JSON Lines, `datasets` and its `iter`": (3, (ours_json, "jsonl"), (datasets_json, "jsonl", 0)),
    "zstd, `datasets` and DataLoader": (3, (ours_json, "zst"), (datasets_json, "zst", 1)),
    "zstd, `datasets` and its `iter`": (3, (ours_json, "zst"), (datasets_json, "zst", 0)),
    **{
        f"Indexing {how} `columns`, reading from {place}": (
            1 / 3,
            (indexing, columns, cached),
            (reading_bytes, cached),
        )
        for place, cached in (("disk", False), ("the page cache", True))
        for how, columns in (("with", "text"), ("without", None))
    },
    **{
        f"Tars of {folder}, webdataset": (2, (ours_tars, folder), (webdataset_tars, folder))
        for folder in ("images", "thumbnails")
    },
    "Token files, a memmap loop": (0.8, (ours_tokens,), (memmap_loop,)),
}


def main() -> None:
    """Print each pair's rates and their ratio."""
    build()
    calls = {str(call): call for _, *both in PAIRS.values() for call in both}
    found = medians({name: functools.partial(isolated, *call) for name, call in calls.items()}, 3)
    lines = []
    for label, (target, *both) in PAIRS.items():
        ours, theirs = (found[str(call)]["rate"] for call in both)
        lines.append([label, f"{ours:,.0f}", f"{theirs:,.0f}", *versus(ours / theirs, target)])
    show(["Job and peer", "Evenfeed, a second", "Peer", "Ratio", "Target", "Met"], lines)


if __name__ == "__main__":
    main()
