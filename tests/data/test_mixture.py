import numpy as np
import pytest

from internvl_train.data.mixture import Mixture, permute


@pytest.mark.parametrize("size", [1, 2, 3, 255, 256, 257, 4097])
def test_permute_is_a_permutation(size):
    assert sorted(permute(np.arange(size), size, [7]).tolist()) == list(range(size))


def test_every_sample_is_equally_likely_at_a_position():
    firsts = [permute(np.zeros(1, np.int64), 40, [seed])[0] for seed in range(2000)]
    chi_square = ((np.bincount(firsts, minlength=40) - 50) ** 2 / 50).sum()
    assert chi_square < 73  # the 0.999 quantile for 39 degrees of freedom


@pytest.mark.parametrize("seed", range(15))
def test_an_epoch_holds_r_times_n_of_each_source(seed):
    draws = np.random.default_rng(seed)
    sizes, repeats = draws.integers(10, 300, 4).tolist(), [0.3, 1, 2.5, draws.uniform(0.1, 4)]
    mixture = Mixture(sizes, repeats, seed)
    sources, samples = mixture.draw(0, 0, len(mixture))
    for source, (size, repeat) in enumerate(zip(sizes, repeats, strict=True)):
        visits = np.bincount(samples[sources == source], minlength=size)
        assert len(visits) == size
        assert visits.sum() == round(size * repeat)
        assert np.floor(repeat) <= visits.min() <= visits.max() <= np.ceil(repeat)


def test_a_fraction_is_drawn_from_the_whole_file_anew_each_epoch():
    def chosen(seed, epoch):
        return set(Mixture([1000], [0.3], seed).draw(epoch, 0, 300)[1].tolist())

    assert chosen(0, 0) == chosen(0, 0)
    assert 450 < np.mean(list(chosen(0, 0))) < 550
    assert 60 < len(chosen(0, 0) & chosen(0, 1)) < 120
    assert 60 < len(chosen(0, 0) & chosen(1, 0)) < 120


def test_any_stretch_can_be_drawn_alone_and_is_mixed():
    mixture = Mixture([3000, 1000], [1, 1], 0)
    whole, stretch = mixture.draw(2, 0, 4000), mixture.draw(2, 500, 1500)
    assert np.array_equal(np.stack(whole)[:, 500:1500], np.stack(stretch))
    assert 0.2 < stretch[0].mean() < 0.3
