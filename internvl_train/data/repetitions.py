"""Finds text that repeats itself back to back. Curation drops such answers, and `eval` counts them."""

from collections.abc import Iterator
from typing import NamedTuple

from rapidfuzz.distance import Postfix, Prefix

# A probe is a short piece of the text. Where it occurs again, the distance is a candidate for a period.
_PROBE_LENGTH = 12
_PROBE_STRIDE = 16
_TRIES_PER_PROBE = 3
_MAX_PERIOD = 4000
_MIN_REPEATS = 3
_MAX_SEPARATOR_LENGTH = 2


class Repetition(NamedTuple):
    """A repetition is a stretch `text[start:stop]` in which the same `period` characters come again and again."""

    start: int
    stop: int
    period: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def repeats(self) -> int:
        """Count the repeats. The last may lack the space or the line break that follows the others."""
        # A separator is taken to be at most a third of the period.
        separator_length = min(_MAX_SEPARATOR_LENGTH, self.period // 3)
        return (self.length + separator_length) // self.period


def repetition_around(text: str, start: int, period: int) -> Repetition:
    """Extend `text[start : start + period]` in both directions, for as long as it repeats."""
    unit = text[start : start + period]
    stop = start
    while text.startswith(unit, stop):
        stop += period
    while text.endswith(unit, 0, start):
        start -= period
    partly_before = Postfix.similarity(text[max(0, start - period) : start], unit)
    partly_after = Prefix.similarity(text[stop : stop + period], unit)
    return Repetition(start - partly_before, stop + partly_after, period)


def find_repetitions(text: str) -> Iterator[Repetition]:
    """Yield the stretches with three repeats or more. Looking for where short probes come again takes linear time."""
    covered_until = 0
    for start in range(0, len(text) - _PROBE_LENGTH, _PROBE_STRIDE):
        if start < covered_until:
            continue
        probe = text[start : start + _PROBE_LENGTH]
        next_start = text.find(probe, start + 1, start + _MAX_PERIOD)
        if next_start < 0:
            continue
        period = _find_period(text, start, probe, next_start)
        if period is None:
            continue
        repetition = repetition_around(text, start, period)
        if repetition.repeats >= _MIN_REPEATS:
            covered_until = repetition.stop - _PROBE_LENGTH + 1
            yield repetition


def _find_period(text: str, start: int, probe: str, next_start: int) -> int | None:
    """Return after how many characters the text from `start` repeats. The probe there comes again at `next_start`.

    The probe may also come again inside one period, so its next few occurrences are tried.
    """
    for _ in range(_TRIES_PER_PROBE):
        if text.startswith(text[start:next_start], next_start):
            return next_start - start
        next_start = text.find(probe, next_start + 1, start + _MAX_PERIOD)
        if next_start < 0:
            break
    return None
