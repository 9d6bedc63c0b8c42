"""Defines the message, which is a turn in the making, and makes finished turns of a row's messages."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.sources.sample import Part, Role, Turn


class Placeholder(NamedTuple):
    """A placeholder stands for the next image or video of those that the row lists."""

    # This is the class of the part that will replace it.
    kind: type
    # Some rows number their placeholders, from 0.
    number: int | None = None


class MaskedText(str):
    """This text of an answer is seen, but not learned."""


class AddedLineBreak(str):
    """This line break is ours, and goes if the image beside it is moved."""


LINE_BREAK = AddedLineBreak("\n")
Parts = list[Part | Placeholder]


@dataclass(slots=True)
class Message:
    """A message may still hold `<image>` tags and placeholders, and may be only a piece of its turn."""

    role: Role
    parts: Parts
    supervised: bool = False
    # This is the reasoning that goes before an answer, with its tags.
    thought: str = ""
    # A call of a tool, or a result of one, starts a new line of the turn before it if that has the same role.
    is_tool: bool = False
    is_document: bool = False


def media_in(messages: Iterable[Message]) -> list[MediaFile | Video]:
    """Return the images and videos that the messages themselves hold. A placeholder does not count."""
    return [part for message in messages for part in message.parts if isinstance(part, (MediaFile, Video))]


def texts_in(messages: Iterable[Message]) -> list[str]:
    return [part for message in messages for part in message.parts if isinstance(part, str)]


def text_of(*messages: Message) -> str:
    """Return the messages' texts end to end, without their images and videos."""
    return "".join(texts_in(messages))


def substitute(message: Message, pattern: re.Pattern[str], replacement: Callable[[re.Match[str]], Any]) -> None:
    """Replace each match in the message's texts by a part: a text, an image, a video or a placeholder."""
    parts: Parts = []
    for part in message.parts:
        if not isinstance(part, str):
            parts.append(part)
            continue
        same_kind = type(part)
        copied = 0
        for match in pattern.finditer(part):
            new_part = replacement(match)
            parts.append(same_kind(part[copied : match.start()]))
            parts.append(same_kind(new_part) if isinstance(new_part, str) else new_part)
            copied = match.end()
        parts.append(same_kind(part[copied:]) if copied else part)
    message.parts = parts


def on_separate_lines(parts: Iterable[Part | Placeholder]) -> Parts:
    """Put a line break between two parts, unless whitespace is there already. The saved chat template does the same."""
    result: Parts = []
    for part in parts:
        if part == "":
            continue
        if result and not _has_whitespace_between(result[-1], part):
            result.append(MaskedText("\n") if isinstance(result[-1], MaskedText) else LINE_BREAK)
        result.append(part)
    return result


def _has_whitespace_between(left: Part | Placeholder, right: Part | Placeholder) -> bool:
    return (isinstance(left, str) and left[-1].isspace()) or (isinstance(right, str) and right[0].isspace())


def to_turns(messages: list[Message], keeps_empty_answers: bool = False) -> tuple[Turn, ...]:
    """Return the turns for messages that have no placeholders left.

    Answers that follow one another are one turn, or the model would learn to stop half-way. So are tools' results.
    """
    groups: list[list[Message]] = []
    previous = None
    for message in messages:
        has_same_role = previous is not None and previous.role == message.role
        if previous and has_same_role and (message.role == "assistant" or (previous.is_tool and message.is_tool)):
            groups[-1].append(message)
        else:
            groups.append([message])
        previous = message
    return tuple([_join(group, keeps_empty_answers) for group in groups])


def _join(messages: list[Message], keeps_empty_answers: bool) -> Turn:
    first = messages[0]
    if len(messages) == 1 and not first.thought and len(first.parts) == 1:  # Most turns are one plain text.
        text = first.parts[0]
        if type(text) is str and text.strip():
            return Turn(first.role, (text,), first.supervised)
    # An empty answer is not supervised, as it would teach the model to say nothing.
    supervised = any(message.supervised and any(map(_is_worth_learning, message.parts)) for message in messages)
    if keeps_empty_answers and not text_of(*messages).strip():
        supervised = supervised or messages[-1].supervised
    parts: list[Any] = []
    for message in messages:
        new_parts = [part for part in (message.thought, *message.parts) if part != ""]
        if message.is_tool and parts and new_parts and not _has_whitespace_between(parts[-1], new_parts[0]):
            new_parts.insert(0, "\n")
        if supervised and not message.supervised:
            new_parts = [MaskedText(part) if isinstance(part, str) else part for part in new_parts]
        parts += new_parts
    return build_turn(first.role, parts, supervised)


def _is_worth_learning(part: Part | Placeholder) -> bool:
    return not isinstance(part, str) or (not isinstance(part, MaskedText) and bool(part.strip()))


def build_turn(role: Role, pieces: Iterable[Part], supervised: bool) -> Turn:
    """Return a turn in which neighbouring texts are joined, so that equal samples compare equal.

    Whatever follows an image or a video directly is put on a new line, as servers and the saved chat template do.
    """
    parts: list[Any] = []
    masked_parts: list[int] = []
    # This is the kind of the last part: str, MaskedText, or the class of a picture.
    last_kind: type | None = None
    for piece in pieces:
        kind = type(piece)
        if isinstance(piece, str):
            if not piece:
                continue
            kind = MaskedText if supervised and kind is MaskedText else str
        if last_kind in (MediaFile, Video) and not (isinstance(piece, str) and piece[0].isspace()):
            parts.append("\n")
            last_kind = str
        if isinstance(piece, str) and kind is last_kind:
            parts[-1] += piece
            continue
        if kind is MaskedText:
            masked_parts.append(len(parts))
        parts.append(str(piece) if isinstance(piece, str) else piece)
        last_kind = kind
    return Turn(role, tuple(parts), supervised, tuple(masked_parts))
