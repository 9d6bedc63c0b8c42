"""Reads chosen frames of a video file with PyAV, seeking past the rest.

Times are in ticks, the unit of the stream's time stamps, unless a name says seconds.
In this module, a container is FFmpeg's: a video file's format, such as MP4 or Matroska.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BytesIO
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from PIL import Image

from internvl_train.data.media.files import MediaFile
from internvl_train.data.media.frames import FrameClock
from internvl_train.data.media.images import Pixels, on_white, refuse_if_huge
from internvl_train.errors import BadSample, RowFault
from internvl_train.io.storage import open_file

# FFmpeg would also open playlists, and with them any file or URL that they name.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi,flv,asf,mpeg,mpegts,ogg,gif", "protocol_whitelist": "none"}
_READ_BLOCK_BYTES = 2**19
# A file may say that it lasts a little longer than its frames do.
_SLACK_SECONDS = 1
_MIN_SHARE_OF_STATED_DURATION = 0.9
# A video of up to this many frames is sampled by frame, not by time.
_FEW_FRAMES = 32
# The index stores a video's frame count in 32 bits.
_MAX_FRAMES = 2**31 - 1
# A frame is looked for a quarter of a frame late, to allow for rounded time stamps.
_FRAME_OFFSET = 0.25
# At fewer frames a second, a draft would be left with too few to tell motion by.
_MIN_RATE_TO_SKIP_FRAMES = 16


class _TimedFrame(NamedTuple):
    """A decoded frame is on screen from tick `start` to tick `end`."""

    frame: av.VideoFrame
    start: int
    end: int


class _DisplayMatrix(NamedTuple):
    """A player shows the stored pixel (x, y) at (a x + c y, b x + d y). Phones store video as the sensor saw it."""

    a: int = 1
    b: int = 0
    c: int = 0
    d: int = 1


class VideoFileReader:
    """Reads frames of a video file by their numbers.

    Frame n is the one on screen at n / rate, so that a long video of varying rate is sampled evenly in time.
    """

    def __init__(self, reopen: Callable[[], InputContainer], name: str, threads: int, is_draft: bool) -> None:
        self._reopen = reopen
        self._name = name
        self._threads = threads
        self._is_draft = is_draft
        self._container = reopen()
        # It is read from one frame only, as PyAV frees a frame late once its side data was looked at.
        self._display_matrix: _DisplayMatrix | None = None
        if not self._container.streams.video or self._stream.codec_context is None:
            raise BadSample(f"{name} holds no video that can be decoded")
        stream = self._stream
        refuse_if_huge(name, stream.codec_context.width, stream.codec_context.height)
        rate = stream.average_rate or stream.guessed_rate
        if not rate or not stream.time_base:
            raise BadSample(f"{name} does not say when its frames are shown")

        format_name = self._container.format.name
        # These containers' time stamps cannot be trusted, so their frames are counted, and a tick is a frame.
        self._counts_frames = format_name in ("mpeg", "flv", "asf") or (
            format_name == "avi" and stream.codec_context.has_b_frames
        )
        # A GIF's frames build on one another.
        self._may_seek = not self._counts_frames and format_name != "gif"
        if self._counts_frames:
            self._first_tick = 0
            self._seconds_per_tick = float(1 / rate)
            ticks = sum(1 for packet in self._container.demux(stream) if packet.size > 0)
        else:
            self._first_tick = stream.start_time or 0
            self._seconds_per_tick = float(stream.time_base)
            ticks = stream.duration or (self._end_of_last_frame() - self._first_tick)
        if ticks <= 0:
            raise BadSample(f"{name} has no frames")

        duration_seconds = ticks * self._seconds_per_tick
        self.count = min(_MAX_FRAMES, max(1, round(duration_seconds * rate)))
        self.clock = FrameClock([0, self.count], [0, float(self.count / rate)])
        # Sampled by time, a few frames of uneven length would mostly give the longest one.
        stated_frames = stream.frames
        if not self._counts_frames and stated_frames > 0 and (format_name == "gif" or stated_frames <= _FEW_FRAMES):
            self._number_stored_frames(stated_frames, duration_seconds)

    @property
    def _stream(self) -> av.VideoStream:
        return self._container.streams.video[0]

    def _number_stored_frames(self, stated_frames: int, duration_seconds: float) -> None:
        """Give one number to each frame in the file, however long it is on screen."""
        self._container = self._reopen()
        start_ticks = {packet.pts for packet in self._container.demux(self._stream) if not packet.is_discard}
        start_seconds = sorted(self._seconds_at(tick) for tick in start_ticks if tick is not None)
        if len(start_seconds) != stated_frames:
            return  # Some are missing or edited out, and reading will tell which.
        end_seconds = max(duration_seconds, start_seconds[-1])
        self.count = stated_frames
        self.clock = FrameClock(range(stated_frames + 1), [*start_seconds, end_seconds])

    def _seconds_at(self, tick: int) -> float:
        return (tick - self._first_tick) * self._seconds_per_tick

    def _end_of_last_frame(self) -> int:
        """Find the tick at which the video ends, from its last packets.

        Matroska states only the longest track's duration, and a live recording states none.
        """
        container = self._container
        stated_seconds = (container.duration or 0) / av.time_base
        if container.duration:
            container.seek(container.duration)
        video_index = self._stream.index
        video_end = 0
        longest_track_seconds = 0.0
        for packet in container.demux():
            if packet.pts is None or not packet.time_base:
                continue
            packet_end = packet.pts + (packet.duration or 1)
            if packet.stream_index == video_index:
                video_end = max(video_end, packet_end)
            longest_track_seconds = max(longest_track_seconds, float(packet_end * packet.time_base))
        if longest_track_seconds < _MIN_SHARE_OF_STATED_DURATION * stated_seconds - _SLACK_SECONDS:
            raise BadSample(
                f"{self._name} is cut short: it ends at {longest_track_seconds:.1f} s of {stated_seconds:.1f} s",
                RowFault.DAMAGED_FILE,
            )
        return video_end

    def read(self, numbers: list[int], side: int | None = None) -> Iterator[Pixels]:
        """Yield these frames. The numbers may repeat, but must not decrease."""
        frames: Iterator[_TimedFrame] = iter(())
        # Decoding runs one frame ahead, since only the next frame's start shows that this one is the target.
        current: _TimedFrame | None = None
        upcoming: _TimedFrame | None = None
        scaler = VideoReformatter()
        last_keyframe = 0
        longest_from_keyframe = 0
        for number in numbers:
            target = self._first_tick + int(self.clock.seconds_at(number + _FRAME_OFFSET) / self._seconds_per_tick)
            # A seek goes back to a keyframe, so it pays only for a jump longer than those are apart.
            is_far_ahead = upcoming is not None and target - upcoming.start > longest_from_keyframe
            if current is None or (self._may_seek and is_far_ahead):
                current, frames = self._decode_from_before(target)
                upcoming = next(frames, None)
                last_keyframe = current.start

            while upcoming is not None and upcoming.start <= target:
                current = upcoming
                upcoming = next(frames, None)
                if current.frame.key_frame:
                    last_keyframe = current.start
            longest_from_keyframe = max(longest_from_keyframe, current.start - last_keyframe)

            if upcoming is None and (target - current.end) * self._seconds_per_tick > _SLACK_SECONDS:
                raise BadSample(
                    f"{self._name} is cut short: it ends at {self._seconds_at(current.end):.1f} s",
                    RowFault.DAMAGED_FILE,
                )
            if self._display_matrix is None:
                self._display_matrix = _display_matrix_of(current.frame)
            frame = (
                scaler.reformat(current.frame, side, side, "rgb24", interpolation="FAST_BILINEAR")
                if side
                else current.frame
            )
            yield _as_displayed(_rgb_pixels(frame), self._display_matrix)

    def _decode_from_before(self, target: int) -> tuple[_TimedFrame, Iterator[_TimedFrame]]:
        """Return a keyframe at or before the target, or else the video's first frame, and the frames after it.

        Some containers land after the time asked for, or between keyframes. The seek is then tried further back:
        by a second at first, and by twice as much each time.
        """
        seek_tick = target
        step_back = max(1, round(1 / self._seconds_per_tick))
        while self._may_seek and seek_tick > self._first_tick:
            with suppress(av.PermissionError):  # This is FFmpeg's error for a time that it cannot seek to.
                self._container.seek(seek_tick, stream=self._stream)
                frames = self._decode()
                first = next(frames, None)
                if first is not None and first.frame.key_frame and first.start <= target:
                    return first, frames
            seek_tick -= step_back
            step_back *= 2

        self._container = self._reopen()
        frames = self._decode()
        first = next(frames, None)
        if first is None:
            raise BadSample(f"{self._name} has no frames that can be decoded")
        return first, frames

    def _decode(self) -> Iterator[_TimedFrame]:
        """Yield the frames from the container's present position on."""
        stream = self._stream
        if not stream.codec_context.is_open:
            stream.codec_context.thread_count = self._threads
            if self._threads > 1:
                stream.codec_context.thread_type = "AUTO"
            if self._is_draft:
                # These leave out the smoothing of blocks, and the frames that no other is built on.
                may_skip = not self._counts_frames and (stream.average_rate or 0) >= _MIN_RATE_TO_SKIP_FRAMES
                stream.codec_context.options = {
                    "skip_loop_filter": "all",
                    "skip_frame": "noref" if may_skip else "none",
                }
        for number, frame in enumerate(self._container.decode(stream)):
            if self._counts_frames:
                yield _TimedFrame(frame, number, number + 1)
            elif frame.pts is None:
                raise BadSample(f"{self._name} has frames without time stamps; convert it to MP4")
            else:
                yield _TimedFrame(frame, frame.pts, frame.pts + frame.duration)


def _rgb_pixels(frame: av.VideoFrame) -> Pixels:
    if any(component.is_alpha for component in frame.format.components):
        image = Image.fromarray(frame.to_ndarray(format="rgba"))
        return np.asarray(on_white(image).convert("RGB"))
    return np.asarray(frame.to_ndarray(format="rgb24"), np.uint8)


def _display_matrix_of(frame: av.VideoFrame) -> _DisplayMatrix:
    """Read the whole matrix, because PyAV's `rotation` takes a mirroring for a turn."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    if stored is None:
        return _DisplayMatrix()
    a, b, _, c, d, *_ = np.frombuffer(bytes(stored), np.int32).tolist()
    return _DisplayMatrix(a, b, c, d)


def _as_displayed(pixels: Pixels, matrix: _DisplayMatrix) -> Pixels:
    """Turn and mirror the pixels to the nearest of the eight orientations."""
    x_direction = matrix.a
    y_direction = matrix.d
    if abs(matrix.b) > abs(matrix.a):
        pixels = pixels.swapaxes(0, 1)
        x_direction = matrix.c
        y_direction = matrix.b
    if x_direction < 0:
        pixels = pixels[:, ::-1]
    if y_direction < 0:
        pixels = pixels[::-1]
    return pixels.copy()


@contextmanager
def open_video_file(file: MediaFile, threads: int, is_draft: bool) -> Iterator[VideoFileReader]:
    """Open a video file. An error of FFmpeg's, also while frames are read, becomes a `BadSample`."""
    name = file.name
    with (
        open_file(file.name, _READ_BLOCK_BYTES) if file.content is None else BytesIO(file.content) as binary_file,
        ExitStack() as open_container,
    ):

        def reopen() -> InputContainer:
            """Close the container, and open it at the start. Not every one can seek back there."""
            open_container.close()
            binary_file.seek(0)
            container = av.open(binary_file, "r", container_options=_CONTAINER_OPTIONS)
            return open_container.enter_context(container)

        try:
            yield VideoFileReader(reopen, name, threads, is_draft)
        except av.FFmpegError as error:
            raise BadSample(
                f"{name} is empty, damaged or not a video: {error.strerror}", RowFault.DAMAGED_FILE
            ) from None
