"""A text file gives the lines that Python's `open` gives."""

import gzip
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.util.sizes import SIZES
from stages import ReadText
from tests.test_laws import seeded


@settings(seeded, max_examples=80)
@given(
    st.lists(st.text('a "\t,é\u2028\x0c', max_size=5), min_size=1, max_size=9),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.tuples(st.booleans(), st.booleans(), st.integers(8, 40)),
)
def test_the_rows_are_the_lines(tmp_path_factory, lines, end, encoding, choices):
    (is_closed, is_compressed, size), path = choices, tmp_path_factory.mktemp("text") / "a.txt"
    content = (end.join(["first", *lines]) + end * is_closed).encode(encoding)
    path.write_bytes(content)
    with open(path, encoding=encoding) as file:
        expected = [{"text": line.removesuffix("\n")} for line in file]
    path.write_bytes(gzip.compress(content) if is_compressed else content)
    with mock.patch.object(SIZES, "block_bytes", size):
        rows = ReadText(path, encoding=encoding.removesuffix("-sig"))
        assert (len(rows), list(rows)) == (len(expected), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("café".encode("cp1252"), "not UTF-8.*encoding="),
        ("ab".encode("utf-16-le"), "UTF-16"),
        (b"PAR1 and more", "ReadParquet"),
    ],
)
def test_what_is_no_text_is_named(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        len(ReadText(tmp_path / "a.txt"))
