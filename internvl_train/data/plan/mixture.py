"""Decides the order of the samples in an epoch. Any stretch of it can be computed alone, with no state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from internvl_train.data.plan.shuffling import permute
from internvl_train.data.tables import IntArray, concatenated_ranges, positions_by_value


class _Window(NamedTuple):
    """A run of draws in their order. It is exact, except near its two ends."""

    # By source, how many of its draws come before the window.
    draws_before: IntArray  # [sources]
    # For each draw, its source, and how many draws of that source come before it.
    sources: IntArray  # [draws]
    draw_numbers: IntArray  # [draws]

    @property
    def first_position(self) -> int:
        return int(self.draws_before.sum())


@dataclass(frozen=True)
class Mixture:
    """An order of samples in which each source comes at even intervals, so that every stretch holds the mix.

    Each position in the order is one draw from one source. A source cycles through its samples, in a new shuffle for
    each cycle and each epoch.
    """

    # How many samples each source has.
    sizes: IntArray  # [sources]
    # How often each source is drawn in `counts.sum()` positions.
    counts: IntArray  # [sources]
    seed: int
    epoch: int
    # How often each source was drawn earlier in this epoch, under other weights.
    drawn_before: IntArray  # [sources]
    # How much of its interval each source waits before its first draw, from 0 to 1.
    offsets: NDArray[np.float64]  # [sources]

    def draw(self, start: int, stop: int) -> tuple[IntArray, IntArray]:
        """Return the source at each position from `start` to `stop`, and the number of the sample in that source."""
        window = self._window_around(start, stop)
        wanted = slice(start - window.first_position, stop - window.first_position)
        sources = window.sources[wanted]
        draw_numbers = window.draw_numbers[wanted] + self.drawn_before[sources]
        cycles, samples = np.divmod(draw_numbers, self.sizes[sources])
        for source, in_source in positions_by_value(sources):
            size = int(self.sizes[source])
            if size == 1:  # There is nothing to shuffle, and every draw would be a cycle.
                continue
            for cycle, in_cycle in positions_by_value(cycles[in_source]):
                positions = in_source[in_cycle]
                samples[positions] = permute(samples[positions], size, seed=(self.seed, self.epoch, source, cycle))
        return sources, samples

    def drawn_until(self, position: int) -> IntArray:
        """Return how often each source has been drawn in this epoch before `position`."""
        window = self._window_around(position, position)
        sources = window.sources[: position - window.first_position]
        return self.drawn_before + window.draws_before + np.bincount(sources, minlength=len(self.counts))

    def offsets_at(self, position: int) -> NDArray[np.float64]:
        """Return the offsets for a mixture that goes on from `position`, so that no source loses its place in line.

        Without them, a source that is due less than once in each of many short mixtures would come always or never.
        """
        draws = self.drawn_until(position) - self.drawn_before
        next_draws = draws + self.offsets
        is_drawn = self.counts > 0
        time = (next_draws[is_drawn] / self.counts[is_drawn]).min()
        return np.clip(next_draws - time * self.counts, 0, 1)

    def _window_around(self, start: int, stop: int) -> _Window:
        """Return the draws at these positions, with a margin on both sides.

        A source's draw n is due at the time (n + offset) / count.
        The mixture is all draws in the order of their times, so only those that are due near here need sorting.
        """
        source_count = len(self.counts)
        total = self.counts.sum()
        # At any time each source is within one draw of its share, so a position is within `source_count` of its time.
        margin = 2 * source_count
        start_time = max(0, start - margin) / total
        stop_time = (stop + margin) / total
        first_draws = np.floor(start_time * self.counts).astype(np.int64)
        stop_draws = np.minimum(self.counts, np.ceil(stop_time * self.counts).astype(np.int64))
        draws_per_source = stop_draws - first_draws
        sources = np.arange(source_count).repeat(draws_per_source)
        draw_numbers = concatenated_ranges(first_draws, draws_per_source)

        times = (draw_numbers + self.offsets[sources]) / self.counts[sources]
        order = times.argsort(kind="stable")
        return _Window(first_draws, sources[order], draw_numbers[order])


def first_offsets(source_count: int, seed: int, epoch: int) -> NDArray[np.float64]:
    """Return the offsets with which an epoch begins."""
    return np.random.default_rng([seed, epoch]).random(source_count)


def epoch_counts(sizes: Sequence[int], repeats: Sequence[float], square_root: bool) -> IntArray:
    """Return how often each source is drawn in an epoch: `r * n` times for n samples and a repeat factor of r.

    Square-root balancing keeps the epoch's size, and shares it out by `r * sqrt(n)`.
    """
    counts: IntArray = np.maximum(1, np.round(np.multiply(sizes, repeats))).astype(np.int64)
    if square_root:
        return apportion(int(counts.sum()), np.sqrt(sizes) * repeats)
    return counts


def apportion(total: int, weights: ArrayLike) -> IntArray:
    """Return whole numbers that add up to `total`, each within 1 of its weight's share."""
    shares = np.asarray(weights, np.float64) * total / np.sum(weights)
    counts: IntArray = np.floor(shares).astype(np.int64)
    left_over = total - counts.sum()
    by_largest_remainder = np.argsort(counts - shares, kind="stable")
    counts[by_largest_remainder[:left_over]] += 1
    return counts
