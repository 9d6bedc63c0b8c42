"""A conversation about some images or videos."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from internvl_train.data.rows.chats import question
from internvl_train.data.sample import File, Sample, Turn, Video
from internvl_train.data.video import survey
from internvl_train.infer.answering import Answerer


@dataclass
class Conversation:
    answerer: Answerer
    # They go with the first question.
    media: Sequence[File | Video]
    most_frames: int
    max_new_tokens: int
    turns: tuple[Turn, ...] = field(default=(), init=False)

    def ask(self, text: str) -> str:
        """A question that is refused leaves the conversation as it was."""
        sample = Sample(self.turns + question(text, () if self.turns else self.media).turns)
        prompt = self.answerer.prompt(sample, frames=min(self.most_frames, survey(sample.videos)[0]))
        (answer,) = self.answerer.answer([prompt], [self.max_new_tokens])
        self.turns = (*sample.turns, Turn("assistant", (answer,)))
        return answer
