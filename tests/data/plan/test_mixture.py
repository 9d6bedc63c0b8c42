import numpy as np
import pytest

from internvl_train.data.plan.mixture import Mixture, apportion, epoch_counts, permute


def mixture_of(sizes, repeats, seed=0, epoch=0):
    counts = epoch_counts(sizes, repeats, square_root=False)
    return Mixture(np.array(sizes), counts, seed, epoch, np.zeros_like(counts))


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
    mixture = mixture_of(sizes, repeats, seed, epoch=seed % 4)
    sources, samples = mixture.draw(0, mixture.counts.sum())
    for source, (size, repeat) in enumerate(zip(sizes, repeats, strict=True)):
        visits = np.bincount(samples[sources == source], minlength=size)
        assert len(visits) == size
        assert visits.sum() == round(size * repeat)
        assert np.floor(repeat) <= visits.min() <= visits.max() <= np.ceil(repeat)


def test_a_fraction_is_drawn_from_the_whole_file_anew_each_epoch():
    def chosen(seed, epoch):
        return set(mixture_of([1000], [0.3], seed, epoch).draw(0, 300)[1].tolist())

    assert chosen(0, 0) == chosen(0, 0)
    assert 450 < np.mean(list(chosen(0, 0))) < 550
    assert 60 < len(chosen(0, 0) & chosen(0, 1)) < 120
    assert 60 < len(chosen(0, 0) & chosen(1, 0)) < 120


@pytest.mark.parametrize("seed", range(25))
def test_any_stretch_can_be_drawn_alone_and_holds_the_mix(seed):
    draws = np.random.default_rng(seed)
    number = draws.integers(1, 12)
    mixture = mixture_of((10 ** draws.uniform(0, 3.5, number)).astype(int), draws.uniform(0.1, 3, number), seed)
    total = mixture.counts.sum()
    whole = np.stack(mixture.draw(0, total))
    for start, stop in np.sort(draws.integers(0, total + 1, (10, 2))):
        assert np.array_equal(np.stack(mixture.draw(start, stop)), whole[:, start:stop])
        assert np.array_equal(mixture.drawn_by(stop), np.bincount(whole[0, :stop], minlength=number))
        shares = mixture.counts / total
        # Each source is within one sample of its share of the time, and the time is within one for each source.
        assert (
            abs(np.bincount(whole[0, start:stop], minlength=number) - (stop - start) * shares) <= 1 + number * shares
        ).all()


def test_the_end_of_a_billion_samples_is_drawn_without_the_rest():
    sources, samples = mixture_of([750_000_000, 250_000_000], [1, 1]).draw(10**9 - 1000, 10**9)
    assert abs(sources.sum() - 250) <= 1
    assert len(set(zip(sources.tolist(), samples.tolist(), strict=True))) == 1000


def test_square_root_balancing_keeps_the_epochs_size():
    # r * sqrt(n) is 100, 10 and 40.
    assert epoch_counts([10_000, 100, 400], [1, 1, 2], square_root=True).tolist() == [7267, 727, 2906]


def test_a_weight_of_zero_gets_nothing():
    assert apportion(10, [0, 1, 0, 1, 1]).tolist() == [0, 4, 0, 3, 3]
