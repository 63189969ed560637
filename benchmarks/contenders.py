"""One job done by each loader: shuffle, batches of 64, cut to 512, pad, ids and mask as tensors.

Imports come before the clock starts. So does any conversion, which is timed apart.
"""

import itertools
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import data
import numpy as np
import pyarrow as pa
import pyarrow.dataset  # with pandas, which pyarrow would otherwise import on the clock
import pyarrow.parquet as pq
import torch
from harness import Result, timed, warm_up_pyarrow
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from pipeline import Loader, Stage
from stages import Batch, Collate, Map, ReadParquet, Shuffle, Take

SIZE, LONGEST, BUFFER = 64, 512, 10_000
warm_up_pyarrow()


def sizes(batches: Iterable[dict[str, torch.Tensor]]) -> Iterator[int]:
    """The rows in each batch, once it is seen to be what the job asks for."""
    for batch in batches:
        ids, mask = batch["input_ids"], batch["attention_mask"]
        assert ids.dtype == mask.dtype == torch.int64 and ids.shape == mask.shape
        assert ids.shape[1] <= LONGEST
        yield len(ids)


def pad_strided(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> dict[str, Any]:
    """Pad by gathering from a strided view. `values` has LONGEST spare tokens at its end."""
    lengths = np.minimum(lengths, LONGEST)
    width = lengths.max()
    mask = np.arange(width) < lengths[:, None]
    ids = np.lib.stride_tricks.sliding_window_view(values, width)[starts] * mask
    return {
        "input_ids": torch.from_numpy(ids.astype(np.int64)),
        "attention_mask": torch.from_numpy(mask.astype(np.int64)),
    }


def ragged(table: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The arguments of `pad_strided`."""
    column = table["input_ids"].combine_chunks()
    offsets = column.offsets.to_numpy()
    values = np.concatenate([column.flatten().to_numpy(), np.zeros(LONGEST, np.int32)])
    return values, offsets[:-1] - offsets[0], np.diff(offsets)


def pad_rows(rows: list[Any]) -> dict[str, Any]:
    """Pad lists or arrays of ids."""
    lengths = np.minimum([len(row) for row in rows], LONGEST)
    ids = np.zeros((len(rows), lengths.max()), np.int64)
    for target, row in zip(ids, rows, strict=True):
        target[: len(row)] = row[:LONGEST]
    mask = (np.arange(ids.shape[1]) < lengths[:, None]).astype(np.int64)
    return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask)}


def pad_tensors(rows: list[list[int]]) -> dict[str, Any]:
    """Pad lists of ids in the way that torch provides."""
    tensors = [torch.tensor(row[:LONGEST], dtype=torch.int64) for row in rows]
    ids, lengths = pad_sequence(tensors, batch_first=True), torch.tensor(list(map(len, tensors)))
    mask = torch.arange(ids.shape[1]) < lengths[:, None]
    return {"input_ids": ids, "attention_mask": mask.long()}


def evenfeed(workers: int = 0) -> Result:
    """With its default window, which is six times the peers' buffer."""
    recipe = ReadParquet(data.files("tokens")) | Shuffle() | Batch(SIZE) | Collate(LONGEST)
    return timed(lambda: sizes(Loader(recipe, workers)))


class Unchanged(Stage):
    """A user's stage that declares its columns, and changes nothing."""

    columns_read = columns_written = ("input_ids",)
    thread_safe = True

    def transform(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        return rows


def evenfeed_transform() -> Result:
    """The same job through that stage."""
    rows = ReadParquet(data.files("tokens")) | Shuffle() | Unchanged()
    loader = Loader(rows | Batch(SIZE) | Collate(LONGEST))
    return timed(lambda: sizes(loader))


def evenfeed_stock(workers: int = 0) -> Result:
    """Through torch's own DataLoader."""
    recipe = ReadParquet(data.files("tokens")) | Shuffle() | Batch(SIZE) | Collate(LONGEST)
    return timed(lambda: sizes(DataLoader(recipe.to_torch(), None, num_workers=workers)))


def by_hand() -> Result:
    """A loop on one thread, with none of the guarantees."""

    def batches() -> Iterator[dict[str, Any]]:
        random = np.random.default_rng(0)
        for path in data.files("tokens"):
            file, step = pq.ParquetFile(path), BUFFER // data.GROUP_ROWS
            groups = random.permutation(file.num_row_groups).tolist()
            for at in range(0, len(groups), step):
                values, starts, lengths = ragged(
                    file.read_row_groups(groups[at : at + step], use_threads=False)
                )
                order = random.permutation(len(starts))
                for first in range(0, len(order), SIZE):
                    rows = order[first : first + SIZE]
                    yield pad_strided(values, starts[rows], lengths[rows])

    return timed(lambda: sizes(batches()))


def datasets_stream() -> Any:
    """The files as a `datasets.IterableDataset`."""
    import datasets

    return datasets.load_dataset(
        "parquet", data_files=data.files("tokens"), split="train", streaming=True
    )


def datasets_arrow() -> Result:
    """Arrow batches, with the strided padding."""
    tables = datasets_stream().with_format("arrow").shuffle(0, buffer_size=BUFFER)
    return timed(lambda: sizes(pad_strided(*ragged(table)) for table in tables.iter(SIZE)))


def datasets_rows(padding: str) -> Result:
    """Rows through a DataLoader, padded by "torch" or by "numpy"."""
    pad = {"torch": pad_tensors, "numpy": pad_rows}[padding]
    rows = datasets_stream().shuffle(0, buffer_size=BUFFER)
    loader = DataLoader(rows, SIZE, collate_fn=lambda batch: pad([r["input_ids"] for r in batch]))
    return timed(lambda: sizes(loader))


def datasets_map_style() -> Result:
    """Converted to a memory-mapped table, fully shuffled, and indexed a batch at a time."""
    import datasets

    began = time.perf_counter()
    table = datasets.load_dataset(
        "parquet", data_files=data.files("tokens"), split="train"
    ).with_format("arrow")
    conversion = time.perf_counter() - began
    sampler = BatchSampler(RandomSampler(table), SIZE, drop_last=False)
    loader = DataLoader(
        table, None, sampler=sampler, collate_fn=lambda rows: pad_strided(*ragged(rows))
    )
    return {**timed(lambda: sizes(loader)), "conversion": conversion}


def token_arrays(path: str) -> Iterator[np.ndarray]:
    """Each row of a file, for the peers that convert."""
    values, starts, lengths = ragged(pq.read_table(path))
    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
        yield values[start : start + length]


def grain_array_record(threads: int) -> Result:
    """ArrayRecord files of one record per group, fully shuffled."""
    import grain
    from array_record.python.array_record_module import ArrayRecordWriter

    with tempfile.TemporaryDirectory() as folder:
        began, paths = time.perf_counter(), []
        for number, path in enumerate(data.files("tokens")):
            paths.append(f"{folder}/{number}.array_record")
            writer = ArrayRecordWriter(paths[-1], "group_size:1")
            for ids in token_arrays(path):
                writer.write(ids.tobytes())
            writer.close()
        conversion = time.perf_counter() - began
        records = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(paths)).shuffle(0)
        batches = records.map(lambda record: np.frombuffer(record, np.int32)).batch(
            SIZE, batch_fn=pad_rows
        )
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        return {**timed(lambda: sizes(batches.to_iter_dataset(options))), "conversion": conversion}


def litdata_chunks() -> Result:
    """Chunks of 64 MB from `optimize`, shuffled by chunk and within each."""
    import litdata

    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        litdata.optimize(
            token_arrays, data.files("tokens"), output_dir=folder, chunk_bytes="64MB", num_workers=2
        )
        conversion = time.perf_counter() - began
        rows = litdata.StreamingDataset(folder, shuffle=True)
        loader = litdata.StreamingDataLoader(rows, batch_size=SIZE, collate_fn=pad_rows)
        return {**timed(lambda: sizes(loader)), "conversion": conversion}


def mosaic_shards(workers: int) -> Result:
    """Uncompressed MDS shards on the local disk, with the default shuffle."""
    sys.modules["streaming.vision"] = mock.Mock()  # which needs torchvision
    import streaming

    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        with streaming.MDSWriter(out=folder, columns={"ids": "ndarray:int32"}) as writer:
            for path in data.files("tokens"):
                for ids in token_arrays(path):
                    writer.write({"ids": ids})
        conversion = time.perf_counter() - began
        options = {"shuffle": True, "batch_size": SIZE, "predownload": BUFFER}
        rows = streaming.StreamingDataset(local=folder, **options)
        loader = streaming.StreamingDataLoader(
            rows, SIZE, num_workers=workers, collate_fn=lambda b: pad_rows([r["ids"] for r in b])
        )
        return {**timed(lambda: sizes(loader)), "conversion": conversion}


def zephon_parquet() -> Result:
    """The Parquet files in place, iterated directly, with a shuffle buffer."""
    import zephon

    def batches() -> Iterator[dict[str, Any]]:
        files = zephon.Dataset.from_path("tokens", str(data.FOLDER / "tokens"))
        work = zephon.StaticMixtureWorkSource([files], {"tokens": 1.0})
        for batch in zephon.Pipeline(work).shuffle(BUFFER).batch(SIZE):
            yield pad_rows([record.payload["input_ids"] for record in batch.records])

    return timed(lambda: sizes(batches()))


def evenfeed_dedup() -> Result:
    """Batches without a repeated name, rows and all. The census is taken beforehand."""

    def recipe() -> Any:
        return (
            ReadParquet(data.files("named"))
            | Shuffle()
            | Batch(SIZE, dedup="name")
            | Collate(LONGEST)
        )

    began = time.perf_counter()
    len(recipe())
    return {"conversion": time.perf_counter() - began, **timed(lambda: sizes(Loader(recipe())))}


def no_duplicates_sampler() -> Result:
    """sentence-transformers' sampler: indices only, with its hashes computed beforehand."""
    import datasets
    from sentence_transformers.base.sampler import NoDuplicatesBatchSampler

    names = datasets.Dataset(pq.read_table(data.files("named"), columns=["name"]))
    sampler = NoDuplicatesBatchSampler(
        names, SIZE, False, generator=torch.Generator(), precompute_hashes=True
    )
    began = time.perf_counter()
    next(iter(sampler))
    return {"conversion": time.perf_counter() - began, **timed(lambda: map(len, sampler))}


def busy(row: dict[str, Any]) -> None:
    """A millisecond of pure Python."""
    until = time.thread_time() + 0.001
    while time.thread_time() < until:
        sum(itertools.repeat(1, 1000))


def evenfeed_slow_map(workers: int) -> Result:
    """With a map that dwarfs everything else."""
    rows = ReadParquet(data.files("tokens")) | Shuffle() | Take(10_000) | Map(busy)
    return timed(lambda: sizes(Loader(rows | Batch(SIZE) | Collate(LONGEST), workers)))
