"""Random series of changes to weights, sources, batch size and world size."""

import collections
import itertools
import json

import pyarrow.compute as pc
import pytest
from hypothesis import currently_in_test_context, given, note, settings
from hypothesis import strategies as st

from pipeline import Loader
from stages import (
    Batch,
    Filter,
    FlatMap,
    Map,
    Mix,
    Pack,
    ReadParquet,
    Repeat,
    Shuffle,
    SplitByNode,
    Take,
)
from tests.helpers import plain
from tests.model import flat_mapped
from tests.test_laws import EXAMPLES, census_in, seeded, small_world

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(resumed run measures|too small|is dropped|short pack)"
)

NAMES, WORLDS, SIZES = "abc", st.integers(1, 4), st.integers(1, 3)
LONG_ENOUGH = Filter(pc.list_value_length(pc.field("input_ids")) > 1)


def draw_documents(draw, write, number):
    """A source in which no token comes twice, and its tokens. Every rank has some."""
    sizes = draw(st.lists(st.integers(6, 12), min_size=2, max_size=3))

    def tokens(n):
        return [number * 1000 + n * 10 + k for k in range(2 + n * 7 % 8 if n % 9 else n % 2)]

    source = ReadParquet(write(*sizes, group=draw(st.integers(1, 9)), input_ids=tokens))
    return source, [tokens(n) for n in range(sum(sizes))]


def draw_shuffle(draw):
    return Shuffle(0, draw(st.sampled_from([None, 5])), draw(st.booleans()))


def chain(source, *stages):
    for stage in filter(None, stages):
        source = source | stage
    return source


def tokens_of(items):
    rows = (
        row for i in map(plain, items) for row in itertools.compress(i["input_ids"], i["@valid"])
    )
    return [token for row in rows for token in row]


def run_leg(recipe_of, world, state, steps):
    """Each rank's batches, and the state that all of them have then."""
    batches, states = [], set()
    for rank in range(world):
        loader = Loader(recipe_of(SplitByNode(rank, world)), allow_changes=True)
        if state:
            loader.load_state_dict(state)
        batches.append(list(itertools.islice(loader, steps)))
        states.add(json.dumps(loader.state_dict()))
    (saved,) = states
    if currently_in_test_context():
        note(f"{loader.pipeline}, {steps} steps: {saved}")
    return batches, json.loads(saved)


def assert_passes_are_whole(given, following, tokens):
    """One rank goes on alone. At the end of the last pass that was begun, all counts are equal."""
    counts = collections.Counter(dict.fromkeys(tokens, 0))
    counts.update(given)
    assert len(counts) == len(tokens)
    enough = max(counts.values()) + 2
    for token in following:
        if len(set(counts.values())) == 1:
            return
        counts[token] += 1
        assert counts[token] <= enough, "some token is never given, or is given too often"


def going_on(recipe, state):
    loader = Loader(recipe, allow_changes=True)
    loader.load_state_dict(state)
    return (token for batch in loader for token in tokens_of([batch]))


@settings(seeded, max_examples=EXAMPLES // 6)
@given(st.data())
@pytest.mark.slow
def test_an_endless_recipe_gives_every_token_of_a_pass_once(data):
    draw = data.draw
    with small_world() as write:
        source, documents = draw_documents(draw, write, 1)
        shuffle, filtered = draw_shuffle(draw), draw(st.booleans())
        order = draw(
            st.sampled_from(
                [
                    "SsRFP",
                    "sSRFP",
                    "SsFPR",
                    "SsFRP",
                    "SsFBR",
                    "SsFR",
                    "SsFpR",
                    "SsRFC",
                    "SsRFCP",
                    "sRFCcOP",
                    "SsFCRP",
                ]
            )
        )
        packs = {"P": Pack(draw(st.integers(1, 12))), "p": Pack(9, "best_fit")}
        packs |= {"C": flat_mapped(4).stage, "c": flat_mapped(2).stage, "O": LONG_ENOUGH}
        tokens = [t for each in documents if len(each) > filtered for t in each]
        if "O" in order:  # which drops the last token of a document of odd length
            tokens = [t for each in documents for t in each[: len(each) // 2 * 2]]

        def recipe(split, size, limit):
            stages = {"S": shuffle, "s": split, "R": Repeat(), "B": Batch(2), **packs}
            stages["F"] = filtered and LONG_ENOUGH
            last = None if "B" in order else Batch(size)
            return chain(source, *map(stages.get, order), last, limit and Take(limit))

        state, seen, done = None, [], 0
        for leg in range(draw(st.integers(1, 5))):
            world, size, steps = draw(WORLDS), draw(SIZES), draw(st.integers(leg == 0, 12))
            limit = done + steps + draw(st.integers(0, 1))
            with census_in(write.root / f"census {draw(st.integers(0, 1))}"):
                if draw(st.booleans()):
                    recipe(SplitByNode(0, 1), 1, 1)._prepare(None, everything=True)
                ranks, state = run_leg(lambda s: recipe(s, size, limit), world, state, steps)
            assert {len(batches) for batches in ranks} == {steps}
            seen, done = seen + tokens_of(itertools.chain(*ranks)), done + steps
        assert_passes_are_whole(seen, going_on(recipe(SplitByNode(0, 1), 2, None), state), tokens)


def draw_thinning(draw):
    """Stages that may leave a rank with nothing, and which of a source's documents they keep."""
    least = draw(st.integers(1, 9))

    def is_late(ids):
        return bool(ids) and ids[0] % 1000 >= 10 * least

    def each_token(row):
        return [{"input_ids": [token]} for token in row["input_ids"] if is_late(row["input_ids"])]

    fails = Map(lambda row: 1 / (row["input_ids"][:1] != [1010]) and None, on_error="filler")
    late = Filter(lambda row: is_late(row["input_ids"]))
    return draw(
        st.sampled_from(
            [
                (late, is_late),
                (FlatMap(each_token), is_late),
                (fails | late, lambda ids: is_late(ids) and ids[0] != 1010),
            ]
        )
    )


def draw_mixer(draw, write, thinned=False):
    """A function that makes a named mix in one of its forms, and each source's tokens."""
    parts = {name: draw_documents(draw, write, n) for n, name in enumerate(NAMES, 1)}
    form = draw(st.sampled_from(["split after", "split each", "batches"]))
    shuffle, pack = draw_shuffle(draw), draw(st.none() | st.builds(Pack, st.integers(3, 12)))

    thinning, keeps = draw_thinning(draw) if thinned else (None, len)
    shuffle = None if thinned and draw(st.booleans()) else shuffle

    def mixer(split, size, names, weights, until):
        inner = [
            shuffle,
            form != "split after" and split,
            thinning,
            pack or (thinning is None and LONG_ENOUGH),
        ]
        sources = {
            name: chain(parts[name][0], *inner, form == "batches" and Batch(size + n % 2))
            for n, name in enumerate(NAMES)
            if name in names
        }
        after = form == "split after" and SplitByNode(split.rank, split.world_size, "sample")
        return chain(Mix(sources, weights, until), after, form != "batches" and Batch(size))

    tokens = {
        name: [
            t
            for each in documents
            if keeps(each) and (pack or thinned or len(each) > 1)
            for t in each
        ]
        for name, (_, documents) in parts.items()
    }
    return mixer, form, tokens


@settings(seeded, max_examples=EXAMPLES // 12)
@given(st.data())
@pytest.mark.slow
def test_a_mix_keeps_its_shares_and_gives_every_token_of_a_pass_once(data):
    draw = data.draw
    with small_world() as write:
        mixer, form, tokens = draw_mixer(draw, write)
        state, seen = None, []
        for leg in range(draw(st.integers(1, 4))):
            weights = draw(st.dictionaries(st.sampled_from(NAMES), SIZES, min_size=1))
            names = [*weights, *draw(st.sets(st.sampled_from(NAMES)))]
            world, size, steps = draw(WORLDS), draw(SIZES), draw(st.integers(leg == 0, 25))
            until = draw(st.sampled_from(["never", 10**6]))
            ranks, state = run_leg(
                lambda split: mixer(split, size, names, weights, until), world, state, steps
            )
            for batches in ranks:
                sources = [b.source[:1] if form == "batches" else b.source for b in batches]
                counts = collections.Counter(itertools.chain(*sources))
                for name in NAMES:
                    share = weights.get(name, 0) / sum(weights.values())
                    assert abs(counts[name] - share * counts.total()) <= 4 * bool(share)
                assert form != "batches" or sources == [b.source[:1] for b in ranks[0]]
            seen += tokens_of(itertools.chain(*ranks))
        for number, name in enumerate(NAMES, 1):
            alone = mixer(SplitByNode(0, 1), 2, [name], {name: 1}, "never")
            own = [token for token in seen if token // 1000 == number]
            assert_passes_are_whole(own, going_on(alone, state), tokens[name])


@settings(seeded, max_examples=EXAMPLES // 6)
@given(st.data())
@pytest.mark.slow
def test_without_weights_every_token_comes_once_through_any_changes(data):
    draw = data.draw
    with small_world() as write:
        mixer, _, tokens = draw_mixer(draw, write, thinned=draw(st.integers(0, 2)) > 0)
        state, seen, legs = None, [], draw(st.integers(1, 4))
        for leg in range(legs):
            last = leg == legs - 1
            names = NAMES if last else draw(st.sets(st.sampled_from(NAMES), min_size=1))
            world, size, steps = (
                draw(WORLDS),
                draw(SIZES),
                None if last else draw(st.integers(1, 4) | st.integers(1, 30)),
            )
            ranks, state = run_leg(lambda s: mixer(s, size, names, None, None), world, state, steps)
            assert len({len(batches) for batches in ranks}) == 1
            seen += tokens_of(itertools.chain(*ranks))
            if state["epoch"]:
                break
        assert len(seen) == len(set(seen)) and set(seen) >= {t for n in names for t in tokens[n]}


def test_a_rank_with_nothing_in_a_fresh_pass_still_counts_its_leftovers(write):
    rows, state, seen = ReadParquet(write(12, input_ids=lambda n: [n])), None, []
    for world, steps in [(1, 1), (2, 1), (3, None)]:
        ranks, state = run_leg(
            lambda split: Mix({"a": rows | split | Filter(pc.field("id") > 5)}) | Batch(1),
            *(world, state, steps),
        )
        seen += tokens_of(itertools.chain(*ranks))
    assert sorted(seen) == [*range(6, 12)]


def test_a_row_draws_the_same_numbers_in_a_pass_after_any_change(write):
    rows, state, seen = ReadParquet(write(6)), None, []
    noise = Map(lambda _, rng: {"x": rng.random()}, with_rng=True)
    for world, steps in [(2, 1), (1, 10)]:
        ranks, state = run_leg(lambda split: rows | split | Repeat() | noise, world, state, steps)
        seen += [row["x"] for row in itertools.chain(*ranks)]
    assert sorted(seen) == sorted(row["x"] for row in rows | Repeat(2) | noise)
