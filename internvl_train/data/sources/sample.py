"""Defines `Sample`, the one type that every row becomes, whatever its format and container.

Samples come from `parse_row` in `rows/formats.py`. A sample is a sequence of turns, and a turn is a sequence of parts:
texts, images and videos, in the order in which the model sees them. For example:

    user:                   <the image /data/a.png>, "What is this?"
    assistant (supervised): "A cat."

A sample holds no token ids and no decoded pixels. Next, `data/index/tokenizing.py` makes token ids and labels of it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from internvl_train.data.media.files import MediaFile, Video
from internvl_train.errors import BadSample

Role = Literal["system", "user", "assistant"]
Part = str | MediaFile | Video

# These tags stand for an image and for a video in a row's text.
MEDIA_TAGS: dict[type, str] = {MediaFile: "<image>", Video: "<video>"}


@dataclass(frozen=True)
class Turn:
    """A turn is what one speaker says and shows."""

    role: Role
    parts: tuple[Part, ...]
    # The loss is taken on supervised turns. Only an assistant's turn can be one.
    supervised: bool = False

    @property
    def text(self) -> str:
        """Return the turn as text, with a tag for each image and video."""
        return "".join(part if isinstance(part, str) else MEDIA_TAGS[type(part)] for part in self.parts)


@dataclass(frozen=True)
class Sample:
    """A sample is a parsed row: either a chat, or a document of interleaved text and images."""

    turns: tuple[Turn, ...]
    # A document is one supervised turn. It may be split anywhere, while a chat only loses whole turns.
    is_document: bool = False
    # This is used if the sample has no system turn. None leaves the choice to the model.
    system_prompt: str | None = None

    @property
    def media(self) -> list[MediaFile | Video]:
        """Return the images and videos, in the order in which they appear."""
        return [part for turn in self.turns for part in turn.parts if not isinstance(part, str)]

    @property
    def images(self) -> list[MediaFile]:
        return [part for part in self.media if isinstance(part, MediaFile)]

    @property
    def videos(self) -> list[Video]:
        return [part for part in self.media if isinstance(part, Video)]

    @property
    def files(self) -> list[MediaFile]:
        """Return the images, followed by the files of the videos."""
        return self.images + [file for video in self.videos for file in video.files]

    def first_turns(self, count: int) -> "Sample":
        if count == len(self.turns):
            return self
        return replace(self, turns=self.turns[:count])

    def first_answers(self, count: int | None = None) -> "Sample":
        """Return the sample up to and including its `count`th supervised turn, or by default its last one."""
        answer_ends = [number for number, turn in enumerate(self.turns, 1) if turn.supervised]
        if not answer_ends:
            raise BadSample("no answer to learn from: no turn is the assistant's and supervised")
        kept_ends = answer_ends[:count]
        return self.first_turns(kept_ends[-1])

    def with_frame_labels(self, labels_of: Callable[[Video], Iterable[str]]) -> "Sample":
        """Return the sample with each video written out as `label, video, label, video, ...`.

        In the result, each occurrence of a video stands for one of its frames.
        """
        turns = []
        for turn in self.turns:
            parts: list[Part] = []
            for part in turn.parts:
                if isinstance(part, Video):
                    for label in labels_of(part):
                        parts += (label, part)
                else:
                    parts.append(part)
            turns.append(replace(turn, parts=tuple(parts)))
        return replace(self, turns=tuple(turns))
