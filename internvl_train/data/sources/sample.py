"""Defines `Sample`, the one type that every row becomes, whatever its format and container.

Samples come from `parse_row` in `rows/formats.py`. A sample is a sequence of turns, and a turn is a sequence of parts:
texts, images and videos, in the order in which the model sees them. For example:

    user:                   <the image /data/a.png>, "What is this?"
    assistant (supervised): "A cat."

A sample holds no token ids and no decoded pixels. Next, `data/index/tokenizing.py` makes token ids and labels of it.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from internvl_train.data.media.files import MediaFile, Video, files_of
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
    # These are the positions in `parts` of the texts of a supervised turn that are not learned.
    masked_parts: tuple[int, ...] = ()

    @property
    def text(self) -> str:
        """Return the turn as text, with a tag for each image and video."""
        return "".join(part if isinstance(part, str) else MEDIA_TAGS[type(part)] for part in self.parts)


@dataclass(frozen=True)
class Sample:
    """A sample is a parsed row: a chat, a preference pair, or a document of interleaved text and images."""

    turns: tuple[Turn, ...]
    # A document is one supervised turn. It may be split anywhere, while a chat only loses whole turns.
    is_document: bool = False
    # This is used if the sample has no system turn. None leaves the choice to the model.
    system_prompt: str | None = None
    # This is the JSON of each tool that the model may call. They are listed after the system prompt.
    tools: tuple[str, ...] = ()
    # These are the row's fields that the sample does not stand for, such as its `id`.
    notes: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    # A preference pair has a worse answer here, in place of its last turn. Of its turns, only that one is supervised.
    rejected: Turn | None = None

    @property
    def all_turns(self) -> tuple[Turn, ...]:
        """Return the turns, followed by a pair's rejected answer."""
        return (*self.turns, self.rejected) if self.rejected else self.turns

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
        return self.images + files_of(self.videos)

    def first_turns(self, count: int) -> "Sample":
        if count == len(self.turns):
            return self
        return replace(self, turns=self.turns[:count], rejected=None)

    def first_answers(self, count: int | None = None) -> "Sample":
        """Return the sample up to and including its `count`th supervised turn, or by default its last one."""
        answer_ends = [number for number, turn in enumerate(self.turns, 1) if turn.supervised]
        if not answer_ends:
            raise BadSample("no answer to learn from: the assistant's turns are missing, empty or not supervised")
        kept_ends = answer_ends[:count]
        return self.first_turns(kept_ends[-1])

    def with_images(self, replacements: Mapping[MediaFile, MediaFile]) -> "Sample":
        """Return the sample with other images in the places of some."""
        if not replacements:
            return self
        turns = []
        for turn in self.turns:
            parts = tuple(replacements.get(part, part) if isinstance(part, MediaFile) else part for part in turn.parts)
            turns.append(Turn(turn.role, parts, turn.supervised, turn.masked_parts))
        return replace(self, turns=tuple(turns))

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
