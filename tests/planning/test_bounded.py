"""What is held and read while streaming, counted in Arrow's bytes and in decoded rows."""

from unittest import mock

import pyarrow as pa
import pytest

from pipeline.census.store import Census
from stages import Batch, Pack, ReadParquet, Shuffle
from stages.files.file_set import FileSet
from tests.helpers import python


def most_megabytes(recipe, folder):
    code = f"""
import pyarrow
from stages import *
rows = ReadParquet({str(folder)!r})
assert sum(1 for _ in {recipe} | Batch(8))
print(pyarrow.default_memory_pool().max_memory())
"""
    return int(python("-c", code).stdout) / 1e6


def test_long_values_that_a_footer_counts_only_once(write):
    prompts = pa.DictionaryArray.from_arrays([0, 1] * 2000, ["x" * 150_000, "y" * 150_000])
    folder = write.tables({"prompt": prompts}, store_schema=False)  # 600 MB when decoded
    assert most_megabytes("rows | Shuffle(window=40)", folder) < 300


def test_the_sources_of_a_mix_share_one_budget(write):
    table = {"text": [f"{n:05}" * 600 for n in range(6400)]}
    folder = write.tables(table, group=400, use_dictionary=False)  # 16 lanes of 1.2 MB each
    mix = "Mix([rows | Shuffle(seed, 32) for seed in range(30)], [1] * 30, 1500)"
    assert most_megabytes(mix, folder) < 300


@pytest.fixture
def documents(write):
    return ReadParquet(write(600, group=100, input_ids=lambda n: [n] * (n % 9 + 1)))


def test_rows_that_a_census_has_kept_are_not_read_again(documents):
    with mock.patch.object(FileSet, "read", autospec=True, side_effect=FileSet.read) as read:
        assert sum(1 for _ in documents | Pack(16, "best_fit", window=200)) > 150
    assert sorted(call.args[1] for call in read.call_args_list) == list(range(6))


@pytest.mark.parametrize("stage", [Pack(16), Batch(4, dedup="id")])
def test_a_stored_fact_is_looked_up_once_to_plan_its_row(documents, stage):
    len(documents | stage)
    recipe = documents | Shuffle() | stage
    with mock.patch.object(Census, "at", autospec=True, side_effect=Census.at) as at:
        assert len(recipe) if isinstance(stage, Batch) else sum(1 for _ in recipe)
    assert sum(len(call.args[1]) for call in at.call_args_list) == 600
