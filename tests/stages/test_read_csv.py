"""CSV as spreadsheets and pandas save it gives the rows of a clean file."""

import csv
import gzip
import io
import math
from unittest import mock

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import SkipWarning
from pipeline.util.sizes import SIZES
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
        CLEAN.replace("0\n", "0\n\n \n") + ",,\n\n",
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
        ([["1.5", "NaN", "-inf"]], [1.5, math.nan, -math.inf]),
        ([["NaN", "nan"]], ["NaN", "nan"]),
        ([[" 1.5", " 2"]], [1.5, 2.0]),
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
        ("a,b\n1,2\n".encode("utf-16"), {}, "not UTF-8.*encoding="),
        ("5,ebb,1.5\n6,flow,2.5\n", {}, "number above a column of numbers.*skip_rows=0.*names="),
        ("a;b\n1,5;x\n", {}, "numbers with commas.*types="),
        ('a,b\n"1,234",x\n', {"types": {"a": float}}, "may separate thousands"),
        ('a,b\n"say \\"hi\\" now",x\n', {}, "backslash before a quote.*escape="),
        ('a,b\n"Well" he said,x\n', {}, "stray quote in line 2.*quote=None"),
        ('a\tb\n1\t"Well\n2\tplain\n3\tis 6"\n', {}, "1 rows if .* 3 if .*quote=None"),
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
    with pytest.warns(SkipWarning, match="1.csv is empty"):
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
    with mock.patch.object(SIZES, "block_bytes", size):
        assert [row["v"] for row in ReadCsv(folder, quote='"')] == [f"<{text}" for text in texts]


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("5,ebb\n6,flow\n", {"names": ["a", "b"]}, [(5, "ebb"), (6, "flow")]),
        ("x,y\n5,ebb\n", {"names": ["a", "b"], "skip_rows": 1}, [(5, "ebb")]),
        ("a;b\n1,5;x\n", {"types": {"a": pa.float32()}}, [(1.5, "x")]),
        ("a,b\n12345,true\n", {"types": {"a": str, "b": bool}}, [("12345", True)]),
        ('a,b\n"say \\"hi\\"",c:\\d\n', {"escape": "\\"}, [('say "hi"', "c:\\d")]),
        ('a,b\n"x",y"\n', {"quote": None}, [('"x"', 'y"')]),
        ("a,b\n'x,y',z\n", {"quote": "'"}, [("x,y", "z")]),
        ('a\tb\n1\t"Well\n2\t6" tall\n', {}, [(1, '"Well'), (2, '6" tall')]),
        ("a,b\n1,café\n".encode("cp1252"), {"encoding": "cp1252"}, [(1, "café")]),
        ("a\tb\r\n1\tcafé\r\n".encode("utf-16"), {"encoding": "utf-16"}, [(1, "café")]),
        ("a,b\n1,x\n,\n2,y\n,\n", {}, [(1, "x"), (None, ""), (2, "y")]),
        ("a,b\n1,x\n,\n2,y\n,\n", {"empty_rows": "skip"}, [(1, "x"), (2, "y")]),
        ("a,b\n1,x\n,\n", {"empty_rows": "keep"}, [(1, "x"), (None, "")]),
    ],
)
def test_each_option_gives_its_values(tmp_path, content, options, expected):
    rows = ReadCsv(saved(tmp_path, content), **options)
    assert list(rows) == [{"a": a, "b": b} for a, b in expected]


@settings(seeded, max_examples=40)
@given(
    st.lists(st.text('a,;"\n\t\\ é', max_size=6), min_size=2, max_size=8),
    st.sampled_from(",;\t"),
)
def test_what_pandas_saves_is_read_or_refused_with_an_option(tmp_path_factory, texts, delimiter):
    table = pd.DataFrame({"id": range(len(texts)), "text": [f"<{text}" for text in texts]})
    folder = saved(tmp_path_factory.mktemp("pandas"), table.to_csv(sep=delimiter, index=False))
    try:
        rows = list(ReadCsv(folder))
    except ValueError as error:
        assert "quote=" in str(error)
        rows = list(ReadCsv(folder, quote='"'))
    assert rows == table.to_dict("records")


def test_a_header_may_be_longer_than_the_first_look_at_a_file(tmp_path):
    names = [f"a rather long feature {n}" for n in range(4000)]
    folder = saved(tmp_path, ",".join(names) + "\n" + ",".join(["x"] * 4000))
    assert list(ReadCsv(folder, names[-1:])) == [{names[-1]: "x"}]


def test_an_open_quote_is_parsed_past_only_a_few_times(tmp_path):
    folder = saved(tmp_path, 'a,b\n1,"x\n' + '2,say ""so""\n' * 20_000)
    with (
        mock.patch.object(SIZES, "block_bytes", 100),
        mock.patch.object(pa.csv, "read_csv", wraps=pa.csv.read_csv) as parsed,
        pytest.raises(ValueError, match="never closed"),
    ):
        len(ReadCsv(folder))
    assert parsed.call_count < 20
