"""Opens any video as a clip of numbered frames: a video file, a folder of frames, or a list of frames."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from internvl_train.data.media.files import FRAME_SUFFIXES, MediaFile, Video
from internvl_train.data.media.frames import FrameClock
from internvl_train.data.media.images import Pixels, read_image, reporting_unreadable
from internvl_train.errors import BadSample
from internvl_train.extras import require_extra
from internvl_train.io.storage import list_folder
from internvl_train.io.urls import natural_order

# This share of a frame allows for rounding, where a clip starts or ends just as a frame does.
_FRAME_TOLERANCE = 1e-3


class FrameReader(Protocol):
    """A frame reader gives the frames of a whole video by their numbers, from 0."""

    count: int

    @property
    def clock(self) -> FrameClock | None:
        """Return the frames' times, or None if they have none."""

    def read(self, numbers: list[int], side: int | None = None) -> Iterator[Pixels]:
        """Yield these frames. The numbers may repeat, but must not decrease.

        With `side`, every frame is scaled to a square of that size. A small one is quicker to make.
        """


class _StillFrameReader:
    """Reads a video whose frames are image files."""

    def __init__(self, files: Sequence[MediaFile], fps: float | None) -> None:
        self._files = files
        self.count = len(files)
        self.clock = FrameClock([0, self.count], [0, self.count / fps]) if fps else None

    def read(self, numbers: list[int], side: int | None = None) -> Iterator[Pixels]:
        for number in numbers:
            pixels = read_image(self._files[number])
            yield np.asarray(Image.fromarray(pixels).resize((side, side))) if side else pixels


@dataclass(frozen=True)
class Clip:
    """A clip is the frames of a video that its row's `clip` leaves, numbered from 0."""

    reader: FrameReader
    # This is the number of the clip's first frame in the whole video.
    first: int
    count: int

    @property
    def is_timed(self) -> bool:
        return self.reader.clock is not None

    def seconds(self, number: int) -> float:
        """Return a frame's time from the start of the clip, or zero if frames have no times."""
        clock = self.reader.clock
        if clock is None:
            return 0.0
        return clock.seconds_at(self.first + number) - clock.seconds_at(self.first)

    def read(self, numbers: list[int], side: int | None = None) -> Iterator[Pixels]:
        """Yield these frames. The numbers may repeat, but must not decrease."""
        return self.reader.read([self.first + number for number in numbers], side)

    def frame_size(self) -> tuple[int, int]:
        """Return the first frame's width and height. It is decoded, as only a frame tells how it is to be turned."""
        (pixels,) = self.read([0])
        return pixels.shape[1], pixels.shape[0]


@contextmanager
def open_video(video: Video, threads: int = 1, is_draft: bool = False) -> Iterator[Clip]:
    """Open a video, or raise `BadSample`. Only headers are read until frames are asked for.

    One thread decodes by default, since the loader's workers already use the cores. A draft is decoded faster,
    but roughly, and may give a frame from just before the one that is asked for.
    """
    name = video.files[0].name
    with reporting_unreadable(name, "video"):
        stills = still_frames(video)
        if stills:
            yield _cut_clip(_StillFrameReader(stills, video.fps), video.clip, name)
        else:
            require_extra("video", f"{name}: a video file")
            from internvl_train.data.media.video_decoding import open_video_file

            with open_video_file(video.files[0], threads, is_draft) as reader:
                yield _cut_clip(reader, video.clip, name)


class VideoMeasures(NamedTuple):
    """These are what the plan needs to know of a sample's videos."""

    # The longest video has this many frames.
    frames: int
    # This is true if the frames of all the videos have times.
    is_timed: bool


def measure_videos(videos: Sequence[Video]) -> VideoMeasures:
    """Measure the videos from their headers. Raise `BadSample` if one cannot be opened."""
    frames = 0
    is_timed = True
    for video in videos:
        with open_video(video) as clip:
            frames = max(frames, clip.count)
            is_timed = is_timed and clip.is_timed
    return VideoMeasures(frames, is_timed)


def frame_size(video: Video) -> tuple[int, int]:
    with open_video(video) as clip:
        return clip.frame_size()


def still_frames(video: Video) -> Sequence[MediaFile]:
    """Return the image files of a list or a folder of frames, in order. A video file has none."""
    if isinstance(video.source, tuple):
        return video.source
    if video.source.content is not None:
        return []
    paths = list_folder(video.source.name)
    if paths is None:  # It is not a folder.
        return []
    frame_paths = sorted(filter(_is_frame, paths), key=natural_order)
    if not frame_paths:
        raise BadSample(f"the folder {video.source.name} holds no frames")
    return [MediaFile(path) for path in frame_paths]


def _is_frame(path: str) -> bool:
    base_name = path.rpartition("/")[2]
    return base_name.lower().endswith(FRAME_SUFFIXES) and not base_name.startswith(".")


def _cut_clip(reader: FrameReader, clip_seconds: tuple[float, float] | None, name: str) -> Clip:
    """Return the frames that start between the two times. If none does, return the one that is on screen then."""
    if clip_seconds is None:
        return Clip(reader, 0, reader.count)
    clock = reader.clock
    if clock is None:
        raise BadSample(f"the row has a `clip`, and frames such as {name} have no times; give the row an `fps`")
    start_seconds, end_seconds = clip_seconds
    start_frame = clock.frame_at(start_seconds)
    if start_frame >= reader.count:
        raise BadSample(f"the `clip` starts at {start_seconds:g} s, and {name} ends at {clock.seconds[-1]:g} s")
    first = math.ceil(start_frame - _FRAME_TOLERANCE)
    stop = math.ceil(clock.frame_at(end_seconds) - _FRAME_TOLERANCE)
    if stop <= first:
        return Clip(reader, int(start_frame), 1)
    return Clip(reader, first, stop - first)
