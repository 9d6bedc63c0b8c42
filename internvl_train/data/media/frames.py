"""Chooses which frames of a video are taken, and gives them their times and labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# This keeps a time that floating point puts just below a tenth of a second from being rounded down.
_ROUNDING_TOLERANCE = 1e-6
_TENTHS_PER_MINUTE = 600


class FrameClock(NamedTuple):
    """A clock converts between frame numbers and seconds, by interpolating between known points.

    The last point is the end of the last frame.
    """

    frame_numbers: Sequence[int]
    seconds: Sequence[float]

    def seconds_at(self, frame_number: float) -> float:
        return float(np.interp(frame_number, self.frame_numbers, self.seconds))

    def frame_at(self, seconds: float) -> float:
        return float(np.interp(seconds, self.seconds, self.frame_numbers))


def choose_frames(available: int, count: int, random: np.random.Generator | None) -> list[int]:
    """Return a frame from each of `count` equal stretches: a random one, or without `random` the middle one."""
    bounds = np.arange(count + 1) * available // count
    starts = bounds[:-1]
    # With more stretches than frames, each stretch still needs a frame.
    stops = np.maximum(bounds[1:], starts + 1)
    chosen = (starts + stops - 1) // 2 if random is None else random.integers(starts, stops)
    numbers: list[int] = chosen.tolist()
    return numbers


def frame_label(number: int, seconds: float | None = None) -> str:
    """Return the text before a frame, such as `Frame-2: ` or `Frame-2 (00:00:03.8): `. `number` counts from 1.

    A time has a fixed width, so that its tokens are known before the frame is chosen.
    """
    line_break = "\n" if number > 1 else ""
    if seconds is None:
        return f"{line_break}Frame-{number}: "
    total_tenths = int(seconds * 10 + _ROUNDING_TOLERANCE)
    total_minutes, tenths = divmod(total_tenths, _TENTHS_PER_MINUTE)
    hours, minutes = divmod(total_minutes, 60)
    return f"{line_break}Frame-{number} ({hours:02}:{minutes:02}:{tenths / 10:04.1f}): "
