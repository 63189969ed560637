"""Randomly damaged and outsized input to the parsers that Evenfeed has of its own."""

import copy
import itertools
import json
import tarfile
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import Loader
from stages import Batch, Mix, ReadJson, ReadParquet, ReadTar, ReadTokens, Shuffle, SplitByNode
from stages.files.foreign import BadFileError
from tests import formats
from tests.test_laws import seeded, small_world

pytestmark = pytest.mark.filterwarnings("ignore:.*(skipped|no column in common)")


def write_sample(kind, folder):
    """A reader, and the file to damage."""
    documents = [[n] * (n % 5) for n in range(12)]
    if kind == "tokens":
        return ReadTokens, formats.write_tokens(folder / "sample", documents).with_suffix(".idx")
    if kind.startswith("json"):
        rows = [{"id": n, "ids": ids, "text": "é" * n} for n, ids in enumerate(documents)]
        return ReadJson, formats.write_json(folder / f"sample.{kind}", rows)
    members = {f"{'long' * 30 * (n % 2)}{n}.{e}": bytes(n) for n in range(5) for e in ("a", "b")}
    return ReadTar, formats.write_tar(folder / f"sample.{kind}", members, format=tarfile.PAX_FORMAT)


def outcome(recipe):
    """The rows in the source's order, or that the file was refused by name."""
    try:
        rows = sorted(recipe, key=lambda row: row.index)
    except BadFileError as error:
        assert "sample." in str(error)
        return "refused"
    assert len(rows) == len(recipe)
    return rows


@pytest.mark.parametrize("kind", ["tokens", "json", "json.gz", "tar", "tar.gz"])
@settings(seeded, max_examples=40)
@given(data=st.data())
def test_every_way_of_reading_a_damaged_file_agrees_or_names_it(kind, data):
    with small_world() as write:
        reader, path = write_sample(kind, folder := write.tables())
        content = bytearray(path.read_bytes())
        used = len(content.rstrip(b"\0"))
        start = data.draw(st.randoms(use_true_random=False)).randrange(used)
        new = data.draw(st.binary(max_size=3) | st.sampled_from([b"\n", b"9", b"\x80", b'"']))
        length = data.draw(st.sampled_from([len(new), len(new), 0, len(content)]))
        content[start : start + length] = new
        path.write_bytes(content)
        assert repr(outcome(reader(folder) | Shuffle(window="all"))) == repr(
            outcome(reader(folder))
        )


def places_in(value, path=()):
    yield path
    if isinstance(value, (list, dict)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places_in(value[key], (*path, key))


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.slow
def test_a_damaged_state_is_refused_or_goes_on_within_the_epoch(write, mixed):
    rows, state = ReadParquet(write(40)) | Shuffle(), None

    def loader(world_size):
        own = rows | SplitByNode(0, world_size)
        return Loader((Mix({"a": own, "b": own}) if mixed else own) | Batch(2))

    for each in map(loader, (2, 3)):
        state and each.load_state_dict(state)
        list(itertools.islice(each, 2))
        state = each.state_dict()
    refused = 0
    for path, value in itertools.product(places_in(state), [-1, 0, 1.5, None, "a", [], 10**6]):
        if not path or (value == 10**6 and path[-1] in ("world_size", 0)):
            continue  # so many ranks are possible, but slow to plan for
        damaged = holder = copy.deepcopy(state)
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]], resumed = value, loader(4)
        try:
            resumed.load_state_dict(json.loads(json.dumps(damaged)))
        except ValueError as error:
            assert "state" in str(error), (path, value)
            refused += 1
            continue
        assert value not in (-1, 1.5) or path[:2] == ("order", 0), (path, value)
        assert len(resumed) - resumed.step == len(list(resumed)), (path, value)
    assert refused > 100


def test_a_leg_longer_than_its_epoch_is_refused(write):
    rows = ReadParquet(write(40))
    state = Loader(rows | SplitByNode(0, 2) | Batch(2)).state_dict()
    state["legs"][0]["steps"] = 11
    with pytest.raises(ValueError, match="damaged: 2 ranks cannot have taken 11 steps"):
        Loader(rows | SplitByNode(0, 3) | Batch(2)).load_state_dict(state)


@pytest.mark.parametrize("name", ["clips.tar", "clips.tar.gz"])
@pytest.mark.parametrize("window", [None, "all"])
def test_a_member_that_is_not_asked_for_is_not_held(tmp_path, name, window):
    members = {"0.txt": b"a", "0.mp4": bytes(80 * 2**20), "1.txt": b"b"}
    path = formats.write_tar(
        tmp_path / name, members, **{"compresslevel": 1} if "gz" in name else {}
    )
    recipe = ReadTar(path, ["txt"]) | Shuffle(window=window)
    tracemalloc.start()
    try:
        assert sorted(row["txt"] for row in recipe) == [b"a", b"b"]
        assert tracemalloc.get_traced_memory()[1] < 40 * 2**20
    finally:
        tracemalloc.stop()


def test_too_many_columns_over_all_files_are_refused_unless_some_are_named(tmp_path):
    for file in "ab":
        members = {f"{n}.{file}{n}.jpg": b"" for n in range(1100)}
        formats.write_tar(tmp_path / f"{file}.tar", members)
    with pytest.raises(BadFileError, match=r"b\.tar brings the number of columns to 2201"):
        len(ReadTar(tmp_path / "*.tar"))
    assert len(ReadTar(tmp_path / "*.tar", on_bad_file="skip")) == 1100
    assert len(ReadTar(tmp_path / "*.tar", ["__key__"])) == 2200


def test_a_tar_with_an_absurd_size_is_a_bad_file(tmp_path):
    info = tarfile.TarInfo("0.txt")
    info.size = 2**70
    (tmp_path / "a.tar").write_bytes(info.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    with pytest.raises(BadFileError, match=r"a\.tar.*1180591620717411303424 bytes"):
        len(ReadTar(tmp_path / "a.tar"))


def test_a_value_that_is_nested_too_deeply_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"d": 1}\n{"d": ' + "[" * 700 + "]" * 700 + "}\n")
    with pytest.raises(ValueError, match=r"source row 1 \(in .*a\.jsonl"):
        list(ReadJson(tmp_path / "a.jsonl"))
