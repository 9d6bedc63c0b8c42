"""Finds text that repeats itself back to back. Curation drops such answers, and `eval` counts them."""

from collections.abc import Iterator
from typing import NamedTuple

from rapidfuzz.distance import Postfix, Prefix

_PROBE_LENGTH = 12
_PROBE_STRIDE = 16
_TRIES_PER_PROBE = 3
_LONGEST_PERIOD = 4000
_FEWEST_REPEATS = 3


class Repetition(NamedTuple):
    """The stretch `text[start:stop]`, in which the same `period` characters come again and again."""

    start: int
    stop: int
    period: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def repeats(self) -> int:
        """Count the repeats. The last may lack the space or the line break that follows the others."""
        return (self.length + min(2, self.period // 3)) // self.period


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
    covered = 0
    for start in range(0, len(text) - _PROBE_LENGTH, _PROBE_STRIDE):
        if start < covered:
            continue
        probe = text[start : start + _PROBE_LENGTH]
        again = text.find(probe, start + 1, start + _LONGEST_PERIOD)
        tries = 1
        # The probe may also come again inside one period.
        while again >= 0 and not text.startswith(text[start:again], again):
            again = text.find(probe, again + 1, start + _LONGEST_PERIOD) if tries < _TRIES_PER_PROBE else -1
            tries += 1
        if again < 0:
            continue
        repetition = repetition_around(text, start, again - start)
        if repetition.repeats >= _FEWEST_REPEATS:
            covered = repetition.stop - _PROBE_LENGTH + 1
            yield repetition
