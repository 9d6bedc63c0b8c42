"""Which frames of a video are taken, and the labels that they get."""

import numpy as np


def choose_frames(available: int, count: int, random: np.random.Generator | None) -> list[int]:
    """One from each of `count` equal stretches: any, or without `random` the middle one."""
    bounds = np.arange(count + 1) * available // count
    starts, stops = bounds[:-1], np.maximum(bounds[1:], bounds[:-1] + 1)
    chosen: list[int] = ((starts + stops - 1) // 2 if random is None else random.integers(starts, stops)).tolist()
    return chosen


def frame_label(number: int, seconds: float | None = None) -> str:
    """`number` counts from 1. A time has a fixed width, so that its tokens are known before the frame is chosen."""
    time = ""
    if seconds is not None:
        minutes, tenths = divmod(int(seconds * 10 + 1e-6), 600)
        time = f" ({minutes // 60:02}:{minutes % 60:02}:{tenths / 10:04.1f})"
    return ("\n" if number > 1 else "") + f"Frame-{number}{time}: "
