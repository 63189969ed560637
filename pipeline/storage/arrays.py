"""Arrow arrays as bytes to store, and a hash of their values."""

from __future__ import annotations

import pyarrow as pa

from pipeline.data import columns
from pipeline.data.datatypes import is_list
from pipeline.storage.fingerprint import digest


def digest_of(facts: pa.Array) -> str:
    """A hash of the values alone: the bytes of an Arrow file vary with the library's version."""
    facts = facts.drop_null()
    if is_list(facts.type):
        elements, bounds = columns.flatten(facts)
        return digest([digest(bounds.astype("<i8").tobytes()), digest_of(elements)])
    return digest(facts.to_numpy(zero_copy_only=False).astype("<u8").tobytes())


def encode(**fields: pa.Array) -> bytes:
    """Some columns as an Arrow stream."""
    batch, sink = pa.record_batch(fields), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue())


def decode(content: bytes) -> pa.RecordBatch:
    """The inverse of `encode`."""
    return pa.ipc.open_stream(content).read_next_batch()
