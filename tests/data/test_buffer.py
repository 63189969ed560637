"""Taking rows out of a window."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.data.buffer import RowBuffer
from pipeline.data.rows import Rows
from stages import Batch, Filter, ReadParquet, Shuffle

# Arrow keeps up to 12 bytes inside a view, and more behind it.
LISTS = st.lists(st.lists(st.integers(0, 100), max_size=20), min_size=1, max_size=6)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, 30), LISTS, st.booleans()), min_size=1, max_size=5),
    st.sampled_from([pa.list_, pa.large_list]),
    st.sampled_from([pa.int8(), pa.uint16(), pa.int32(), pa.int64(), pa.float32()]),
    st.data(),
)
def test_a_buffer_gives_back_the_rows_of_its_pieces(parts, layout, element, data):
    pieces, expected, kind = [], {}, layout(pa.field("element", element))
    for start, lists, sliced in parts:
        positions = np.arange(start, start + len(lists))  # pieces may overlap
        lists = [expected.setdefault(at, new) for at, new in zip(positions, lists, strict=True)]
        ids = pa.array([[1, 2, 3], *lists, [4]], kind)[1:-1] if sliced else pa.array(lists, kind)
        pieces.append(Rows.at(positions, {"ids": ids, "at": pa.array(positions)}))
    wanted = data.draw(st.lists(st.sampled_from(sorted(expected)), min_size=1))

    rows = RowBuffer(pieces).take(np.array(wanted))
    rows.columns["ids"].validate(full=True)
    assert (list(rows.columns), rows.columns["ids"].type) == (["ids", "at"], kind)
    assert rows.to_columns(None) == {"ids": [expected[at] for at in wanted], "at": wanted}
    assert rows.index.tolist() == wanted


@pytest.mark.parametrize(
    "kind",
    [
        pa.string(),
        pa.large_string(),
        pa.binary(),
        pa.struct(
            {"bytes": pa.large_binary(), "width": pa.int8(), "in": pa.struct({"x": pa.utf8()})}
        ),
    ],
    ids=str,
)
def test_text_bytes_and_pictures_are_taken_from_where_they_lie(kind):
    values = [None if n % 5 == 0 else "é" * n for n in range(30)]
    if pa.types.is_struct(kind):
        values = [{"bytes": v, "width": n, "in": v and {"x": v}} for n, v in enumerate(values)]
        values[7] = None
    column = pa.array(values, kind)
    pieces = [Rows.at(np.arange(a, b), {"x": column[a:b]}) for a, b in [(11, 30), (0, 1), (1, 11)]]
    buffer, wanted = RowBuffer(pieces), np.random.default_rng(0).integers(30, size=99)
    assert list(buffer._scattered) == ["x"]
    buffer.take(wanted).columns["x"].validate(full=True)
    assert buffer.take(wanted).columns["x"] == column.take(wanted)


def test_a_rare_row_does_not_keep_its_row_group_in_memory(write):
    rows, group = 20_000, 100
    ids = pa.ListArray.from_arrays(np.arange(rows + 1) * 500, np.ones(rows * 500, np.int32))
    folder = write.tables({"rare": np.arange(rows) % group == 7, "ids": ids}, group=group)
    batches = iter(ReadParquet(folder) | Filter(pc.field("rare")) | Shuffle() | Batch(1))
    before = pa.total_allocated_bytes()
    next(batches)
    assert pa.total_allocated_bytes() - before < ids.nbytes / 10
