"""Keeps the turns of a conversation for `chat`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from internvl_train.config import FrameLimits
from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.sources.rows.placing import question_sample
from internvl_train.data.sources.sample import Sample, Turn
from internvl_train.errors import BadSample
from internvl_train.infer.questions import Question
from internvl_train.infer.requests import Answerer, Reply, Request

# A model that has learned from frames by motion has limits of its own.
_FRAMES = 8


@dataclass
class Conversation:
    """A conversation with a model about some images or videos, which go with the first question."""

    answerer: Answerer
    media: Sequence[MediaFile | Video]
    max_frames: int | None
    max_new_tokens: int
    turns: tuple[Turn, ...] = field(default=(), init=False)

    def ask(self, text: str) -> Reply:
        """Return the model's answer. A question that raises `BadSample` leaves the conversation as it was."""
        media = () if self.turns else self.media
        sample = Sample(self.turns + question_sample(text, media).turns)
        frame_limits = FrameLimits(fewest=1, most=self.max_frames or _FRAMES, timestamps=False)
        question = Question(sample, frame_limits, own_frames=(None, self.max_frames))
        ((_, replies),) = self.answerer.answer([Request(0, question, self.max_new_tokens)])
        if isinstance(replies, BadSample):
            raise replies
        self.turns = (*sample.turns, Turn("assistant", (replies[0].text,)))
        return replies[0]
