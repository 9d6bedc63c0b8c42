"""Tests how a pack is split into passes."""

import numpy as np
import pytest

from internvl_train.data.index.entries import ENTRY
from internvl_train.data.loader.passes import PackSplitter


def pack_of(tokens, tiles=0):
    entries = np.zeros(len(tokens), ENTRY)
    entries["tokens"] = tokens
    entries["tiles"] = tiles
    return entries


@pytest.mark.parametrize("seed", range(60))
def test_each_sample_runs_once_in_a_pass_that_fits_and_all_ranks_run_equally_many(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 12, rng.integers(1, 5))
    packs = [pack_of(rng.integers(1, 100, count), rng.integers(0, 5, count)) for count in counts]
    bytes_per_pass = float(rng.choice([1, 90, 200, 500, 5000]))
    splitter = PackSplitter(bytes_per_token=1.0, bytes_per_tile=10.0, bytes_per_pass=bytes_per_pass, in_lockstep=True)
    splits = [splitter.split(pack, packs) for pack in packs]
    assert {len(passes) for passes in splits} == {max(len(splitter.split(pack)) for pack in packs)}
    for pack, passes in zip(packs, splits, strict=True):
        sizes = pack["tokens"] + 10 * pack["tiles"]
        assert sorted(sample for samples in passes for sample in samples) == list(range(len(pack)))
        assert all(len(samples) == 1 or sizes[samples].sum() <= splitter.bytes_per_pass for samples in passes)
        assert passes.count([]) == max(0, len(passes) - len(pack))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [([40, 60], [[0, 1]]), ([50, 30, 50, 30], [[0, 1], [2, 3]]), ([10, 500, 20], [[1], [0, 2]]), ([], [[]])],
)
def test_a_pack_takes_few_and_even_passes(tokens, expected):
    splitter = PackSplitter(bytes_per_token=1.0, bytes_per_tile=0.0, bytes_per_pass=100.0, in_lockstep=False)
    assert splitter.split(pack_of(tokens)) == expected
