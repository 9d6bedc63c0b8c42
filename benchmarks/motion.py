"""Frames by motion: how often they show one brief event, beside as many even ones, and how fast motion is measured.

python -m benchmarks.motion [VIDEO ...]
"""

import argparse
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.media.frames import choose_frames
from internvl_train.data.media.motion import MotionMeter, frames_by_motion
from internvl_train.data.media.video import open_video

_RATE = 20
_SECONDS = 30
_SIZE = (160, 96)
_CLIPS = 40
# Each is how long the event lasts, and the share of the picture's height that its disc has.
_EVENTS = ((0.5, 0.6), (1.0, 0.6), (0.5, 0.15))


def _write(path: Path, frames: Iterable[NDArray[np.uint8]], size: tuple[int, int], rate: int) -> Video:
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate, {"preset": "fast"}, width=size[0], height=size[1])
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return Video(MediaFile(str(path)))


def _clip_with_event(path: Path, event: range, diameter: float, random: np.random.Generator) -> Video:
    """A disc crosses a still scene during the event's frames."""
    scene = Image.fromarray(random.integers(256, size=(12, 20, 3), dtype=np.uint8)).resize(_SIZE)

    def frame(number: int) -> NDArray[np.uint8]:
        picture = scene.copy()
        if number in event:
            centre = (_SIZE[0] * (0.2 + 0.6 * event.index(number) / len(event)), _SIZE[1] / 2)
            ImageDraw.Draw(picture).circle(centre, diameter * _SIZE[1] / 2, "white")
        return np.asarray(picture)

    return _write(path, map(frame, range(_SECONDS * _RATE)), _SIZE, _RATE)


def count_sightings(folder: Path) -> None:
    random = np.random.default_rng(0)
    for seconds, diameter in _EVENTS:
        by_motion = evenly = frames = 0
        for number in range(_CLIPS):
            start = int(random.integers(_RATE, (_SECONDS - 2) * _RATE))
            event = range(start, start + round(seconds * _RATE))
            video = _clip_with_event(folder / f"{number}.mp4", event, diameter, random)
            count = MotionMeter().frame_count([video], fewest=8)
            with open_video(video) as clip:
                by_motion += not set(event).isdisjoint(frames_by_motion(clip, MotionMeter().rates(video), count, None))
                evenly += not set(event).isdisjoint(choose_frames(clip.count, count, None))
            frames += count
        print(
            f"{seconds} s, a disc of {diameter:.0%} of the height, {frames / _CLIPS:.1f} frames: "
            f"seen in {by_motion} of {_CLIPS} clips by motion, and in {evenly} evenly"
        )


def time_measuring(folder: Path, original: Path) -> None:
    """Encode the video again as H.264 at 480p and 30 frames a second, and measure that."""
    with av.open(original) as container:
        frames = (frame.to_ndarray(width=854, height=480, format="rgb24") for frame in container.decode(video=0))
        video = _write(folder / f"{original.stem}.mp4", frames, (854, 480), 30)  # type: ignore[arg-type]
    with open_video(video) as clip:
        seconds = clip.seconds(clip.count)
    start = time.process_time()
    MotionMeter().frame_count([video], fewest=8)
    print(
        f"{original.name}, {seconds:.0f} s: {seconds / (time.process_time() - start):.0f} times real time on one core"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", type=Path)
    videos = parser.parse_args().videos
    with tempfile.TemporaryDirectory() as folder:
        for video in videos:
            time_measuring(Path(folder), video)
        count_sightings(Path(folder))


if __name__ == "__main__":
    main()
