"""Random recipes, files, ranks and workers, against the list-based model."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset
from deltalake import write_deltalake
from hypothesis import HealthCheck, Phase, assume, given, note, seed, settings
from hypothesis import strategies as st

import stages
from pipeline import Loader, Source
from pipeline.epoch.history import traced_tally
from pipeline.planning.origins import SourceRow
from pipeline.planning.plan import traced_to
from pipeline.runtime.parcels import stages_within
from pipeline.runtime.stream import stream
from pipeline.stage.traits import Traits
from pipeline.util.sizes import SIZES
from stages import (
    Cache,
    Collate,
    FromDataset,
    FromIterable,
    Generate,
    GlobalBatch,
    Map,
    Mix,
    ReadArrow,
    ReadCsv,
    ReadFiles,
    ReadHub,
    ReadJson,
    ReadParquet,
    ReadTar,
    ReadText,
    ReadTokens,
    SplitByNode,
    Zip,
)
from tests import formats, model
from tests.helpers import Writer, plain, plains
from tests.model import Case, bag, count_rows

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(key|same seed|resumed run|too small|pads with|leaves out|is dropped|virtual|empty)"
)

seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate] if os.environ.get("EVENFEED_TEST_NO_SHRINK") else list(Phase),
    report_multiple_bugs=False,
)

SMALL = {
    "slight_share": 0.5,
    "piece_rows": 3,
    "cursor_bytes": 600,
    "segment_bytes": 700,
    "short_pass_rows": 20,
    "weave_rows": 8,
    "measured_rows": 3,
    "sample_rows": 2,
    "counted_rows": 6,
    "census_block_rows": 5,
    "request_rows": 9,
    "costly_request_rows": 8,
    "python_request_rows": 7,
    "block_bytes": 400,
    "json_step_bytes": 150,
    "block_files": 3,
    "iterable_rows": 4,
    "dataset_block_rows": 4,
    "cache_block_rows": 4,
    "cache_part_blocks": 2,
    "share_tolerance": 1,
}
SPLIT = object()
EXAMPLES = int(os.environ.get("EVENFEED_TEST_EXAMPLES", 48))


@contextlib.contextmanager
def small_world():
    """A folder, and internal sizes so small that a few rows cross every kind of boundary."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(SIZES, **SMALL))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(census_in(folder / "census"))
        stack.enter_context(mock.patch("os.fsync"))
        yield Writer(folder)


def census_in(folder):
    return mock.patch.dict(os.environ, EVENFEED_CACHE=str(folder))


def make_row(number):
    ids = [number * 10 + n for n in range(number * 7 % 10 * 7 % 9)]
    row = {"id": number, "text": " ".join(str(n + 2000) for n in ids[1:]), "input_ids": ids}
    return row | model.key_of(row)


@dataclasses.dataclass(frozen=True)
class Tables(Source):
    """A source as a user would write one."""

    tables: tuple
    thread_safe: bool

    def sizes(self):
        return [len(table) for table in self.tables]

    def read(self, block, columns):
        yield from self.tables[block].select(columns or SCHEMA.names).to_batches(2)

    def version(self, block):
        return str(self.tables[block]["id"].to_pylist())


SCHEMA = pa.Table.from_pylist([make_row(1)]).schema
READERS = {
    "parquet": ReadParquet,
    "file": ReadArrow,
    "stream": ReadArrow,
    "dataset": FromDataset,
    "iterable": FromIterable,
    "own": Tables,
    "json": ReadJson,
    "json.gz": ReadJson,
    "tar": ReadTar,
    "tar.gz": ReadTar,
    "files": ReadFiles,
    "tokens": ReadTokens,
    "flat tokens": ReadTokens,
    "json array": ReadJson,
    "csv": ReadCsv,
    "csv.gz": ReadCsv,
    "hub": ReadHub,
    "zip": Zip,
    "written": ReadParquet,
    "delta": ReadParquet,
    "text": ReadText,
    "text.gz": ReadText,
}
KINDS = list(READERS)


def draw_source(draw, write, first=1, kinds=KINDS):
    """A source, its rows, and the numbers of the rows in each of its files."""
    sizes = draw(st.lists(st.integers(0, 14), min_size=1, max_size=4))
    rows = [make_row(first + n) for n in range(sum(sizes))]
    table, group = pa.Table.from_pylist(rows, SCHEMA), draw(st.integers(1, 9))
    files = [table.slice(sum(sizes[:n]), size) for n, size in enumerate(sizes)]
    kind = draw(st.sampled_from(kinds if rows else KINDS[:6]))  # no rows, no columns
    if kind == "parquet":
        source = ReadParquet(write.tables(*files, group=group))
    elif kind == "hub":
        source = ReadHub(write.tables(*files, group=group))
    elif kind == "zip":  # the heavier side decides what counts as a file
        name, *others = SCHEMA.names
        files, one = (table[:5], table[5:]), write.tables(*files, group=group)
        source = Zip(ReadParquet(one, [name]), ReadParquet(write.tables(*files), others))
    elif kind == "written":
        ReadParquet(write.tables(*files, group=group)).write(folder := write.tables())
        source, files = ReadParquet(folder), [f for f in files if len(f)]
    elif kind == "delta":
        source, files = write_delta(write.tables(), files), [f for f in files if len(f)]
    elif kind == "own":
        source = Tables(tuple(files), draw(st.booleans()))
    elif kind == "dataset":
        source, files = FromDataset(Dataset(table)), [table]
    elif kind == "iterable":
        source, files = (
            FromIterable(lambda: rows, draw(st.sampled_from([None, len(rows)]))),
            [table],
        )
    elif kind.startswith(("json", "tar", "files", "tokens", "flat", "csv", "text")):
        source, files = write_other_format(kind, write.tables(), files, first)
    else:
        source = ReadArrow(folder := write.tables())
        for number, part in enumerate(files):
            with getattr(pa.ipc, f"new_{kind}")(folder / f"{number}.arrow", SCHEMA) as writer:
                writer.write_table(part, group)
    return source, rows, [file["id"].to_pylist() for file in files]


def write_delta(folder, files):
    """A table that once had other rows. Its files' random names are replaced by ones in order."""
    write_deltalake(folder, pa.Table.from_pylist([make_row(999)], SCHEMA))
    for number, table in enumerate(filter(len, files), 1):
        write_deltalake(folder, table, mode="append" if number > 1 else "overwrite")
        log = folder / f"_delta_log/{number:020}.json"
        actions = map(json.loads, log.read_text().splitlines())
        (name,) = (action["add"]["path"] for action in actions if "add" in action)
        (folder / name).rename(folder / f"{number}.parquet")
        log.write_text(log.read_text().replace(name, f"{number}.parquet"))
    return ReadParquet(folder, table_version=number)


def write_other_format(kind, folder, files, first):
    if kind == "files":
        for row in pa.concat_tables(files).to_pylist():
            (folder / f"{row['id']:03}.json").write_text(json.dumps(row))
        decode = Map(
            lambda row: json.loads(row["bytes"]), remove_columns=["path", "folder", "bytes"]
        )
        return ReadFiles(folder) | decode, [pa.concat_tables(files)]
    for number, table in enumerate(files):
        path, rows = folder / f"{number}.{kind}", table.to_pylist()
        if kind == "tokens":
            formats.write_tokens(folder / str(number), [row["input_ids"] for row in rows])
        elif kind == "flat tokens":
            formats.write_flat_tokens(folder / f"{number}.ds", [row["input_ids"] for row in rows])
        elif kind == "json array":
            path.write_text(json.dumps(rows, indent=1))
        elif kind.startswith("csv"):
            formats.write_csv(path, [[row["id"], json.dumps(row, indent=0)] for row in rows])
        elif kind.startswith("tar"):
            formats.write_tar(path, {f"{row['id']}.json": json.dumps(row).encode() for row in rows})
        else:
            formats.write_json(path, rows)
    if kind.startswith("csv"):
        decode = Map(lambda row: json.loads(row["json"]), remove_columns=["number", "json"])
        return ReadCsv(folder) | decode, files
    if kind.startswith("text"):
        return ReadText(folder, "line") | Map(
            lambda row: json.loads(row["line"]), remove_columns=["line"]
        ), files
    if kind.endswith("tokens"):
        return ReadTokens(folder) | Map(
            functools.partial(with_fields, first), with_index=True
        ), files
    if kind.startswith("tar"):
        decode = Map(lambda row: json.loads(row["json"]), remove_columns=["__key__", "json"])
        return ReadTar(folder) | decode, files
    return ReadJson(folder), files


def with_fields(first, row, index):
    return {name: value for name, value in make_row(first + index).items() if name not in row}


def draw_branch(draw, write, first):
    """A source with some stages that vary with no pass, its rows, and how many it drops."""
    recipe, rows, _ = draw_source(draw, write, first)
    dropped, fixed = 0, st.builds(model.shuffled, st.just(first), model.windows, st.just(False))
    inside = [fixed, *model.ROW_WISE[:1], *model.ROW_WISE[2:], st.builds(model.skipped, st.just(1))]
    for case in draw(st.lists(st.one_of(inside), max_size=2)):
        recipe = recipe | case.stage
        rows, lost = case.model(rows, model.Seen(map(dict, recipe)))
        dropped += lost
    return recipe, rows, dropped


def draw_mix(draw, write):
    """A mix, its rows once they are checked, and how many it drops."""
    parts = [draw_branch(draw, write, first) for first in (1, 61, 121)[: draw(st.integers(1, 3))]]
    pipelines, sources, lost = zip(*parts, strict=True)
    named = draw(st.booleans())
    if draw(st.booleans()) or not all(sources):
        mix = Mix(dict(zip("abc", pipelines, strict=False)) if named else pipelines)
        counts = list(map(len, sources))
    elif named:
        weights, until = (
            {n: draw(st.integers(1, 3)) for n in "abc"[: len(parts)]},
            draw(st.integers(0, 20)),
        )
        mix = Mix(dict(zip("abc", pipelines, strict=False)), weights, until).then({"a": 1}, 3)
        counts = [[row.source for row in mix].count(name) for name in weights]
        assert sum(counts) == until + 3 and [row.source for row in mix][-3:] == ["a"] * 3
    else:
        weights, until = [draw(st.integers(1, 3)) for _ in parts], draw(st.integers(0, 8))
        mix, counts = Mix(pipelines, weights, until * sum(weights)), [w * until for w in weights]
    seen, dropped = [dict(row) for row in mix], 0
    assert len(seen) == sum(counts)
    for rows, count, each in zip(sources, counts, lost, strict=True):
        assert [row for row in seen if row in rows] == (rows * count)[:count]
        dropped += max(len(rows) - count, 0) + each * max(-(-count // max(len(rows), 1)), 1)
    return mix, seen, dropped


def draw_cases(draw, write, traits, own=None):
    """Stages in an order that has to work. `own` is a user's stage, which comes first."""

    def some(strategies, most):
        return draw(st.lists(st.one_of(strategies), max_size=most))

    cases = [model.tokenized()] if draw(st.booleans()) else []
    if own:
        cases.insert(0, own)
        traits = Traits.of([ReadParquet("any"), own.stage])
    if not traits.changed and draw(st.integers(0, 5)) == 0:
        cases.insert(0, model.with_neighbours(draw(st.integers(-2, 3))))
    if not traits.reordered and draw(st.integers(0, 4)) == 0:
        cases += [*some(model.ROW_WISE, 1), draw(model.GENERATORS)]
    if not (traits.shuffled or traits.reshuffled or traits.named) and draw(st.integers(0, 4)) == 0:
        cases += some(model.ROW_WISE, 2)
        cases += [draw(model.PACKS), draw(model.MAPS)] if draw(st.booleans()) else []
        cases.append(Case(Cache(write.root / "cache", version=1), lambda items, _: (items, 0)))
    early = len(cases) if any(isinstance(case.stage, (Cache, Generate)) for case in cases) else 0
    choosing = [] if early else [model.CHOOSING]  # which needs the rows' id
    cases += some([model.SHUFFLES, *choosing, *model.ROW_WISE, *model.ON_ANY_ITEMS], 4)
    packing = draw(st.integers(0, 3)) == 0
    if packing:
        cases += [draw(model.PACKS), *some([model.SHUFFLES, *model.ON_ANY_ITEMS], 2)]
    if draw(st.integers(0, 4)):
        batches = [model.PLAIN_BATCHES, *([] if packing else model.COUNTED_BATCHES)]
        cases.append(draw(st.one_of(batches)))
    cases += some([*model.ON_ANY_ITEMS, model.RANDOM_MAPS], 2)
    early = early or sum(hasattr(case.stage, "reach") for case in cases)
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
        try:
            recipe = recipe | (SplitByNode(**split) if case is SPLIT else case.stage)
        except ValueError as error:  # tests/test_hold_outs.py has those
            assume("hold-out would leak" not in str(error))
            raise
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


def test_every_recipe_keeps_the_laws():
    """It draws further rounds of recipes while some stage has not come up."""
    unused = {getattr(stages, name) for name in stages.__all__} - {*READERS.values()}
    unused = unused - {stages.Neighbours} | {model._Near}
    unused |= {model.Lengths, model.ByKey, model.EveryOtherBackwards}
    for number in range(30):

        @seed(number)
        @settings(seeded, max_examples=EXAMPLES // 3)
        @given(st.data())
        def check(data):
            with small_world() as write:
                unused.difference_update(map(type, check_laws(data.draw, write)))

        check()
        if number >= 2 and not unused:
            break
    assert not unused


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_every_source_keeps_the_laws(kind):
    used = set()

    @settings(seeded, max_examples=max(EXAMPLES // 30, 4))
    @given(st.data())
    def check(data):
        with small_world() as write:
            used.update(map(type, check_laws(data.draw, write, [kind])))

    check()
    assert READERS[kind] in used


@pytest.mark.parametrize("case", model.DOCUMENTED, ids=lambda case: type(case.stage).__name__)
@pytest.mark.slow
@settings(seeded, max_examples=EXAMPLES // 8)
@given(data=st.data())
def test_the_stages_of_the_manual_keep_the_laws(case, data):
    with small_world() as write:
        check_laws(data.draw, write, ["parquet"], case)


def check_laws(draw, write, kinds=KINDS, own=None):
    """Returns the stages that were held to the laws on some rows."""
    mixed = len(kinds) > 1 and draw(st.integers(0, 3)) == 0
    source, rows, more = draw_mix(draw, write) if mixed else draw_source(draw, write, 1, kinds)
    files, dropped = (None, more) if mixed else (more, 0)
    cases = draw_cases(draw, write, source._traits_so_far(), own)
    epoch, world = draw(st.integers(0, 2)), draw(st.integers(1, 4))
    split = {"world_size": world, "level": draw(st.sampled_from(["shard", "sample"]))}
    split["level"] = "sample" if source._traits_so_far().phased else split["level"]
    before = copy.deepcopy(rows)

    ranks, width, remainder = [rows], 1, None
    for number, case in enumerate(cases):
        if case is SPLIT:
            cut = remainder not in (None, "ragged") and width % world == 0 and draw(st.booleans())
            ranks = split_model(ranks[0], world, split["level"], cut, width, remainder)
            split["split_batches"], width = cut, width // world if cut else width
            continue
        if case.remainder:
            sizes = (getattr(case.stage, name, None) for name in ("size", "max_tokens", "window"))
            remainder, width = case.remainder, next(filter(None, sizes))
        for rank, items in enumerate(ranks):
            prefix = join(source, cases[: number + 1], epoch, rank=rank, even=False, **split)
            note(repr(prefix))
            seen = model.Seen(map(rows_of, prefix))
            seen.before = join(source, cases[:number], epoch, rank=rank, even=False, **split)
            seen.files = files
            ranks[rank], lost = case.model(items, seen)
            dropped = None if None in (lost, dropped) else dropped + lost

    steps = (min if remainder == "drop" else max)(map(len, ranks))
    if remainder in ("keep", "ragged"):
        ranks = [model.spread(batches, steps) for batches in ranks]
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

        if steps and rank == 0:
            check_trace(recipe, items, draw(st.integers(0, steps - 1)), cases)

        # Any worker of any number, from any step.
        start, workers = draw(st.integers(0, steps)), draw(st.integers(1, 3))
        assert plains(stream(recipe._schedule(), start, workers)) == plains(items[start::workers])
        if rank == world - 1:
            check_censuses(
                draw, write, lambda r=rank: join(source, cases, epoch, rank=r, **split), items
            )
        if rank == 0 and draw(st.integers(0, 9)) == 7:
            assert plains(Loader(recipe, num_workers=2)) == plains(items)
        if remainder:
            collated = recipe | Collate(3, columns=["input_ids"])
            for batch, item in zip(collated, items, strict=True):
                tokens = [ids[:3] for ids in item["input_ids"]]
                longest = max(map(len, tokens))
                assert batch["input_ids"].tolist() == [t + [0] * (longest - len(t)) for t in tokens]
    used = [*stages_within(recipe._stages), recipe._stages[0], *[Collate()] * bool(remainder)]
    if not split["split_batches"] and draw(st.integers(0, 3)) == 1:
        used.append(check_updates(draw, write, source, cases, epoch, split, bool(remainder)))
    assert rows == before
    return used if meta.total_rows else []


def real_rows(batches):
    return [row for batch in batches for row in rows_of(batch)]


def check_updates(draw, write, source, cases, epoch, split, batched):
    """The updates are the steps of the virtual ranks, on any ranks. Returns the stage."""
    count, level = split["world_size"], split["level"]
    ramp = {0: draw(st.integers(1, 4))} | draw(st.sampled_from([{}, {}, {2: 3}, {1: 1, 3: 2}]))
    sizes, remainder = {n: each * count for n, each in ramp.items()}, draw(model.REMAINDERS)

    def build(rank, world, micro=None):
        stage = GlobalBatch(
            sizes, None if batched else micro, remainder, virtual_ranks=count, balance=False
        )
        return join(source, cases, epoch, rank=rank, world_size=world, level=level) | stage

    alone = build(0, 1)
    note(repr(alone))
    try:
        expected = [real_rows(update) for update in alone]
        # Windows and a weighted mix may order the rows otherwise than on real ranks.
        with mock.patch("pipeline.epoch.virtual._MOST_WINDOW_PARTS", 1):
            undivided = [real_rows(update) for update in build(0, 1)]
    except ValueError as error:  # where a real rank would get filler, a virtual one is refused
        assume("has nothing to repeat on some" not in str(error))
        assume(remainder != "drop" or "would drop every row" not in str(error))
        raise
    mix = source._shape().weave
    if not (mix and mix.holds_shares):
        streams = [join(source, cases, epoch, rank=r, even=False, **split) for r in range(count)]
        items = [[rows_of(i) if batched else [rows_of(i)] for i in each] for each in streams]
        assert undivided == model.updates(items, ramp, epoch, remainder)

    world, micro = draw(st.integers(2, 5)), draw(st.sampled_from([None, 1, 2, 3]))
    recipes = [build(rank, world, micro) for rank in range(world)]
    note(repr(recipes[0]))
    runs = [list(recipe) for recipe in recipes]
    assert [real_rows(itertools.chain(*each)) for each in zip(*runs, strict=True)] == expected
    assert len({tuple(map(len, run)) for run in runs}) == 1
    for recipe, run in zip(recipes, runs, strict=True):
        meta, batches = recipe.meta, [batch for update in run for batch in update]
        assert batched or all(0 < len(batch.valid) <= (micro or 99) for batch in batches)
        assert (len(recipe), meta.total_rows) == (len(expected), sum(map(len, expected)))
        assert meta.rows == len(real_rows(batches))
        assert meta.padding == sum(len(batch.valid) for batch in batches) - meta.rows
        assert meta.total_rows + meta.dropped == alone.meta.total_rows + alone.meta.dropped
    assert recipes[-1].explain().data["ranks"][-1]["filler"] == meta.padding
    if expected:
        step = draw(st.integers(0, len(expected) - 1))
        slots = {(t["rank"], t["slot"]): t["valid"] for t in recipe.trace(step).to_pylist()}
        assert list(slots.values()) == [v for each in runs for b in each[step] for v in b.valid]
        loader = Loader(build(0, 1, micro))
        loader.seek(step)
        resumed = Loader(build(world - 1, world, micro), draw(st.sampled_from([0] * 9 + [2])))
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        with census_in(write.root / "the census of a resumed run"):
            assert list(map(plains, resumed)) == list(map(plains, run[step:]))
    return alone._stages[-1]


def check_trace(recipe, items, step, cases):
    """Each slot's first line is the row that `index` names, and `holding` is the inverse."""
    lines = [line for line in recipe.trace(step).to_pylist() if line["rank"] == 0]
    firsts = [next(each) for _, each in itertools.groupby(lines, lambda line: line["slot"])]
    by_runs = any(case is not SPLIT and isinstance(case.stage, Generate) for case in cases)
    for name in ("valid",) if by_runs else ("valid", "index"):
        if getattr(items[step], name) is not None:
            assert [line[name] for line in firsts] == np.ravel(getattr(items[step], name)).tolist()
    if items[step].source is not None:
        slots = itertools.groupby(lines, lambda line: line["slot"])
        names = ["+".join(sorted({line["source"] for line in each})) for _, each in slots]
        assert names == np.ravel(items[step].source).tolist()
    plan, row = recipe._schedule().plan, SourceRow(lines[-1]["source"], lines[-1]["index"])
    traced = traced_to(plan, row, np.arange(plan.count(step + 1)))
    assert plan.holding(row, step + 1).tolist() == traced.tolist()
    counted = traced_tally(plan, 0, plan.count(step + 1), recipe._schedule().sources)
    assert plan.tally(step + 1) in (None, counted)


def check_censuses(draw, write, build, items):
    """A census that is cold, partly stored or warm gives the same items, from any step."""
    expected = plains(items)
    with census_in(write.root / "another census"):
        for _ in range(3):
            start, count = draw(st.integers(0, len(items))), draw(st.integers(1, len(items) + 1))
            with contextlib.closing(stream(build()._schedule(), start)) as steps:
                assert plains(itertools.islice(steps, count)) == expected[start:][:count]
        assert plains(iter(build())) == expected
        assert len(build()) == len(items) and plains(iter(build())) == expected
    if len(items) > 1:
        check_own_state(draw, write, build, expected)


def check_own_state(draw, write, build, expected):
    """A state loads into a census that is cold, partly taken or complete, wherever it was saved."""
    step = draw(st.integers(1, len(expected) - 1))
    with census_in(write.root / "the state's census"):
        loader = Loader(build())
        batches = iter(loader)
        list(itertools.islice(batches, step))
        state = json.dumps(loader.state_dict())
        list(itertools.islice(batches, draw(st.integers(0, 9))))
        batches.close()
    for folder in ("the state's census", "an empty census", "census"):
        with census_in(write.root / folder):
            resumed = Loader(build())
            resumed.load_state_dict(json.loads(state))
            assert plains(itertools.islice(resumed, 3)) == expected[step:][:3]
            assert (
                step + 3 >= len(expected)
                or resumed.state_dict()["order"][0] == json.loads(state)["order"][0]
            )


@settings(seeded, max_examples=EXAMPLES // 2)
@given(st.data())
def test_every_row_comes_once_through_changes_of_world_size(data):
    with small_world() as write:
        check_resumes(data.draw, write)


def check_resumes(draw, write):
    source, *_ = draw_source(draw, write)
    cases = draw_cases(draw, write, source._traits_so_far())
    cases = [c for c in cases if c is SPLIT or c.remainder != "drop"]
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
        os.environ["EVENFEED_CACHE"] = str(write.root / draw(st.sampled_from(["census", "a", "b"])))
        group = loaders(world)
        for loader in group if state else ():
            loader.load_state_dict(state)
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
    recipe = loaders(1)[0].pipeline
    if recipe._shape().final_limit == len(recipe._stages):
        assert bag(seen) == bag(unbroken)  # a final Take counts steps, whatever they hold
