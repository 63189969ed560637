"""CSV as spreadsheets and pandas save it gives the rows of a clean file."""

import csv
import gzip
import io
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages import ReadCsv, ReadParquet
from tests.test_laws import seeded

ROWS = [{"id": 1, "text": "ebb, é", "depth": 1.5}, {"id": 2, "text": 'a "b"\nc', "depth": None}]
CLEAN = 'id,text,depth\n1,"ebb, é",1.50\n2,"a ""b""\nc",\n'
SEMICOLONS = 'id;text;depth\n1;ebb, é;1.50\n2;"a ""b""\nc";\n'


def saved(folder, *contents):
    for number, content in enumerate(contents):
        (folder / "csv").mkdir(exist_ok=True)
        content = content.encode() if isinstance(content, str) else content
        (folder / f"csv/{number}.csv").write_bytes(content)
    return folder / "csv"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        "\ufeff" + CLEAN,
        "sep=;\r\n" + SEMICOLONS,
        CLEAN[:-1],
        CLEAN.replace("h\n", "h\r\n").replace("0\n", "0\r\n"),
        CLEAN.replace("h\n", "h\r").replace("0\n", "0\r"),
        CLEAN.replace("0\n", "0\n\n,,\n \n") + ",,\n\n",
        "Tides\n\n" + CLEAN,
        "Tides\n" + CLEAN,
        "Tides\n" + SEMICOLONS,
        CLEAN.replace("h\n", "h\n\n"),
        "Tides, by port;;\n;;\n" + SEMICOLONS,
        'id, text, depth,,\n1,"ebb, é",1.50,,\n2,"a ""b""\nc",,,\n',
        gzip.compress(CLEAN.encode(), mtime=0),
    ],
)
def test_a_file_as_it_is_saved(tmp_path, content):
    assert list(ReadCsv(saved(tmp_path, content))) == ROWS


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([["1", "", "-20"]], [1, None, -20]),
        ([["1.50", "3", "1e-3"]], [1.5, 3.0, 0.001]),
        ([["007", "8"]], ["007", "8"]),
        ([["null", "NA", "", "true"]], ["null", "NA", "", "true"]),
        ([["2024-01-02", "2024-01-03"]], ["2024-01-02", "2024-01-03"]),
        ([["9223372036854775807", "1"]], [2**63 - 1, 1]),
        ([["9223372036854775808", "1"]], ["9223372036854775808", "1"]),
        ([["9007199254740993"], ["0.5"]], ["9007199254740993", "0.5"]),
        ([["1"], [""], ["2.5"]], [1.0, None, 2.5]),
        ([["1.50"], [""], ["x"]], ["1.50", "", "x"]),
    ],
)
def test_a_column_is_numbers_only_if_all_its_values_are_written_so(tmp_path, files, expected):
    contents = ("k,v\n" + "".join(f"a,{value}\n" for value in values) for values in files)
    found = [row["v"] for row in ReadCsv(saved(tmp_path, *contents), ["v"])]
    assert list(map(repr, found)) == list(map(repr, expected))


def test_decimal_commas_are_warned_of_and_types_can_be_stated(tmp_path):
    folder = saved(tmp_path, "zip;price;on\n12345;1,5;true\n")
    with pytest.warns(UserWarning, match="types=.'price': float"):
        assert list(ReadCsv(folder)) == [{"zip": 12345, "price": "1,5", "on": "true"}]
    stated = ReadCsv(folder, types={"zip": str, "price": pa.float32(), "on": bool})
    assert list(stated) == [{"zip": "12345", "price": 1.5, "on": True}]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a;b,c\n1;2,3\n", {}, "any of .',', ';'.*delimiter"),
        ("1,2\n3,4\n", {}, "only numbers.*skip_rows"),
        ("by,me,,\na,b,c,d\n1,2,3,4\n", {}, "without a name.*skip_rows"),
        ("a,b\nx,y,z\nu,v,w\n", {}, "one more field"),
        ("genres\na|b|c\nd|e|f\n", {}, "may be a value of one column, 'genres'"),
        ("Report,2024\n,\nname,score\na,1\nb,2\n", {}, "may be a title.*skip_rows"),
        ("My prompts\n\ntext\na\nb\n", {}, "may be a title"),
        ("a,b\n1,2\n1,2\n3,4,5\n", {}, "3 fields in line 4"),
        ('a,b\n1,2\n3,"x\n5,6\n', {}, "never closed"),
        ("a,a\n1,2\n", {}, "two columns of one name"),
        ("a,b\n1,caf\xe9\n".encode("cp1252"), {}, "not UTF-8"),
        ("a,b\n1,2\n".encode("utf-16"), {}, "UTF-16"),
        ('{"a": 1, "b": 2}\n', {}, "ReadJson"),
        ("a,b\n1,x\n", {"types": {"b": int}}, "Column 'b' of .*0.csv is not int64.*'x'"),
        ("a,b\n1,x\n", {"types": {"c": int}}, "types names .'c'"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, content, options, message):
    with pytest.raises(ValueError, match=message):
        len(ReadCsv(saved(tmp_path, content), **options))


def test_the_options_settle_what_is_ambiguous(tmp_path):
    folder = saved(tmp_path, "by;me;\n1;2,0;c\n3;4;5\n")
    assert list(ReadCsv(folder, delimiter=";", skip_rows=1)) == [{"1": 3, "2,0": 4, "c": 5}]
    with pytest.raises(ValueError, match="read it with ReadCsv"):
        len(ReadParquet(folder))


def test_empty_shards_and_a_single_column(tmp_path):
    folder = saved(tmp_path, "text\none, two\nthree\n", "", "text\n", 'text\n""\n')
    with pytest.warns(UserWarning, match="1.csv is empty"):
        assert [row["text"] for row in ReadCsv(folder)] == ["one, two", "three", ""]


def test_a_row_has_a_limit(tmp_path):
    folder = saved(tmp_path, 'a,b\n1,"' + "x\n" * 500 + '"\n')
    with (
        mock.patch("stages.files.csv_rows.MOST_BLOCK_BYTES", 200),
        pytest.raises(ValueError, match="over 200 bytes"),
    ):
        len(ReadCsv(folder))


@settings(seeded, max_examples=60)
@given(
    st.lists(st.text('a,"\n é', max_size=6), min_size=1, max_size=12),
    st.integers(1, 30),
    st.booleans(),
)
def test_blocks_end_between_rows(tmp_path_factory, texts, size, stray):
    content = io.StringIO()
    for text in texts:
        content.write('5" disk,' if stray else "x,")
        csv.writer(content).writerow([f"<{text}"])
    folder = saved(tmp_path_factory.mktemp("blocks"), "k,v\n" + content.getvalue())
    with mock.patch("stages.files.read_csv.GROUP_BYTES", size):
        assert [row["v"] for row in ReadCsv(folder)] == [f"<{text}" for text in texts]


def test_numbers_after_a_space_are_warned_of_and_can_be_typed(tmp_path):
    folder = saved(tmp_path, "name, depth\nebb, 1.5\nflow, 2\n")
    with pytest.warns(UserWarning, match="'depth' has numbers among spaces"):
        assert [row["depth"] for row in ReadCsv(folder)] == [" 1.5", " 2"]
    assert [row["depth"] for row in ReadCsv(folder, types={"depth": float})] == [1.5, 2.0]
