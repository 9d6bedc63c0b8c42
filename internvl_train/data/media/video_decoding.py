"""Reads chosen frames of a video file with av, seeking past the rest."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import BytesIO
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from internvl_train.data.media.images import Pixels, on_white, refuse_if_huge
from internvl_train.data.sources.sample import File
from internvl_train.errors import BadSample, RowFault
from internvl_train.io.storage import open_file
from internvl_train.io.urls import redacted

# FFmpeg would also open playlists, and with them any file or URL that they name.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi,flv,asf,mpeg,mpegts,ogg,gif", "protocol_whitelist": "none"}
# A file may say that it lasts a little longer than its frames do.
_SLACK_SECONDS = 1
_FEW_FRAMES = 32


class _Timed(NamedTuple):
    frame: av.VideoFrame
    time: int
    end: int


class VideoFile:
    """Frame n is the one on screen at n / rate, so that a long video of varying rate is sampled evenly in time."""

    def __init__(self, reopen: Callable[[], InputContainer], name: str) -> None:
        self._reopen, self._name = reopen, name
        self._container = container = reopen()
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise BadSample(f"{name} holds no video that can be decoded")
        stream, kind = container.streams.video[0], container.format.name
        refuse_if_huge(name, stream.width, stream.height)
        rate = stream.average_rate or stream.guessed_rate
        if not rate or not stream.time_base:
            raise BadSample(f"{name} does not say when its frames are shown")
        # These containers' time stamps cannot be trusted, so their frames are counted.
        self._is_counted = kind in ("mpeg", "flv", "asf") or (kind == "avi" and stream.codec_context.has_b_frames)
        # A GIF's frames build on one another.
        self._may_seek = not self._is_counted and kind != "gif"
        self._start, self._tick = (
            (0, float(1 / rate)) if self._is_counted else (stream.start_time or 0, float(stream.time_base))
        )
        if self._is_counted:
            ticks = sum(packet.size > 0 for packet in container.demux(stream))
        else:
            ticks = stream.duration or self._end_of_last_frame() - self._start
        if ticks <= 0:
            raise BadSample(f"{name} has no frames")
        seconds = ticks * self._tick
        self.count = min(2**31 - 1, max(1, round(seconds * rate)))
        self.clock: tuple[Sequence[int], Sequence[float]] = ([0, self.count], [0, float(self.count / rate)])
        # Sampled by time, a few frames of uneven length would mostly give the longest one.
        stated = stream.frames
        if not self._is_counted and 0 < stated <= (math.inf if kind == "gif" else _FEW_FRAMES):
            self._container = container = reopen()
            shown_at = {packet.pts for packet in container.demux(container.streams.video[0]) if not packet.is_discard}
            times = sorted((time - self._start) * self._tick for time in shown_at if time is not None)
            if len(times) == stated:  # Otherwise some are missing or edited out, and reading will tell which.
                self.count, self.clock = len(times), (range(len(times) + 1), [*times, max(seconds, times[-1])])

    def _end_of_last_frame(self) -> int:
        """Matroska states only the longest track's duration, and a live recording none."""
        container, stated = self._container, (self._container.duration or 0) / av.time_base
        if container.duration:
            container.seek(container.duration)
        end, end_of_any_track = 0, 0.0
        for packet in container.demux():
            if packet.pts is not None and packet.time_base:
                own = packet.pts + (packet.duration or 1)
                end = max(end, own) if packet.stream.index == container.streams.video[0].index else end
                end_of_any_track = max(end_of_any_track, float(own * packet.time_base))
        if end_of_any_track < 0.9 * stated - _SLACK_SECONDS:
            raise BadSample(
                f"{self._name} is cut short: it ends at {end_of_any_track:.1f} s of {stated:.1f} s",
                RowFault.DAMAGED_FILE,
            )
        return end

    def read(self, numbers: list[int]) -> Iterator[Pixels]:
        frames: Iterator[_Timed] = iter(())
        current = upcoming = None
        keyframe = longest_walk = 0
        for number in numbers:
            # A quarter of a frame allows for rounded time stamps.
            target = self._start + int(np.interp(number + 0.25, *self.clock) / self._tick)
            # A seek goes back to a keyframe, so it pays only for a jump longer than those are apart.
            if current is None or (self._may_seek and upcoming and target - upcoming.time > longest_walk):
                frames, current = self._decode_from_before(target)
                upcoming, keyframe = next(frames, None), current.time
            while upcoming and upcoming.time <= target:
                current, upcoming = upcoming, next(frames, None)
                keyframe = current.time if current.frame.key_frame else keyframe
            longest_walk = max(longest_walk, current.time - keyframe)
            if upcoming is None and (target - current.end) * self._tick > _SLACK_SECONDS:
                raise BadSample(
                    f"{self._name} is cut short: it ends at {(current.end - self._start) * self._tick:.1f} s",
                    RowFault.DAMAGED_FILE,
                )
            yield _pixels(current.frame)

    def _decode_from_before(self, target: int) -> tuple[Iterator[_Timed], _Timed]:
        """Some containers land after the time asked for, or between keyframes. Then it tries further back."""
        place, back = target, max(1, round(1 / self._tick))
        while self._may_seek and place > self._start:
            with suppress(av.PermissionError):  # FFmpeg's word for a place that it cannot seek to
                self._container.seek(place, stream=self._container.streams.video[0])
                frames = self._decode()
                if (first := next(frames, None)) and first.frame.key_frame and first.time <= target:
                    return frames, first
            place, back = place - back, 2 * back
        self._container = self._reopen()
        frames = self._decode()
        if (first := next(frames, None)) is None:
            raise BadSample(f"{self._name} has no frames that can be decoded")
        return frames, first

    def _decode(self) -> Iterator[_Timed]:
        stream = self._container.streams.video[0]
        if not stream.codec_context.is_open:
            stream.thread_count = 1  # The loader's workers already use the cores.
        for number, frame in enumerate(self._container.decode(stream)):
            if self._is_counted:
                yield _Timed(frame, number, number + 1)
            elif frame.pts is None:
                raise BadSample(f"{self._name} has frames without time stamps; convert it to MP4")
            else:
                yield _Timed(frame, frame.pts, frame.pts + frame.duration)


def _pixels(frame: av.VideoFrame) -> Pixels:
    if any(component.is_alpha for component in frame.format.components):
        pixels = np.asarray(on_white(Image.fromarray(frame.to_ndarray(format="rgba"))).convert("RGB"))
    else:
        pixels = frame.to_ndarray(format="rgb24")
    # Phones store a video as the sensor saw it, with the turn that makes it upright.
    return np.rot90(pixels, round(frame.rotation / 90)).astype(np.uint8, order="C")


@contextmanager
def open_video_file(file: File) -> Iterator[VideoFile]:
    name = redacted(file.name)
    with (
        open_file(file.name, 2**19) if file.content is None else BytesIO(file.content) as stream,
        ExitStack() as opened,
    ):

        def reopen() -> InputContainer:
            opened.close()
            stream.seek(0)
            return opened.enter_context(av.open(stream, "r", container_options=_CONTAINERS, metadata_errors="ignore"))

        try:
            yield VideoFile(reopen, name)
        except av.FFmpegError as error:
            raise BadSample(
                f"{name} is empty, damaged or not a video: {error.strerror}", RowFault.DAMAGED_FILE
            ) from None
