"""Random recipes, files, ranks and workers, against the list-based model."""

import contextlib
import copy
import json
import tempfile
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest
from datasets import Dataset
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

import stages
from pipeline import Loader
from pipeline.runtime.stream import stream
from stages import (
    Cache,
    Collate,
    FromDataset,
    FromIterable,
    Mix,
    ReadArrow,
    ReadParquet,
    SplitByNode,
    Tokenize,
)
from tests import model
from tests.helpers import Writer, plain, plains
from tests.model import Case, bag, count_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*key")

seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

NUMBERS = Tokenizer(models.WordLevel({str(n): n for n in range(2000)}, unk_token="0"))
NUMBERS.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
SPLIT = object()


@contextlib.contextmanager
def small_world():
    """A folder, and internal sizes so small that a few rows cross every kind of boundary."""
    small = {
        "pipeline.planning.windows.RowCounts._WINDOW": 6,
        "pipeline.planning.shards._PIECE_ROWS": 3,
        "pipeline.data.buffer._SEGMENT_BYTES": 700,
        "pipeline.runtime.stream._REQUEST_ROWS": 9,
        "pipeline.runtime.stream._COSTLY_REQUEST_ROWS": 8,
        "pipeline.runtime.stream._PYTHON_REQUEST_ROWS": 7,
        "stages.from_iterable._PIECE_ROWS": 4,
        "stages.from_dataset._GROUP_ROWS": 4,
        "stages.cache.parts._BATCH_ROWS": 4,
        "stages.cache.parts._PART_BATCHES": 2,
        "stages.mix.weaving._WINDOW": 8,
    }
    with contextlib.ExitStack() as stack:
        for name, value in small.items():
            stack.enter_context(mock.patch(name, value))
        yield Writer(Path(stack.enter_context(tempfile.TemporaryDirectory())))


def make_row(number):
    ids = [number * 10 + n for n in range(number * 7 % 10 * 7 % 9)]
    row = {"id": number, "text": " ".join(map(str, ids)), "input_ids": ids}
    return row | model.key_of(row)


def draw_source(draw, write, first=1):
    """A source, and its rows."""
    sizes = draw(st.lists(st.integers(0, 14), min_size=1, max_size=4))
    rows = [make_row(first + n) for n in range(sum(sizes))]
    schema = pa.Table.from_pylist([make_row(1)]).schema
    table, group = pa.Table.from_pylist(rows, schema), draw(st.integers(1, 9))
    files = [table.slice(sum(sizes[:n]), size) for n, size in enumerate(sizes)]
    kind = draw(st.sampled_from(["parquet", "parquet", "file", "stream", "dataset", "iterable"]))
    if kind == "parquet":
        return ReadParquet(write.tables(*files, group=group)), rows
    if kind == "dataset":
        return FromDataset(Dataset(table)), rows
    if kind == "iterable":
        return FromIterable(lambda: rows, draw(st.sampled_from([None, len(rows)]))), rows
    folder = write.tables()
    for number, part in enumerate(files):
        with getattr(pa.ipc, f"new_{kind}")(folder / f"{number}.arrow", schema) as writer:
            writer.write_table(part, group)
    return ReadArrow(folder), rows


def draw_mix(draw, write):
    """A mix, its rows once they are checked, and how many it drops."""
    parts = [draw_source(draw, write, first) for first in (1, 61, 121)[: draw(st.integers(1, 3))]]
    if draw(st.booleans()) or not all(rows for _, rows in parts):
        mix, counts = Mix([part for part, _ in parts]), [len(rows) for _, rows in parts]
    else:
        weights, until = [draw(st.integers(1, 3)) for _ in parts], draw(st.integers(0, 8))
        mix, counts = (
            Mix([p for p, _ in parts], weights, until * sum(weights)),
            [w * until for w in weights],
        )
    seen = [dict(row) for row in mix]
    assert len(seen) == sum(counts)
    for (_, rows), count in zip(parts, counts, strict=True):
        assert [row for row in seen if row in rows] == (rows * count)[:count]
    return mix, seen, sum(max(len(rows) - n, 0) for (_, rows), n in zip(parts, counts, strict=True))


def draw_cases(draw, write):
    """Stages in an order that has to work."""

    def some(strategies, most):
        return draw(st.lists(st.one_of(strategies), max_size=most))

    def unchanged(items, _):
        return items, 0

    cases = [Case(Tokenize(NUMBERS), unchanged)] if draw(st.booleans()) else []
    early = 0
    if draw(st.integers(0, 4)) == 0:
        cases += some(model.ROW_WISE, 2)
        cases += [draw(model.PACKS), draw(model.MAPS)] if draw(st.booleans()) else []
        cases.append(Case(Cache(write.root / "cache"), unchanged))
        early = len(cases)
    cases += some([model.SHUFFLES, *model.ROW_WISE, *model.ON_ANY_ITEMS], 4)
    packing = draw(st.integers(0, 3)) == 0
    if packing:
        cases += [draw(model.PACKS), *some([model.SHUFFLES, *model.ON_ANY_ITEMS], 2)]
    if draw(st.integers(0, 4)):
        batches = [model.PLAIN_BATCHES, *([] if packing else model.COUNTED_BATCHES)]
        cases += [draw(st.one_of(batches)), *some(model.ON_ANY_ITEMS, 2)]
    cases.insert(draw(st.integers(early, len(cases))), SPLIT)
    return cases


def rows_of(item):
    """An item's real rows: a row, or a list of them."""
    item = plain(item)
    valid = item.pop("@valid")
    del item["@index"]
    if not isinstance(valid, list):
        return item
    return [
        dict(zip(item, row, strict=True))
        for *row, ok in zip(*item.values(), valid, strict=True)
        if ok
    ]


def join(source, cases, epoch, **split):
    recipe = source
    for case in cases:
        recipe = recipe | (SplitByNode(**split) if case is SPLIT else case.stage)
    return recipe.at_epoch(epoch)


def split_model(items, world, level, cut, width, remainder):
    if cut:

        def part(batch, rank):
            if remainder == "pad":
                return batch[rank * width // world : (rank + 1) * width // world]
            edges = [
                r * (len(batch) // world) + min(r, len(batch) % world) for r in (rank, rank + 1)
            ]
            return batch[edges[0] : edges[1]]

        return [[part(batch, rank) for batch in items] for rank in range(world)]
    if level == "sample":
        return [items[rank::world] for rank in range(world)]
    lengths = [len(items[rank::world]) for rank in range(world)]
    if remainder and len(items) > world and len(items[-1]) < width:
        lengths.append(lengths.pop(0))  # the short batch is to be in the last step
    return [items[sum(lengths[:rank]) :][:length] for rank, length in enumerate(lengths)]


@settings(seeded, max_examples=250)
@given(st.data())
def test_every_recipe_keeps_the_laws(data):
    with small_world() as write:
        check_laws(data.draw, write)


def check_laws(draw, write):
    mixed = draw(st.integers(0, 3)) == 0
    source, rows, dropped = draw_mix(draw, write) if mixed else (*draw_source(draw, write), 0)
    cases, epoch, world = draw_cases(draw, write), draw(st.integers(0, 2)), draw(st.integers(1, 4))
    split = {"world_size": world, "level": draw(st.sampled_from(["shard", "sample"]))}
    before = copy.deepcopy(rows)

    ranks, width, remainder = [rows], 1, None
    for number, case in enumerate(cases):
        if case is SPLIT:
            cut = remainder not in (None, "ragged") and width % world == 0 and draw(st.booleans())
            ranks = split_model(ranks[0], world, split["level"], cut, width, remainder)
            split["split_batches"], width = cut, width // world if cut else width
            continue
        if case.remainder:
            remainder, width = (
                case.remainder,
                getattr(case.stage, "size", 0) or case.stage.max_tokens,
            )
        for rank, items in enumerate(ranks):
            prefix = join(source, cases[: number + 1], epoch, rank=rank, even=False, **split)
            note(repr(prefix))
            ranks[rank], lost = case.model(items, [rows_of(item) for item in prefix])
            dropped = None if None in (lost, dropped) else dropped + lost

    steps = (min if remainder == "drop" else max)(map(len, ranks))
    evened = sum(count_rows(items[steps:]) for items in ranks)
    counts = [[count_rows(items[step : step + 1]) for step in range(steps)] for items in ranks]
    last = [count[-1] for count in counts if count]
    whole = all(last) if remainder == "ragged" else sum(last) == width * world
    for rank, expected in enumerate(ranks):
        recipe = join(source, cases, epoch, rank=rank, **split)
        note(repr(recipe))
        items = list(recipe)
        assert len(recipe) == len(items) == steps
        for step, item in enumerate(items):
            here = counts[rank][step]
            if remainder is None:
                assert item.valid is bool(here)
            else:
                tallest = max(1, *(count[step] for count in counts))
                height = {"keep": tallest, "ragged": max(here, 1)}.get(remainder, width)
                assert item.valid.tolist() == [True] * here + [False] * (height - here)
            assert not here or rows_of(item) == expected[step]
            if "id" in item and not mixed:
                assert plain(item)["id"] == (
                    item.index + 1 if remainder is None else (item.index + 1).tolist()
                )
        meta = recipe.meta
        assert (meta.length, meta.rank, meta.world_size, meta.epoch) == (steps, rank, world, epoch)
        assert meta.rows == sum(counts[rank])
        assert meta.padding == sum(len(i.valid) if remainder else 1 for i in items) - meta.rows
        assert meta.total_rows == sum(map(sum, counts))
        assert dropped is None or meta.dropped == dropped + evened
        assert meta.remainder == (0 if whole else sum(last))
        assert meta.global_batch_size == (None if remainder in (None, "ragged") else width * world)
        assert recipe.explain().data["ranks"][rank]["filler"] == meta.padding

        # Any worker of any number, from any step.
        start, workers = draw(st.integers(0, steps)), draw(st.integers(1, 3))
        assert plains(stream(recipe._schedule(), start, workers)) == plains(items[start::workers])
        if rank == 0 and draw(st.integers(0, 19)) == 7:
            assert plains(Loader(recipe, num_workers=2)) == plains(items)
        if remainder:
            for batch, item in zip(recipe | Collate(3), items, strict=True):
                tokens = [ids[:3] for ids in item["input_ids"]]
                longest = max(map(len, tokens))
                assert batch["input_ids"].tolist() == [t + [0] * (longest - len(t)) for t in tokens]
    assert rows == before


@settings(seeded, max_examples=150)
@given(st.data())
def test_every_row_comes_once_through_changes_of_world_size(data):
    with small_world() as write:
        check_resumes(data.draw, write)


def check_resumes(draw, write):
    source, _ = draw_source(draw, write)
    cases = [c for c in draw_cases(draw, write) if c is SPLIT or c.remainder != "drop"]
    level, worlds = (
        draw(st.sampled_from(["shard", "sample"])),
        draw(st.lists(st.integers(1, 4), min_size=2, max_size=4)),
    )

    def loaders(world):
        return [
            Loader(join(source, cases, 0, rank=r, world_size=world, level=level))
            for r in range(world)
        ]

    def real_rows(items):
        found = [rows_of(item) for item in items if item.valid is not False]
        return [row for item in found for row in (item if isinstance(item, list) else [item])]

    note(repr(loaders(worlds[0])[0].pipeline))
    unbroken = [row for loader in loaders(worlds[0]) for row in real_rows(loader)]
    seen, state, done = [], None, 0
    for leg, world in enumerate(worlds):
        group = loaders(world)
        try:
            for loader in group if state else ():
                loader.load_state_dict(state)
        except ValueError as error:
            after = {type(case.stage).__name__ for case in cases[cases.index(SPLIT) + 1 :]}
            culprits = after - {"Map"} if level == "sample" else after & {"Take", "Skip", "Repeat"}
            assert any(f"because of {name}" in str(error) for name in culprits), error
            return
        (length,) = {len(loader) for loader in group}
        left = length - done
        # The first leg takes a step: what follows the split makes rows that depend on its world.
        steps = left if leg == len(worlds) - 1 else draw(st.integers(min(leg == 0, left), left))
        for loader in group:
            batches = iter(loader)
            seen += real_rows([next(batches) for _ in range(steps)])
        (saved,) = {json.dumps(loader.state_dict()) for loader in group}
        state, done = json.loads(saved), done + steps
        if steps == left:
            assert state["epoch"] == (1 if steps else 0)
            break
    assert bag(seen) == bag(unbroken)


def test_every_public_stage_is_held_to_the_laws():
    used = Path(__file__).read_text() + Path(model.__file__).read_text()
    assert [name for name in stages.__all__ if f"{name}(" not in used] == []
