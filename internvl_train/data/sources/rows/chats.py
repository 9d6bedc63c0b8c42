"""Rows that are conversations: InternVL and LLaVA, `messages`, and Cauldron."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from internvl_train.data.sources.containers.record import parse_json
from internvl_train.data.sources.rows.attachments import Attachments
from internvl_train.data.sources.sample import TAGS, File, Part, Role, Sample, Turn, Video
from internvl_train.errors import BadSample

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
}


class Slot(NamedTuple):
    """The place of the next image or video of the row's lists."""

    kind: type
    # Where a row numbers its slots.
    number: int | None = None


@dataclass
class Message:
    role: Role
    parts: list[Part | Slot]
    supervised: bool = False


def on_separate_lines(parts: Iterable[Part | Slot]) -> list[Any]:
    """A line break goes between two parts, unless whitespace already does. The saved chat template does the same."""
    joined: list[Part | Slot] = []
    for part in (part for part in parts if part != ""):
        spaced = not joined or (isinstance(joined[-1], str) and joined[-1][-1].isspace())
        joined += [part] if spaced or (isinstance(part, str) and part[0].isspace()) else ["\n", part]
    return joined


def as_records(value: Any, key: str) -> list[dict[str, Any]]:
    """Tables also store a list of turns as JSON text, or as one list for each field."""
    value = parse_json(value) if isinstance(value, str) else value
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        if len({len(column) for column in value.values()}) == 1:
            return [dict(zip(value, one, strict=True)) for one in zip(*value.values(), strict=True)]
    elif isinstance(value, list) and all(isinstance(one, dict) for one in value):
        return value
    raise BadSample(f"`{key}` is {value!r:.40}, not a list of objects")


def read_messages(turns: list[dict[str, Any]], attachments: Attachments) -> list[Message]:
    messages = []
    for number, turn in enumerate(turns, 1):
        speaker, content = (
            (turn.get("from"), turn.get("value")) if turn.get("from") else (turn.get("role"), turn.get("content"))
        )
        if speaker is None:
            raise BadSample(f"turn {number} needs `from` and `value`, or `role` and `content`")
        role = ROLES.get(str(speaker).strip().lower())
        if role is None:
            raise BadSample(f"turn {number} is from {speaker!r:.40}, not from the user, the assistant or the system")
        if turn.get("tool_calls"):
            raise BadSample(f"turn {number} has `tool_calls`; write them into its text")
        if isinstance(content, list):
            parts = on_separate_lines(_part(part, number, attachments) for part in content)
        else:
            parts = [_text(content, number)]
        messages.append(Message(role, parts, role == "assistant" and _is_supervised(turn, number)))
    return messages


def read_exchanges(exchanges: list[dict[str, Any]]) -> list[Message]:
    messages = []
    for number, exchange in enumerate(exchanges):
        messages.append(Message("user", [_text(exchange.get("user"), 2 * number + 1)]))
        messages.append(Message("assistant", [_text(exchange.get("assistant"), 2 * number + 2)], supervised=True))
    return messages


def _text(value: Any, turn: int) -> str:
    if type(value) not in (str, int) and not (isinstance(value, float) and math.isfinite(value)):
        raise BadSample(f"the text of turn {turn} is {value!r:.40}")
    return str(value)


def _is_supervised(turn: dict[str, Any], number: int) -> bool:
    for key in ("weight", "loss"):
        if turn.get(key) not in (None, 0, 1):
            raise BadSample(f"the `{key}` of turn {number} is {turn[key]!r:.40}; it can be 0, 1, false or true")
    return 0 not in (turn.get("weight"), turn.get("loss"))


def _part(part: Any, turn: int, attachments: Attachments) -> Part | Slot:
    if not isinstance(part, dict):
        return _text(part, turn)
    kind = str(part.get("type"))
    if kind == "text":
        return _text(part.get("text"), turn)
    if kind not in ("image", "image_url", "video", "video_url"):
        raise BadSample(f"turn {turn} has a part of type {kind!r:.40}, not text, an image or a video")
    is_image = kind.startswith("image")
    value = part.get(kind) or part.get("path") or part.get("url")
    if value is None:
        return Slot(File if is_image else Video, part.get("index"))
    return attachments.image(value) if is_image else attachments.video(value)


def to_turns(messages: list[Message], listed: Sequence[File | Video], may_have_video: bool = False) -> tuple[Turn, ...]:
    """Gives each listed image and video its place. Without `may_have_video`, a `<video>` is only a word of HTML."""
    images = [one for one in listed if isinstance(one, File)]
    videos = [one for one in listed if isinstance(one, Video)]
    if videos or may_have_video:
        _mark_slots(messages, TAGS[Video], Video)
    # LLaVA's video sets write `<image>` for the video.
    _mark_slots(messages, TAGS[File], Video if videos and not images and not _places(messages, Video) else File)
    kinds = {_kind(part) for message in messages for part in message.parts}
    if videos or Video in kinds:
        _fill(messages, Video, videos)
        for message, _ in _places(messages, Video):
            if message.role != "user":
                raise BadSample(f"a video is in a turn of the {message.role}; it can only be in the user's")
    if images or File in kinds:
        _fill(messages, File, images)
    return tuple(Turn(message.role, merged(message.parts), message.supervised) for message in messages)


def question(text: str, media: Sequence[File | Video]) -> Sample:
    return Sample(to_turns([Message("user", [text])], media))


def merged(parts: Iterable[Any]) -> tuple[Part, ...]:
    """With neighbouring texts as one, so that equal samples compare equal."""
    result: list[Any] = []
    for part in parts:
        if isinstance(part, str) and result and isinstance(result[-1], str):
            result[-1] += part
        elif part != "":
            result.append(part)
    return tuple(result)


def _mark_slots(messages: list[Message], tag: str, kind: type) -> None:
    """Only a user's tag is a placeholder."""
    for message in messages:
        if message.role == "user":
            parts, message.parts = message.parts, []
            for part in parts:
                first, *others = part.split(tag) if isinstance(part, str) else [part]
                message.parts.append(first)
                for text in others:
                    message.parts += (Slot(kind), text)


def _kind(part: Part | Slot) -> type:
    return part.kind if isinstance(part, Slot) else type(part)


def _places(messages: list[Message], kind: type) -> list[tuple[Message, int]]:
    return [(message, at) for message in messages for at, part in enumerate(message.parts) if _kind(part) is kind]


def _fill(messages: list[Message], kind: type, listed: Sequence[File | Video]) -> None:
    places = _places(messages, kind)
    slots = [(message, at, slot) for message, at in places if isinstance(slot := message.parts[at], Slot)]
    noun = TAGS[kind].strip("<>")
    if listed and not places:
        first = next((message for message in messages if message.role == "user"), None)
        if first is None:
            raise BadSample(f"the sample has {noun}s but no user turn to put them in")
        first.parts[:0] = [one for part in listed for one in (part, "\n")]
    elif len(slots) != len(listed):
        raise BadSample(f"{len(slots)} {TAGS[kind]} placeholders for {len(listed)} {noun}s")
    for number, (message, at, slot) in enumerate(slots):
        if slot.number not in (None, number):
            raise BadSample(f"the {noun} parts' `index` values do not count up from 0")
        message.parts[at] = listed[number]
