"""Writes a sample as a row that parses to the same sample again."""

import base64
import json
from collections.abc import Callable
from typing import Any

from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.sources.rows.formats import Fields, other_fields
from internvl_train.data.sources.sample import Sample, Turn


def to_row(
    sample: Sample, fields: Fields, name_image: Callable[[MediaFile], str], name_video: Callable[[Video], Any]
) -> Fields:
    """Return a chat in the `messages` format, and a document in OBELICS's.

    The `fields` of the original row that are not in the sample are kept, such as `id`, `clip` and `fps`.
    `name_image` and `name_video` return what the new row calls each image and video.
    """
    row = other_fields(fields)
    if sample.is_document:
        *system_turns, document = sample.turns
        row["texts"] = [part if isinstance(part, str) else None for part in document.parts]
        row["images"] = [name_image(part) if isinstance(part, MediaFile) else None for part in document.parts]
        if system_turns:
            row["system"] = system_turns[0].text
        return row

    row["messages"] = [_to_message(turn) for turn in sample.turns]
    if images := sample.images:
        row["images"] = [name_image(image) for image in images]
    if videos := sample.videos:
        row["videos"] = [name_video(video) for video in videos]
    return row


def _to_message(turn: Turn) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.text}
    # Only in a user's text does a tag place an image.
    if turn.role != "user" and any(isinstance(part, MediaFile) for part in turn.parts):
        message["content"] = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in turn.parts
        ]
    if turn.role == "assistant" and not turn.supervised:
        message["weight"] = 0
    return message


def to_json(row: Any) -> bytes:
    """Return the row as JSON in UTF-8. A lone surrogate, which UTF-8 cannot hold, is written as an escape."""
    return json.dumps(row, ensure_ascii=False, default=to_json_string).encode(errors="backslashreplace")


def to_json_string(value: Any) -> str:
    """Return a text for a value that Parquet can hold and JSON cannot. Bytes become a data: URL."""
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    return str(value)
