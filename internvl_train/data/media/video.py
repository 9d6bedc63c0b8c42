"""Videos as numbered frames: a file through av, a folder of frames, or a list of them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from internvl_train.data.media.images import Pixels, fault_of_unreadable, read_image
from internvl_train.data.sources.rows.attachments import FRAME_SUFFIXES
from internvl_train.data.sources.sample import File, Video
from internvl_train.errors import BadSample, RowFault
from internvl_train.extras import require_extra
from internvl_train.io.storage import list_folder, refuse_if_disk_fault
from internvl_train.io.urls import natural_order, redacted


class Frames(Protocol):
    count: int

    @property
    def clock(self) -> tuple[Sequence[int], Sequence[float]] | None:
        """Frame numbers and their seconds, to interpolate between, up to the end of the last frame."""

    def read(self, numbers: list[int]) -> Iterator[Pixels]: ...


@dataclass
class _Stills:
    files: Sequence[File]
    count: int
    clock: tuple[Sequence[int], Sequence[float]] | None

    def read(self, numbers: list[int]) -> Iterator[Pixels]:
        return (read_image(self.files[number]) for number in numbers)


@dataclass(frozen=True)
class Clip:
    """The frames of a video that its row's `clip` leaves, numbered from 0."""

    _whole: Frames
    _first: int
    count: int

    @property
    def is_timed(self) -> bool:
        return self._whole.clock is not None

    def seconds(self, number: int) -> float:
        first, own = np.interp([self._first, self._first + number], *self._whole.clock or ([0], [0]))
        return float(own - first)

    def read(self, numbers: list[int]) -> Iterator[Pixels]:
        """`numbers` must not fall."""
        return self._whole.read([self._first + number for number in numbers])


@contextmanager
def open_video(video: Video) -> Iterator[Clip]:
    """Reads headers only, until frames are asked for."""
    name = redacted(video.files[0].name)
    try:
        if stills := still_frames(video):
            clock = ([0, len(stills)], [0, len(stills) / video.fps]) if video.fps else None
            yield _clip(_Stills(stills, len(stills), clock), video, name)
        else:
            require_extra("video", f"{name}: a video file")
            from internvl_train.data.media.video_decoding import open_video_file

            with open_video_file(video.files[0]) as whole:
                yield _clip(whole, video, name)
    except (FileNotFoundError, NotADirectoryError):
        raise BadSample(f"no video at {name}", RowFault.MISSING_FILE) from None
    except (OSError, ValueError) as error:
        refuse_if_disk_fault(error, name)
        raise BadSample(f"{name} cannot be read: {error}", fault_of_unreadable(error)) from None


def measure_videos(videos: Sequence[Video]) -> tuple[int, bool]:
    """The frames of the longest video, and whether all of them have times."""
    frames, is_timed = 0, True
    for video in videos:
        with open_video(video) as clip:
            frames, is_timed = max(frames, clip.count), is_timed and clip.is_timed
    return frames, is_timed


def still_frames(video: Video) -> Sequence[File]:
    """Empty for a video file."""
    if isinstance(video.source, tuple):
        return video.source
    names = list_folder(video.source.name) if video.source.content is None else None
    if names is None:
        return []
    names = [name for name in names if name.lower().endswith(FRAME_SUFFIXES) and name.rpartition("/")[2][0] != "."]
    if not names:
        raise BadSample(f"the folder {redacted(video.source.name)} holds no frames")
    return [File(name) for name in sorted(names, key=natural_order)]


def _clip(whole: Frames, video: Video, name: str) -> Clip:
    if video.clip is None:
        return Clip(whole, 0, whole.count)
    if whole.clock is None:
        raise BadSample(f"the row has a `clip`, and frames such as {name} have no times; give the row an `fps`")
    numbers, times = whole.clock
    start, end = np.interp(video.clip, times, numbers)
    # The allowance is for rounding, where a clip starts or ends just as a frame does.
    first, stop = math.ceil(start - 1e-3), math.ceil(end - 1e-3)
    if start >= whole.count:
        raise BadSample(f"the `clip` starts at {video.clip[0]:g} s, and {name} ends at {times[-1]:g} s")
    return Clip(whole, first, stop - first) if stop > first else Clip(whole, int(start), 1)
