"""Reads the turns of a conversation into messages: InternVL and LLaVA, `messages`, and Cauldron."""

import math
from typing import Any

from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.sources.containers.record import parse_json
from internvl_train.data.sources.rows.attachments import Attachments
from internvl_train.data.sources.rows.messages import Message, Placeholder, on_separate_lines
from internvl_train.data.sources.sample import Part, Role
from internvl_train.errors import BadSample

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
}


def as_objects(value: Any, key: str) -> list[dict[str, Any]]:
    """Return the value under `key` as a list of objects.

    Tables also store such a list as JSON text, or as an object with one list for each field.
    """
    if isinstance(value, str):
        value = parse_json(value)
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return value
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        lengths = {len(column) for column in value.values()}
        if len(lengths) == 1:
            return [{name: column[index] for name, column in value.items()} for index in range(lengths.pop())]
    raise BadSample(f"`{key}` is {value!r:.40}, not a list of objects")


def read_messages(turns: list[dict[str, Any]], attachments: Attachments) -> list[Message]:
    """Read turns that have `from` and `value`, or `role` and `content`. The content is a text or a list of parts."""
    messages = []
    for turn_number, turn in enumerate(turns, 1):
        speaker_key, content_key = ("from", "value") if turn.get("from") else ("role", "content")
        role = _read_role(turn.get(speaker_key), turn_number)
        if turn.get("tool_calls"):
            raise BadSample(f"turn {turn_number} has `tool_calls`; write them into its text")
        content = turn.get(content_key)
        if isinstance(content, list):
            parts = on_separate_lines(_read_part(part, turn_number, attachments) for part in content)
        else:
            parts = [_read_text(content, turn_number)]
        supervised = role == "assistant" and _is_supervised(turn, turn_number)
        messages.append(Message(role, parts, supervised))
    return messages


def read_exchange(question: Any, answer: Any, turns_before: int = 0) -> list[Message]:
    """Return a user's question and the supervised answer to it. Raise `BadSample` if either is not text."""
    return [
        Message("user", [_read_text(question, turns_before + 1)]),
        Message("assistant", [_read_text(answer, turns_before + 2)], supervised=True),
    ]


def read_exchanges(exchanges: list[dict[str, Any]]) -> list[Message]:
    """Read objects that each have a `user` text and an `assistant` text."""
    messages: list[Message] = []
    for exchange in exchanges:
        messages += read_exchange(exchange.get("user"), exchange.get("assistant"), turns_before=len(messages))
    return messages


def _read_role(speaker: Any, turn_number: int) -> Role:
    if speaker is None:
        raise BadSample(f"turn {turn_number} needs `from` and `value`, or `role` and `content`")
    role = ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise BadSample(f"turn {turn_number} is from {speaker!r:.40}, not from the user, the assistant or the system")
    return role


def _read_text(value: Any, turn_number: int) -> str:
    """Return the value as text. A finite number will do, but a boolean will not."""
    if type(value) in (str, int) or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    raise BadSample(f"the text of turn {turn_number} is {value!r:.40}")


def _is_supervised(turn: dict[str, Any], turn_number: int) -> bool:
    """Return False if the turn's `weight` or `loss` is 0 or false."""
    for key in ("weight", "loss"):
        if turn.get(key) not in (None, 0, 1):
            raise BadSample(f"the `{key}` of turn {turn_number} is {turn[key]!r:.40}; it can be 0, 1, false or true")
    return turn.get("weight") != 0 and turn.get("loss") != 0


def _read_part(part: Any, turn_number: int, attachments: Attachments) -> Part | Placeholder:
    """Read one item of a turn's content. An image or a video that names no file is a placeholder."""
    if not isinstance(part, dict):
        return _read_text(part, turn_number)
    part_type = str(part.get("type"))
    if part_type == "text":
        return _read_text(part.get("text"), turn_number)
    if part_type not in ("image", "image_url", "video", "video_url"):
        raise BadSample(f"turn {turn_number} has a part of type {part_type!r:.40}, not text, an image or a video")
    is_image = part_type.startswith("image")
    value = part.get(part_type) or part.get("path") or part.get("url")
    if value is None:
        return Placeholder(MediaFile if is_image else Video, part.get("index"))
    return attachments.image(value) if is_image else attachments.video(value)
