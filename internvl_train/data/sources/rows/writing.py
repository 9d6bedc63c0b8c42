"""Writes a sample as a row that parses to the same sample again, without any of its source's `ROW_SETTINGS`."""

import base64
import json
import math
from collections.abc import Callable
from itertools import groupby
from typing import Any

from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.sources.rows.fields import name_of, with_set_aside
from internvl_train.data.sources.rows.formats import known_keys
from internvl_train.data.sources.rows.unread_fields import KNOWN_NOTES, shows_other_media
from internvl_train.data.sources.rows.values import is_empty
from internvl_train.data.sources.sample import Part, Role, Sample, Turn


def to_row(
    sample: Sample, name_image: Callable[[MediaFile], str], name_video: Callable[[Video], Any]
) -> dict[str, Any]:
    """Return a chat or a pair in the `messages` format, and a document in OBELICS's. The row's notes are kept.

    `name_image` and `name_video` return what the new row calls each image and video.
    """
    row = _notes_to_keep(sample)
    if sample.tools:
        row["tools"] = list(map(json.loads, sample.tools))
    if sample.is_document:
        *system_turns, document = sample.turns
        row["texts"] = [part if isinstance(part, str) else None for part in document.parts]
        row["images"] = [name_image(part) if isinstance(part, MediaFile) else None for part in document.parts]
        if system_turns:
            row["system"] = system_turns[0].text
        return row

    turns = sample.turns[:-1] if sample.rejected else sample.turns
    is_pictures_alone = len(sample.turns) == 1 and sample.turns[0].parts == tuple(sample.media)
    if not is_pictures_alone:
        row["messages"] = [message for turn in turns for message in _to_messages(turn)]
    if sample.rejected:
        row["chosen"] = _to_messages(sample.turns[-1])
        row["rejected"] = _to_messages(sample.rejected)
    if images := sample.images:
        row["images"] = [name_image(image) for image in images]
    if videos := sample.videos:
        timings = [_timing_fields(video) for video in videos]
        if all(timing == timings[0] for timing in timings):
            row |= timings[0]
            row["videos"] = [name_video(video) for video in videos]
        else:
            row["videos"] = [
                {"path": name_video(video)} | timing for video, timing in zip(videos, timings, strict=True)
            ]
    return row


def _notes_to_keep(sample: Sample) -> dict[str, Any]:
    """Return the sample's notes. Those that the new row could take for its pictures are set aside."""
    known = known_keys()
    # The new row may hold its files, or may have lost them with its last turns.
    files = [MediaFile("", b"")] if sample.media else []
    notes = {}
    set_aside = {}
    for key, value in sample.notes.items():
        name = name_of(key)
        if is_empty(value):
            if name not in known:
                notes[key] = value
        elif shows_other_media(name, value, files) and not (files and name in KNOWN_NOTES):
            set_aside[key] = value
        else:
            notes[key] = value
    return with_set_aside(notes, set_aside)


def _timing_fields(video: Video) -> dict[str, Any]:
    fields: dict[str, Any] = {"fps": video.fps} if video.fps else {}
    if video.clip:
        start, end = video.clip
        fields |= {"video_start": start} if end == math.inf else {"clip": [start, end]}
    return fields


def _to_messages(turn: Turn) -> list[dict[str, Any]]:
    """Return one message, or for an answer that is learned in part, one for each stretch. Those are joined again."""
    stretches = groupby(enumerate(turn.parts), lambda numbered: numbered[0] in turn.masked_parts)
    messages = [
        _to_message(turn.role, tuple(part for _, part in numbered_parts), turn.supervised and not is_masked)
        for is_masked, numbered_parts in stretches
    ]
    return messages or [_to_message(turn.role, (), turn.supervised)]


def _to_message(role: Role, parts: tuple[Part, ...], supervised: bool) -> dict[str, Any]:
    message: dict[str, Any] = {"role": role, "content": Turn(role, parts).text}
    # Only in a user's text is a tag sure to place an image.
    if role != "user" and any(isinstance(part, MediaFile) for part in parts):
        message["content"] = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts
        ]
    if role == "assistant" and not supervised:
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
