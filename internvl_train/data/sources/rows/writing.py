"""The inverse of parsing: a row that gives the same sample again."""

import base64
import json
from collections.abc import Callable
from typing import Any

from internvl_train.data.sources.rows import other_fields
from internvl_train.data.sources.sample import File, Sample, Turn, Video


def to_row(
    sample: Sample, fields: dict[str, Any], name_image: Callable[[File], str], name_video: Callable[[Video], Any]
) -> dict[str, Any]:
    """Keeps the `fields` of the original row that are not in the sample, such as `id`, `clip` and `fps`."""
    row = other_fields(fields, sample)
    if sample.is_document:
        *system, document = sample.turns
        row["texts"] = [part if isinstance(part, str) else None for part in document.parts]
        row["images"] = [name_image(part) if isinstance(part, File) else None for part in document.parts]
        return row | {"system": system[0].text} if system else row
    row["messages"] = [_message(turn) for turn in sample.turns]
    media = {"images": list(map(name_image, sample.images)), "videos": list(map(name_video, sample.videos))}
    return row | {key: names for key, names in media.items() if names}


def _message(turn: Turn) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.text}
    # Only in a user's text does a tag place an image.
    if turn.role != "user" and any(isinstance(part, File) for part in turn.parts):
        message["content"] = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in turn.parts
        ]
    if turn.role == "assistant" and not turn.supervised:
        message["weight"] = 0
    return message


def to_json(row: Any) -> bytes:
    return json.dumps(row, ensure_ascii=False, default=as_text).encode(errors="backslashreplace")


def as_text(value: Any) -> str:
    """For what Parquet can hold and JSON cannot."""
    return f"data:;base64,{base64.b64encode(value).decode()}" if isinstance(value, bytes) else str(value)
