"""Keeps the turns of a conversation for `chat`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.media.video import measure_videos
from internvl_train.data.sources.rows.placing import question_sample
from internvl_train.data.sources.sample import Sample, Turn
from internvl_train.infer.generation import AnswerGenerator


@dataclass
class Conversation:
    """A conversation with a model about some images or videos, which go with the first question."""

    generator: AnswerGenerator
    media: Sequence[MediaFile | Video]
    max_frames: int
    max_new_tokens: int
    turns: tuple[Turn, ...] = field(default=(), init=False)

    def ask(self, text: str) -> str:
        """Return the model's answer. A question that raises `BadSample` leaves the conversation as it was."""
        media = () if self.turns else self.media
        sample = Sample(self.turns + question_sample(text, media).turns)
        available_frames, _ = measure_videos(sample.videos)
        prompt = self.generator.prompt(sample, frames=min(self.max_frames, available_frames))
        (answer,) = self.generator.generate_greedily([prompt], [self.max_new_tokens])
        self.turns = (*sample.turns, Turn("assistant", (answer,)))
        return answer
