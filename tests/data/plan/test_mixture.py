"""Tests how often, and in which order, an epoch draws each source's samples."""

from dataclasses import replace

import numpy as np
import pytest

from internvl_train.data.plan.mixture import Mixture, apportion, epoch_counts, first_offsets


def mixture_of(sizes, repeats, seed=0, epoch=0):
    counts = epoch_counts(sizes, repeats, square_root=False)
    return Mixture(np.array(sizes), counts, seed, epoch, np.zeros_like(counts), first_offsets(len(sizes), seed, epoch))


@pytest.mark.parametrize("seed", range(15))
def test_an_epoch_holds_r_times_n_of_each_source(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(10, 300, 4).tolist()
    repeats = [0.3, 1, 2.5, rng.uniform(0.1, 4)]
    mixture = mixture_of(sizes, repeats, seed, epoch=seed % 4)
    sources, samples = mixture.draw(0, mixture.counts.sum())
    for source, (size, repeat) in enumerate(zip(sizes, repeats, strict=True)):
        visits = np.bincount(samples[sources == source], minlength=size)
        assert len(visits) == size
        assert visits.sum() == round(size * repeat)
        assert np.floor(repeat) <= visits.min() <= visits.max() <= np.ceil(repeat)


def test_a_fraction_is_drawn_from_the_whole_file_anew_each_epoch():
    def chosen(seed, epoch):
        _, samples = mixture_of([1000], [0.3], seed, epoch).draw(0, 300)
        return set(samples.tolist())

    assert chosen(0, 0) == chosen(0, 0)
    assert 450 < np.mean(list(chosen(0, 0))) < 550
    assert 60 < len(chosen(0, 0) & chosen(0, 1)) < 120
    assert 60 < len(chosen(0, 0) & chosen(1, 0)) < 120


@pytest.mark.parametrize("seed", range(25))
def test_any_stretch_can_be_drawn_alone_and_holds_the_mix(seed):
    rng = np.random.default_rng(seed)
    source_count = rng.integers(1, 12)
    sizes = (10 ** rng.uniform(0, 3.5, source_count)).astype(int)
    mixture = mixture_of(sizes, rng.uniform(0.1, 3, source_count), seed)
    total = mixture.counts.sum()
    shares = mixture.counts / total
    sources, samples = mixture.draw(0, total)
    for start, stop in np.sort(rng.integers(0, total + 1, (10, 2))):
        assert np.array_equal(mixture.draw(start, stop), (sources[start:stop], samples[start:stop]))
        assert np.array_equal(mixture.drawn_until(stop), np.bincount(sources[:stop], minlength=source_count))
        # Each source is within one sample of its share of the time, and the time is within one for each source.
        deviations = abs(np.bincount(sources[start:stop], minlength=source_count) - (stop - start) * shares)
        assert (deviations <= 1 + source_count * shares).all()


def test_the_end_of_a_billion_samples_is_drawn_without_the_rest():
    sources, samples = mixture_of([750_000_000, 250_000_000], [1, 1]).draw(10**9 - 1000, 10**9)
    assert abs(sources.sum() - 250) <= 1
    assert len(set(zip(sources.tolist(), samples.tolist(), strict=True))) == 1000


def test_square_root_balancing_keeps_the_epochs_size():
    # r * sqrt(n) is 100, 10 and 40.
    assert epoch_counts([10_000, 100, 400], [1, 1, 2], square_root=True).tolist() == [7267, 727, 2906]


def test_a_weight_of_zero_gets_nothing():
    assert apportion(10, [0, 1, 0, 1, 1]).tolist() == [0, 4, 0, 3, 3]


@pytest.mark.parametrize("seed", range(10))
def test_many_short_mixtures_in_a_row_draw_as_one_does(seed):
    rng = np.random.default_rng(seed)
    whole = mixture_of([500, *rng.integers(1, 12, 8)], [1] * 9, seed)
    stops = np.sort(rng.choice(np.arange(1, whole.counts.sum()), 60, replace=False))
    mixture = whole
    parts = []
    for length in np.diff(stops, prepend=0):
        parts.append(mixture.draw(0, length))
        mixture = replace(mixture, drawn_before=mixture.drawn_until(length), offsets=mixture.offsets_at(length))
    np.testing.assert_array_equal(np.concatenate(parts, axis=1), whole.draw(0, stops[-1]))
