"""Makes finished turns of a row's messages, by putting each image and video where its placeholder is."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.sources.sample import MEDIA_TAGS, Part, Role, Sample, Turn
from internvl_train.errors import BadSample


class Placeholder(NamedTuple):
    """A placeholder stands for the next image or video of those that the row lists."""

    # This is the class of the part that will replace it.
    kind: type
    # Some rows number their placeholders, from 0.
    number: int | None = None


@dataclass
class Message:
    """A message is a turn in the making: it may still hold `<image>` tags and placeholders."""

    role: Role
    parts: list[Part | Placeholder]
    supervised: bool = False


def to_turns(
    messages: list[Message], media: Sequence[MediaFile | Video], may_have_video: bool = False
) -> tuple[Turn, ...]:
    """Put the images and videos into the messages, which are changed, and return them as turns.

    In a row without videos, `<video>` is only a word of HTML, unless `may_have_video` is set.
    """
    images = [part for part in media if isinstance(part, MediaFile)]
    videos = [part for part in media if isinstance(part, Video)]

    if videos or may_have_video:
        _replace_tags(messages, MEDIA_TAGS[Video], Video)
    # LLaVA's video sets write `<image>` for the video.
    image_tag_means_video = videos and not images and not _positions_of(messages, Video)
    _replace_tags(messages, MEDIA_TAGS[MediaFile], Video if image_tag_means_video else MediaFile)

    kinds = {_kind_of(part) for message in messages for part in message.parts}
    if videos or Video in kinds:
        _fill_placeholders(messages, Video, videos)
        for message, _ in _positions_of(messages, Video):
            if message.role != "user":
                raise BadSample(f"a video is in a turn of the {message.role}; it can only be in the user's")
    if images or MediaFile in kinds:
        _fill_placeholders(messages, MediaFile, images)
    return tuple(map(to_turn, messages))


def to_turn(message: Message) -> Turn:
    """Return the turn for a message that has no placeholders left."""
    return Turn(message.role, merge_texts(message.parts), message.supervised)


def question_sample(text: str, media: Sequence[MediaFile | Video]) -> Sample:
    """Return a sample of one user turn, for a model to answer."""
    return Sample(to_turns([Message("user", [text])], media))


def has_media(messages: list[Message]) -> bool:
    """Return whether the messages themselves hold an image or a video. A placeholder does not count."""
    return any(isinstance(part, MediaFile | Video) for message in messages for part in message.parts)


def merge_texts(parts: Iterable[Any]) -> tuple[Part, ...]:
    """Join neighbouring texts and drop empty ones, so that equal samples compare equal."""
    result: list[Any] = []
    for part in parts:
        if isinstance(part, str) and result and isinstance(result[-1], str):
            result[-1] += part
        elif part != "":
            result.append(part)
    return tuple(result)


def on_separate_lines(parts: Iterable[Part | Placeholder]) -> list[Part | Placeholder]:
    """Put a line break between two parts, unless whitespace is there already. The saved chat template does the same."""
    result: list[Part | Placeholder] = []
    for part in parts:
        if part == "":
            continue
        if result and not _has_whitespace_between(result[-1], part):
            result.append("\n")
        result.append(part)
    return result


def _has_whitespace_between(left: Part | Placeholder, right: Part | Placeholder) -> bool:
    return (isinstance(left, str) and left[-1].isspace()) or (isinstance(right, str) and right[0].isspace())


def _replace_tags(messages: list[Message], tag: str, kind: type) -> None:
    """Replace the tag by a placeholder in the user's texts. In anyone else's, it stays text."""
    for message in messages:
        if message.role != "user":
            continue
        parts: list[Part | Placeholder] = []
        for part in message.parts:
            if not isinstance(part, str):
                parts.append(part)
                continue
            first_text, *later_texts = part.split(tag)
            parts.append(first_text)
            for text in later_texts:
                parts += (Placeholder(kind), text)
        message.parts = parts


def _kind_of(part: Part | Placeholder) -> type:
    return part.kind if isinstance(part, Placeholder) else type(part)


def _positions_of(messages: list[Message], kind: type) -> list[tuple[Message, int]]:
    """Return the message and the index in it of each part or placeholder of this kind."""
    return [
        (message, index) for message in messages for index, part in enumerate(message.parts) if _kind_of(part) is kind
    ]


def _fill_placeholders(messages: list[Message], kind: type, media: Sequence[MediaFile | Video]) -> None:
    """Replace the placeholders of this kind by `media`, in order. If there are none, it leads the first user turn."""
    noun = MEDIA_TAGS[kind].strip("<>")
    positions = _positions_of(messages, kind)
    if media and not positions:
        first_question = next((message for message in messages if message.role == "user"), None)
        if first_question is None:
            raise BadSample(f"the sample has {noun}s but no user turn to put them in")
        leading: list[Part | Placeholder] = []
        for part in media:
            leading += (part, "\n")
        first_question.parts = leading + first_question.parts
        return

    placeholders = []
    for message, index in positions:
        placeholder = message.parts[index]
        if isinstance(placeholder, Placeholder):
            placeholders.append((message, index, placeholder))
    if len(placeholders) != len(media):
        raise BadSample(f"{len(placeholders)} {MEDIA_TAGS[kind]} placeholders for {len(media)} {noun}s")
    for number, (message, index, placeholder) in enumerate(placeholders):
        if placeholder.number not in (None, number):
            raise BadSample(f"the {noun} parts' `index` values do not count up from 0")
        message.parts[index] = media[number]
