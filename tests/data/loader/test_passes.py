"""Splitting packs into passes."""

import numpy as np
import pytest

from internvl_train.data.index.entries import ENTRY
from internvl_train.data.loader.passes import PackSplitter


def pack_of(tokens, tiles=0):
    entries = np.zeros(len(tokens), ENTRY)
    entries["tokens"], entries["tiles"] = tokens, tiles
    return entries


@pytest.mark.parametrize("seed", range(60))
def test_each_sample_runs_once_in_a_pass_that_fits_and_all_ranks_run_equally_many(seed):
    draws = np.random.default_rng(seed)
    counts = draws.integers(0, 12, draws.integers(1, 5))
    packs = [pack_of(draws.integers(1, 100, count), draws.integers(0, 5, count)) for count in counts]
    splitter = PackSplitter(1.0, 10.0, float(draws.choice([1, 90, 200, 500, 5000])), in_lockstep=True)
    splits = [splitter.split(pack, packs) for pack in packs]
    assert {len(groups) for groups in splits} == {max(len(splitter.split(pack)) for pack in packs)}
    for pack, groups in zip(packs, splits, strict=True):
        sizes = pack["tokens"] + 10 * pack["tiles"]
        assert sorted(sample for group in groups for sample in group) == list(range(len(pack)))
        assert all(len(group) == 1 or sizes[group].sum() <= splitter.bytes_per_pass for group in groups)
        assert sum(not group for group in groups) == max(0, len(groups) - len(pack))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [([40, 60], [[0, 1]]), ([50, 30, 50, 30], [[0, 1], [2, 3]]), ([10, 500, 20], [[1], [0, 2]]), ([], [[]])],
)
def test_a_pack_takes_few_and_even_passes(tokens, expected):
    assert PackSplitter(1.0, 0.0, 100.0, in_lockstep=False).split(pack_of(tokens)) == expected
