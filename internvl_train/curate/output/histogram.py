"""Bins a step's scores for the review page."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from internvl_train.curate.output.counts import ScoreKey

_BINS = 30
_BINS_BETWEEN_TICKS = 10
# Lengths and perplexities spread over several powers of ten. Scores that reach above this get a logarithmic axis.
_LOG_AXIS_ABOVE = 1000


class Bin(NamedTuple):
    """A range of scores, with one bar for the samples that passed and one for those that the step stopped."""

    low: float
    high: float
    passed: int
    stopped: int
    # The heights are shares of the tallest bar's.
    passed_height: float
    stopped_height: float


class Histogram(NamedTuple):
    bins: list[Bin]
    ticks: list[float]


def score_histogram(score_counts: Counter[ScoreKey], step_name: str) -> Histogram | None:
    """Return the histogram of one step's scores, or None unless it gave at least two different ones."""
    keys = sorted(key for key in score_counts if key.step == step_name)
    scores = np.array([key.score for key in keys])
    if len(scores) == 0 or scores.min() == scores.max():
        return None
    counts = np.array([score_counts[key] for key in keys])
    is_stopped = np.array([key.is_stopped for key in keys])

    edges = _bin_edges(scores.min(), scores.max())
    passed, _ = np.histogram(scores[~is_stopped], edges, weights=counts[~is_stopped])
    stopped, _ = np.histogram(scores[is_stopped], edges, weights=counts[is_stopped])
    # Heights are logarithmic, or the few samples that a rule drops would not show beside the many that it keeps.
    tallest = np.log1p(max(passed.max(), stopped.max()))
    bins = [
        Bin(
            low=edges[number],
            high=edges[number + 1],
            passed=int(passed[number]),
            stopped=int(stopped[number]),
            passed_height=np.log1p(passed[number]) / tallest,
            stopped_height=np.log1p(stopped[number]) / tallest,
        )
        for number in range(_BINS)
    ]
    return Histogram(bins, ticks=edges[::_BINS_BETWEEN_TICKS].tolist())


def _bin_edges(lowest: float, highest: float) -> NDArray[np.float64]:
    """Return [bins + 1] edges, from the lowest score to the highest."""
    if lowest >= 0 and highest > _LOG_AXIS_ABOVE:
        edges = np.geomspace(lowest + 1, highest + 1, _BINS + 1) - 1
    else:
        edges = np.linspace(lowest, highest, _BINS + 1)
    # Rounding must not leave the extreme scores outside.
    edges[0] = lowest
    edges[-1] = highest
    return edges
