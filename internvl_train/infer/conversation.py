"""A conversation about some images or videos."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from internvl_train.data.media.video import measure_videos
from internvl_train.data.sources.rows.chats import question
from internvl_train.data.sources.sample import File, Sample, Turn, Video
from internvl_train.infer.generation import AnswerGenerator


@dataclass
class Conversation:
    generator: AnswerGenerator
    # They go with the first question.
    media: Sequence[File | Video]
    most_frames: int
    max_new_tokens: int
    turns: tuple[Turn, ...] = field(default=(), init=False)

    def ask(self, text: str) -> str:
        """A question that is refused leaves the conversation as it was."""
        sample = Sample(self.turns + question(text, () if self.turns else self.media).turns)
        prompt = self.generator.prompt(sample, frames=min(self.most_frames, measure_videos(sample.videos)[0]))
        (answer,) = self.generator.answer([prompt], [self.max_new_tokens])
        self.turns = (*sample.turns, Turn("assistant", (answer,)))
        return answer
