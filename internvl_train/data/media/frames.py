"""Which frames of a video are taken, and the labels that they get."""

import numpy as np

from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.tables import IntArray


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


def added_tokens(chat: ChatFormat, most_frames: int, tile_tokens: int) -> IntArray:  # [2, most_frames + 1]
    """What a video of so many frames adds to its outline in the index, without timestamps and with them.

    That outline has one plain label and one empty image. Where times differ in tokens, the longest counts.
    """
    times = (3661.0 * digits + digits % 10 / 10 for digits in range(60))
    longest = max(times, key=lambda seconds: chat.count_between_images(frame_label(2, seconds)))
    labels = [
        [0] + [chat.count_between_images(frame_label(number, seconds)) + 2 for number in range(1, most_frames + 1)]
        for seconds in (None, longest)
    ]
    return np.cumsum(labels, axis=1) - labels[0][1] + np.arange(most_frames + 1) * tile_tokens
