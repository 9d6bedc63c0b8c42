"""The one type that every row becomes, whatever its shape and container."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from internvl_train.errors import BadSample

Role = Literal["system", "user", "assistant"]


@dataclass(frozen=True)
class File:
    """An image, or a video's file: at a path or URL, or stored in the row."""

    name: str
    content: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Video:
    # A video file, a GIF or a folder of frames; or the frames themselves.
    source: File | tuple[File, ...]
    # In seconds.
    clip: tuple[float, float] | None = None
    # Gives frames their times. A video file has its own.
    fps: float | None = None

    @property
    def files(self) -> tuple[File, ...]:
        return self.source if isinstance(self.source, tuple) else (self.source,)


Part = str | File | Video


@dataclass(frozen=True)
class Turn:
    role: Role
    parts: tuple[Part, ...]
    # Only an assistant's turn can be.
    supervised: bool = False

    @property
    def text(self) -> str:
        return "".join(part if isinstance(part, str) else TAGS[type(part)] for part in self.parts)


TAGS: dict[type, str] = {File: "<image>", Video: "<video>"}


@dataclass(frozen=True)
class Sample:
    turns: tuple[Turn, ...]
    # A document is one supervised turn. It may be split anywhere, while a chat only loses whole turns.
    is_document: bool = False
    # For a sample without a system turn. None leaves it to the model.
    system_prompt: str | None = None

    @property
    def media(self) -> list[File | Video]:
        return [part for turn in self.turns for part in turn.parts if not isinstance(part, str)]

    @property
    def images(self) -> list[File]:
        return [part for part in self.media if isinstance(part, File)]

    @property
    def videos(self) -> list[Video]:
        return [part for part in self.media if isinstance(part, Video)]

    @property
    def files(self) -> list[File]:
        return [*self.images, *(file for video in self.videos for file in video.files)]

    def first_turns(self, count: int) -> "Sample":
        return self if count == len(self.turns) else replace(self, turns=self.turns[:count])

    def first_answers(self, count: int | None = None) -> "Sample":
        """The sample up to and including its `count`th supervised turn, or its last one."""
        ends = [number for number, turn in enumerate(self.turns, 1) if turn.supervised]
        if not ends:
            raise BadSample("no answer to learn from: no turn is the assistant's and supervised")
        return self.first_turns(ends[:count][-1])

    def with_frame_labels(self, labels_of: Callable[[Video], Iterable[str]]) -> "Sample":
        """Each video then stands once after each of its labels, as the place of one frame."""

        def spelled(part: Part) -> list[Part]:
            return [one for label in labels_of(part) for one in (label, part)] if isinstance(part, Video) else [part]

        turns = (replace(turn, parts=tuple(one for part in turn.parts for one in spelled(part))) for turn in self.turns)
        return replace(self, turns=tuple(turns))
