"""Tests the seeded permutation."""

import numpy as np
import pytest

from internvl_train.data.plan.shuffling import permute


@pytest.mark.parametrize("size", [1, 2, 3, 255, 256, 257, 4097])
def test_permute_is_a_permutation(size):
    assert sorted(permute(np.arange(size), size, [7]).tolist()) == list(range(size))


def test_every_sample_is_equally_likely_at_a_position():
    firsts = [permute(np.zeros(1, np.int64), 40, [seed])[0] for seed in range(2000)]
    chi_square = ((np.bincount(firsts, minlength=40) - 50) ** 2 / 50).sum()
    assert chi_square < 73  # This is the 0.999 quantile for 39 degrees of freedom.
