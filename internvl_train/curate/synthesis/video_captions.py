"""The step in which a VLM captions a video from its key frames and their times."""

import re
from typing import Annotated, ClassVar, NamedTuple, Self

from PIL import Image
from pydantic import Field, model_validator

from internvl_train.config.field_types import Count, Name, PositiveCount
from internvl_train.curate.item import Item, evenly_spaced_frames
from internvl_train.curate.models.chatter import unwrapped, without_chatter
from internvl_train.curate.models.prompted_step import PromptedStep
from internvl_train.curate.models.request import Reply, Request, to_jpeg
from internvl_train.curate.rules.loops import has_loop
from internvl_train.curate.rules.refusals import is_refusal
from internvl_train.curate.step import examine_where
from internvl_train.curate.synthesis.recaption import whole_sentences_of
from internvl_train.curate.verdicts import Verdict, drop, make, new_sample
from internvl_train.curate.words import word_count
from internvl_train.data.media.video import open_video
from internvl_train.distributed.workers import map_in_threads

FrameCount = Annotated[PositiveCount, Field(le=128)]

_PROMPT = (
    "Describe what happens in the video, in order, and only what the frames show. "
    "Write one line for each event, which starts with its start and end in seconds, in the form START-END s: EVENT"
)
_QUESTIONS = ("Describe this video.", "What happens in this clip?", "Tell me what the video shows.")
_QUESTIONS_WITH_TIMES = (
    "Describe this video, with the time of each event.",
    "What happens in this clip, and when?",
    "List the events in the video with their times in seconds.",
)
_SECONDS_PER_KEY_FRAME = 2
# A model may round the end of the clip up.
_SLACK_SECONDS = 1
_MIN_WORDS = 2

_UNIT = r"(?: ?(?:s|secs?|seconds?)\b| ?秒)"
# A clock on a wall reads `10:30`, so only a time with a leading zero is taken for one in the video.
_CLOCK_TIME = r"(?<![\d:])0\d?(?::\d\d){1,2}(?:\.\d+)?"
_NUMBER = r"(?<![\d.:])\d+(?:\.\d+)?"
# These are the `1990s`, or someone's `30s`.
_DECADE = re.compile(r"\b(?:the|his|her|their|early|late|mid)[ -]\d*0s\b|\b[12]\d\d0s\b", re.IGNORECASE)
_TIMES = re.compile(
    rf"(?:(?P<start>{_CLOCK_TIME}|{_NUMBER}){_UNIT}? ?(?:[-–—~]|to|到|至) ?)?"
    rf"(?P<end>{_CLOCK_TIME}|{_NUMBER}(?={_UNIT}))"
)
_ANY_TIME = r"\d+(?::\d\d){0,2}(?:\.\d+)?"
# This is the form that the prompt asks for.
_TIMES_OPENING_A_LINE = re.compile(
    rf"^(?:\d+[.)] )?[^\w\n]*(?P<start>{_ANY_TIME}){_UNIT}? ?(?:[-–—~]|to) ?(?P<end>{_ANY_TIME})"
    rf"(?:{_UNIT}|[\])*]*[:：]\D)",
    re.MULTILINE,
)


class _Shown(NamedTuple):
    request: Request
    # This is the length of the clip, or None if its frames have no times.
    seconds: float | None


class VideoCaptions(PromptedStep):
    """Makes a captioned sample of each one with one video. A row without text gives way to it."""

    min_frames: FrameCount = 4
    max_frames: FrameCount = 16
    # A larger frame is scaled down to this before it is sent.
    frame_side: PositiveCount = 448
    prompt: Name = _PROMPT
    seed: Count = 0

    STARTS_FROM_PICTURES: ClassVar[bool] = True
    NEEDS_TEXT: ClassVar[bool] = False

    @model_validator(mode="after")
    def _check_frames(self) -> Self:
        if self.min_frames > self.max_frames:
            raise ValueError("`min_frames` must not be over `max_frames`")
        return self

    def examine_all(self, items: list[Item]) -> list[Verdict]:
        return examine_where(items, lambda item: len(item.sample.media) == len(item.sample.videos) == 1, self._caption)

    def _caption(self, items: list[Item]) -> list[Verdict]:
        shown_clips = map_in_threads(self._show, items)
        replies = self.ask([shown.request for shown in shown_clips])
        return [
            make([self._sample_of(item, shown, reply)], replace=not item.has_text)
            for item, shown, reply in zip(items, shown_clips, replies, strict=True)
        ]

    def _show(self, item: Item) -> _Shown:
        with open_video(item.sample.videos[0]) as clip:
            seconds = clip.seconds(clip.count) if clip.is_timed else None
            wanted = round((seconds or clip.count) / _SECONDS_PER_KEY_FRAME)
            numbers = evenly_spaced_frames(clip.count, min(self.max_frames, max(self.min_frames, wanted)))
            frames = [to_jpeg(Image.fromarray(pixels), self.frame_side) for pixels in clip.read(numbers)]
            labels = [f"At {clip.seconds(number):.1f} s:" for number in numbers] if seconds else []
        if seconds:
            prompt = f"These frames are from a video of {seconds:.1f} s. {self.prompt}"
        else:
            prompt = _QUESTIONS[0] if self.prompt == _PROMPT else self.prompt
        return _Shown(Request(prompt, frames, self.seed, labels), seconds)

    def _sample_of(self, item: Item, shown: _Shown, reply: Reply) -> Verdict:
        caption = unwrapped(without_chatter(whole_sentences_of(reply)))
        if reply.failure or not caption:
            return drop(reply.failure or "the model's reply has no whole sentence")
        spans = times_in(caption)
        question = item.random(self.seed).choice(_QUESTIONS_WITH_TIMES if spans else _QUESTIONS)
        sample = new_sample([(question, caption)], model=self.model, prompt=shown.request.prompt)
        if is_refusal(caption) or has_loop(reply.text) or "START-END" in caption:
            return sample.dropped("the caption is a refusal, a loop or a copy of the prompt")
        if word_count(re.sub(r"[\d.:]+ ?s?", "", caption)) < _MIN_WORDS:
            return sample.dropped("the caption has hardly any words")
        if misfit := _misfit(spans, shown.seconds):
            return sample.dropped(f"the caption's times do not fit: {misfit}")
        return sample


def times_in(caption: str) -> list[tuple[float, float]]:
    """Return the start and the end of each stretch that the caption names, in seconds. A moment has both alike."""
    # Where lines open with times, any others are about what is shown, such as a timer.
    matches = list(_TIMES_OPENING_A_LINE.finditer(caption)) or _TIMES.finditer(_DECADE.sub("", caption))
    return [(_seconds(match["start"] or match["end"]), _seconds(match["end"])) for match in matches]


def _seconds(time: str) -> float:
    return sum(float(part) * 60**power for power, part in enumerate(reversed(time.split(":"))))


def _misfit(spans: list[tuple[float, float]], seconds: float | None) -> str | None:
    """Return what is wrong with the times, if anything."""
    latest_start = 0.0
    for start, end in spans:
        if seconds is None:
            return "the frames have none"
        if end > seconds + _SLACK_SECONDS:
            return f"{end:g} s is after the end, at {seconds:.1f} s"
        if end < start:
            return f"{start:g} to {end:g} s ends before it starts"
        # A single time may be a length, as in "for 2 seconds", so only stretches must be in order.
        if start < end:
            if start < latest_start:
                return f"{start:g} s comes after {latest_start:g} s"
            latest_start = start
    return None
