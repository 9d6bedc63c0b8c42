"""Tests that packs keep to their limits, are nearly full, and cost about the same."""

import numpy as np
import pytest

from benchmarks.real_shapes import MIXES, sample_sizes
from internvl_train.data import plan_packs


@pytest.mark.parametrize("seed", range(90))
def test_every_sample_is_packed_once_within_the_limits(seed):
    rng = np.random.default_rng(seed)
    max_tokens = rng.integers(10, 500)
    max_tiles = rng.integers(1, 20)
    count = rng.integers(0, 600)
    tokens = rng.integers(1, max_tokens // rng.integers(1, 8) + 1, count)
    tiles = rng.integers(0, max_tiles + 1, count)
    has_images = rng.random(count) < rng.random()
    tiles[~has_images] = 0
    kinds_of_cost = [None, tokens**2 + 50 * tiles, np.where(tiles > 0, rng.lognormal(0, 2, count), 0)]
    cost = kinds_of_cost[seed % len(kinds_of_cost)]
    packs = list(plan_packs(tokens, tiles, max_tokens=max_tokens, max_tiles=max_tiles, cost=cost))
    assert sorted(sample for pack in packs for sample in pack) == list(range(count))
    assert all(0 < tokens[pack].sum() <= max_tokens and tiles[pack].sum() <= max_tiles for pack in packs)


def test_a_sample_goes_to_the_fullest_pack_that_takes_it():
    assert sorted(plan_packs([6, 7, 3, 4], [0] * 4, max_tokens=10, max_tiles=4)) == [[0, 3], [1, 2]]
    assert sorted(plan_packs([6, 7, 3], [0, 4, 1], max_tokens=10, max_tiles=4)) == [[0, 2], [1]]


@pytest.mark.parametrize("tokens_per_tile", [16, 256])
@pytest.mark.parametrize("text_share", [0, 0.001, 0.5])
def test_packs_are_nearly_full_whichever_limit_binds(tokens_per_tile, text_share):
    rng = np.random.default_rng(0)
    tiles = rng.choice([1, 3, 7, 13], 10_000)
    tiles[rng.random(10_000) < text_share] = 0
    tokens = tiles * tokens_per_tile + rng.lognormal(5, 1.3, 10_000).clip(5, 8000).astype(int)
    packs = list(plan_packs(tokens, tiles, max_tokens=16384, max_tiles=48))
    assert len(packs) < 1.03 * max(tokens.sum() / 16384, tiles.sum() / 48)


def test_a_sample_over_a_limit_is_refused():
    with pytest.raises(ValueError, match="sample 1 has 11 tokens"):
        list(plan_packs([3, 11], [0, 0], max_tokens=10, max_tiles=4))


@pytest.mark.parametrize("size", [60, 100])  # The buffer overflows, or never does.
def test_a_pack_that_nothing_fits_into_does_not_wait_for_the_end(size):
    # Sample 0 leaves the most room of all packs, and still too little for any other sample.
    packs = list(plan_packs([50] + [size] * 500 + [1], [0] * 502, max_tokens=100, max_tiles=1))
    assert packs.index([0]) < 110


@pytest.mark.parametrize(
    ("per_tile", "per_token", "per_pair"), [(7.26e11, 1.4e10, 262_144), (7.26e11, 7e8, 43_008)], ids=["8B", "1B"]
)
@pytest.mark.parametrize("mix", MIXES)
def test_a_compute_budget_evens_the_ranks_without_sorting(mix, per_tile, per_token, per_pair):
    entries = sample_sizes(mix, 30_000)
    tokens = entries["tokens"].astype(float)
    tiles = entries["tiles"]
    cost = per_tile * tiles + per_token * tokens + per_pair * tokens**2
    packs = list(plan_packs(entries["tokens"], tiles, max_tokens=16384, max_tiles=48, cost=cost))
    assert len(packs) <= 1.04 * max(tokens.sum() / 16384, tiles.sum() / 48)
    costs = np.array([cost[pack].sum() for pack in packs])
    for ranks in (64, 512):
        costliest_by_step = [costs[first : first + ranks].max() for first in range(0, len(costs), ranks)]
        assert costs.mean() / np.mean(costliest_by_step) >= 0.98
    assert all(tokens[pack].sum() <= 16384 and tiles[pack].sum() <= 48 for pack in packs)
    order = np.concatenate(packs)
    assert sorted(order) == list(range(len(entries)))
    assert np.abs(order - np.arange(len(order))).max() < 1500
    assert abs(np.corrcoef(tokens[order], np.arange(len(order)))[0, 1]) < 0.02


def test_samples_that_are_alike_keep_their_full_packs():
    tokens = np.random.default_rng(0).integers(36, 40, 4000)
    packs = plan_packs(tokens, np.ones(4000, int), max_tokens=512, max_tiles=8, cost=tokens + 20.0)
    assert {len(pack) for pack in packs} == {8}


def test_the_unit_of_cost_does_not_matter():
    entries = sample_sizes("sft", 2000)
    tokens = entries["tokens"]

    def packs_at(cost):
        return list(plan_packs(tokens, entries["tiles"], max_tokens=16384, max_tiles=48, cost=cost))

    in_small_units = packs_at(tokens * 2**-40)
    assert in_small_units == packs_at(tokens * 2.0**60)
    assert in_small_units != packs_at(None)


@pytest.mark.parametrize("cost", [[1], [1, -1], [1, np.nan]])
def test_a_cost_that_means_nothing_is_refused(cost):
    with pytest.raises(ValueError, match="cost needs a finite number"):
        list(plan_packs([3, 4], [0, 0], max_tokens=10, max_tiles=4, cost=cost))
