"""Measures how much a video changes over time, and chooses more of its frames where it changes more."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from internvl_train.data.media.checksums import video_checksums
from internvl_train.data.media.files import Video
from internvl_train.data.media.video import Clip, open_video
from internvl_train.io.cache import cache_key, mark_as_used
from internvl_train.io.seals import read_checked, write_checked

# A clip is cut into equal stretches of about this length, and the middle frame of each is compared with its neighbours.
_SECONDS_PER_STRETCH = 0.25
_FRAME_SIDE = 64
# From the first SSIM to the second, the frames a second fall in a line from the first rate to the second.
_SSIM_BOUNDS = (0.80, 0.95)
_FRAME_RATES = (2.0, 0.5)
# SSIM is a mean over windows of this side. The two constants are those of Wang et al. (2004), for 8 bits.
_WINDOW = 8
_MEAN_FLOOR = (0.01 * 255) ** 2
_VARIANCE_FLOOR = (0.03 * 255) ** 2
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

# This has the frames a second that each stretch of a clip is to get.
Rates = NDArray[np.float16]


@dataclass(frozen=True)
class MotionMeter:
    """Gives a video's rates. With a cache, each video is decoded for them only once, by the indexing."""

    cache: Path | None = None

    def rates(self, video: Video) -> Rates:
        """Return the rates of a video whose frames have times."""
        names = [
            file.name if file.content is None else hashlib.sha256(file.content).hexdigest() for file in video.files
        ]
        key = cache_key(names, video_checksums(video), video.clip, video.fps)
        if self.cache is None:
            return _measured(key, video)
        path = self.cache / "motion" / key[:2] / key
        if stored := read_checked(path):
            mark_as_used(path)
            return np.frombuffer(stored, np.float16)
        rates = _measured(key, video)
        with suppress(OSError):  # The cache may be a colleague's.
            write_checked(path, rates.tobytes())
        return rates

    def frame_count(self, videos: list[Video], fewest: int) -> int:
        """Return the frames that the liveliest of the videos should give, and at least `fewest`."""
        counts = [fewest]
        for video in videos:
            with open_video(video) as clip:
                seconds = clip.seconds(clip.count)
            counts.append(round(seconds * float(self.rates(video).mean(dtype=np.float64))))
        return max(counts)


@lru_cache(maxsize=4)
def _measured(key: str, video: Video) -> Rates:
    """`key` only tells a file that has changed from what it was."""
    with open_video(video, is_draft=True) as clip:
        seconds = clip.seconds(clip.count)
        stretches = max(1, round(seconds / _SECONDS_PER_STRETCH))
        numbers = _frames_at(clip, (np.arange(stretches) + 0.5) / stretches)
        frames = (pixels @ _LUMA for pixels in clip.read(numbers, side=_FRAME_SIDE))
        similarities = np.array([1, *(ssim(first, second) for first, second in pairwise(frames)), 1])
    # A change counts for the stretches on both of its sides.
    lowest = np.minimum(similarities[:-1], similarities[1:])
    return np.interp(lowest, _SSIM_BOUNDS, _FRAME_RATES).astype(np.float16)


def ssim(first: NDArray[np.float32], second: NDArray[np.float32]) -> float:
    """Return the structural similarity of two grey pictures, whose sides are multiples of the window's."""
    rows, columns = (side // _WINDOW for side in first.shape)
    both = np.stack([first, second]).reshape(2, rows, _WINDOW, columns, _WINDOW).swapaxes(2, 3)
    windows = both.reshape(2, rows * columns, -1)
    means = windows.mean(2)
    deviations = windows - means[..., None]
    brightness = (2 * means.prod(0) + _MEAN_FLOOR) / ((means**2).sum(0) + _MEAN_FLOOR)
    structure = (2 * deviations.prod(0).mean(1) + _VARIANCE_FLOOR) / ((deviations**2).mean(2).sum(0) + _VARIANCE_FLOOR)
    return float((brightness * structure).mean())


def frames_by_motion(clip: Clip, rates: Rates, count: int, random: np.random.Generator | None) -> list[int]:
    """Return `count` frames that are as close together as the rates say. `random` shifts them all."""
    # On this scale, which runs faster where more moves, the frames are evenly spaced.
    elapsed = np.concatenate([[0], rates.cumsum(dtype=np.float64)])
    offset = 0.5 if random is None else random.random()
    places = (np.arange(count) + offset) / count * elapsed[-1]
    numbers = np.array(_frames_at(clip, np.interp(places, elapsed, np.linspace(0, 1, len(elapsed)))))
    if count > clip.count:  # Another video of the sample has set the count.
        return numbers.tolist()
    # A frame that would be taken twice gives way to its neighbours.
    steps = np.arange(count)
    distinct: list[int] = (np.maximum.accumulate(numbers - steps).clip(max=clip.count - count) + steps).tolist()
    return distinct


def _frames_at(clip: Clip, shares: NDArray[np.float64]) -> list[int]:
    """Return the frames that are on screen at these shares of the clip's time."""
    clock = clip.reader.clock
    assert clock
    times = clock.seconds_at(clip.first) + shares * clip.seconds(clip.count)
    frames = np.interp(times, clock.seconds, clock.frame_numbers).astype(np.int64) - clip.first
    numbers: list[int] = frames.clip(0, clip.count - 1).tolist()
    return numbers
