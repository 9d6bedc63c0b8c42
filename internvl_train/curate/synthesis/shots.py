"""The step that splits a video at its cuts, which PySceneDetect finds."""

from functools import cache
from itertools import pairwise
from typing import Any, ClassVar, Self

from pydantic import model_validator

from internvl_train.config.field_types import NonNegative, Positive
from internvl_train.curate.item import Item
from internvl_train.curate.step import Step
from internvl_train.curate.verdicts import SKIP, Verdict, keep, make, new_sample
from internvl_train.data.media.video import Clip, open_video
from internvl_train.distributed.ranks import ranks_on_this_node
from internvl_train.distributed.workers import available_cores, map_ahead_in_threads
from internvl_train.extras import require_extra

# Frames are scaled to about as many pixels as PySceneDetect itself looks at.
_FRAME_SIDE = 192
_DECODING_THREADS = 3
# Cuts within this time of one another are one, such as a flash.
_MIN_SECONDS_BETWEEN_CUTS = 0.5
# A clip has the frames that start between its two times, so those are put this far before a frame.
_SECONDS_BEFORE_A_FRAME = 0.001


class Shots(Step):
    """Makes a sample without text of each shot of a video. A row with text stays, since that is about the whole."""

    min_seconds: NonNegative = 3
    max_seconds: Positive = 600
    # A cut is a frame that changes this many times as much as its neighbours do.
    threshold: Positive = 3

    STARTS_FROM_PICTURES: ClassVar[bool] = True
    NEEDS_TEXT: ClassVar[bool] = False

    @model_validator(mode="after")
    def _require_detector(self) -> Self:
        require_extra("synthesis", "The step `shots`")
        if self.min_seconds > self.max_seconds:
            raise ValueError("`min_seconds` must not be over `max_seconds`")
        return self

    def batch(self) -> int:
        return _cores() * 2

    def inputs(self) -> Any:
        return _detector_name()

    def examine_all(self, items: list[Item]) -> list[Verdict]:
        # Decoding and OpenCV release the GIL.
        return list(map_ahead_in_threads(self.examine, items, threads=_cores(), ahead=len(items)))

    def examine(self, item: Item) -> Verdict:
        if len(item.sample.media) != 1 or not item.sample.videos:
            return SKIP
        with open_video(item.sample.videos[0], _DECODING_THREADS) as clip:
            clock = clip.reader.clock
            if clock is None:  # Frames without times have no seconds to cut at.
                return SKIP
            first_frames = [0, *find_cuts(clip, self.threshold), clip.count]
            times = [clock.seconds_at(clip.first + frame) for frame in first_frames]
        if item.has_text and len(times) == 2:
            return keep()
        return make([self._sample_of(start, end) for start, end in pairwise(times)], replace=not item.has_text)

    def _sample_of(self, start: float, end: float) -> Verdict:
        seconds = round(end - start, 2)
        clip_start, clip_end = (round(max(0, time - _SECONDS_BEFORE_A_FRAME), 3) for time in (start, end))
        sample = new_sample([], score=seconds, clip=(clip_start, clip_end), model=_detector_name())
        if self.min_seconds <= seconds <= self.max_seconds:
            return sample
        limits = f"{self.min_seconds:g} to {self.max_seconds:g} s"
        return sample.dropped(f"the shot at {start:.1f} s lasts {seconds:g} s, and not {limits}")


def find_cuts(clip: Clip, threshold: float) -> list[int]:
    """Return the number of each frame that starts a new shot."""
    import cv2
    from scenedetect import AdaptiveDetector, FrameTimecode

    rate = clip.count / max(clip.seconds(clip.count), _SECONDS_BEFORE_A_FRAME)
    detector = AdaptiveDetector(threshold, min_scene_len=max(1, round(_MIN_SECONDS_BETWEEN_CUTS * rate)))
    cuts = []
    for number, pixels in enumerate(clip.read(list(range(clip.count)), side=_FRAME_SIDE)):
        cuts += detector.process_frame(FrameTimecode(number, rate), cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
    return [cut.frame_num for cut in cuts]


def _cores() -> int:
    return available_cores(ranks_on_this_node())


@cache
def _detector_name() -> str:
    from scenedetect import __version__

    return f"PySceneDetect {__version__}"
