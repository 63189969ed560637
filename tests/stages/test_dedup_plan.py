"""The dedup arrangement alone: integers in, integers out."""

import numpy as np
import pytest

from stages.batch.dedup import arrange


def batches_of(keys, size, drop):
    order, sizes, *_ = arrange(keys.astype(np.uint64), size, drop)
    assert len(set(order.tolist())) == len(order) == sizes.sum()
    batches = np.split(order, np.cumsum(sizes)[:-1]) if len(sizes) else []
    for batch in batches:
        values = [key for row in keys[batch].tolist() for key in set(row) if key]
        assert len(values) == len(set(values))
        assert len(batch) == size if drop else 0 < len(batch) <= size
    assert drop or len(order) == len(keys)
    return batches


def windows(columns):
    random = np.random.default_rng(columns)
    for _ in range(1500):
        shape, size = (random.integers(1, 160), columns), random.integers(1, 12)
        skewed = random.zipf(random.uniform(1.05, 2), shape)
        sparse = random.integers(0, 300, shape)  # 0 stands for null
        dense = random.integers(1, size + random.integers(1, 5), shape)
        yield (skewed, sparse, dense)[random.integers(3)], size


def test_one_key_takes_the_fewest_batches_possible():
    for keys, size in windows(1):
        counts = np.unique(keys[keys > 0], return_counts=True)[1]
        most, least = counts.max(initial=0), -(-len(keys) // size)
        sizes = [len(batch) for batch in batches_of(keys, size, drop=False)]
        assert len(sizes) == max(least, most)
        if most > least:
            assert max(sizes) - min(sizes) <= 1
        elif most < least:
            assert set(sizes[:-1]) <= {size}


def test_one_key_drops_the_fewest_rows_possible():
    for keys, size in windows(1):
        counts, nulls = np.unique(keys[keys > 0], return_counts=True)[1], (keys == 0).sum()
        best = max(
            n for n in range(len(keys) + 1) if np.minimum(counts, n).sum() + nulls >= n * size
        )
        assert len(batches_of(keys, size, drop=True)) == best


@pytest.mark.parametrize("drop", [False, True])
def test_several_keys_never_clash(drop):
    assert sum(len(batches_of(keys, size, drop)) for keys, size in windows(3)) > 1500


@pytest.mark.parametrize("drop", [False, True])
def test_two_columns_of_common_keys_waste_little(drop):
    keys = np.random.default_rng(0).integers(1, 3000, (12_800, 2))
    assert 198 <= len(batches_of(keys, 64, drop)) <= 201


def test_a_rare_clash_leaves_most_rows_in_their_batch():
    keys = np.arange(1, 1001)[:, None]
    keys[501] = keys[500]
    moved = [row for n, b in enumerate(batches_of(keys, 10, False)) for row in b if row // 10 != n]
    assert len(moved) == 2


@pytest.mark.parametrize("drop", [False, True])
def test_repeated_pairs_are_as_easy_as_one_key(drop):
    keys = np.random.default_rng(0).permutation(64)[:, None] % 8 + [1, 101]
    assert len(batches_of(keys, 4, drop)) == 16
