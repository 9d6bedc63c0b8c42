"""Decides what becomes of each field that no reader has taken.

A known note, such as `id`, is passed over. A field that may change what is learned stops the source, since to drop it
would teach the wrong thing. Any other is tallied, and is listed once for the user.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from internvl_train.data.media.files import VIDEO_SUFFIXES, MediaFile, Video, files_of
from internvl_train.data.sources.rows.attachments import location_in, looks_like_media
from internvl_train.data.sources.rows.fields import SET_ASIDE, RowFields, name_of
from internvl_train.data.sources.rows.pairs import CHOSEN_NAME, REJECTED_NAME
from internvl_train.data.sources.rows.values import as_weight
from internvl_train.errors import BadSample, RowFault

# fmt: off
KNOWN_NOTES = frozenset({
    # These name the row or its origin.
    "id", "uid", "uuid", "idx", "index", "key", "name", "source", "data_source", "dataset", "split",
    "license", "url", "meta", "metadata", "curation", "translated_into", SET_ASIDE,
    # These repeat what the row or its files show.
    "length", "width", "height", "width_list", "height_list", "original_width", "original_height", "duration", "exif",
    "sha256", "status", "error_message", "image_id", "video_id", "file_name", "raw_url", "matched_sim",
    # These are about a request to a server.
    "detail", "tool_call_id", "tool_choice", "parallel_tool_calls",
    # MMPR says with these how a pair was made.
    "answer_gt", "chosen_meta", "rejected_meta",
    # `eval` reads this one.
    "answers",
})
# fmt: on
_MEDIA_NAME = re.compile(
    r"(?!(has|is|with|num|n)_)(\w+_)?(image|img|picture|photo|scan|video|vid|frame)s?"
    r"_?(id|name|path|file|filename|url|uri|list|b64|base64|\d+)?s?"
)
# A file name in one of these says nothing about what the model should see.
_NEVER_MEDIA = ("id", "answers", "curation", "ocr", "avatar_url", SET_ASIDE)
_NUMBERED_MEDIA_NAME = re.compile(r"(image|img|picture|photo|video)_?\d+")
_NAME_OF_AN_ORIGIN = re.compile(r"(\w*(url|uri|link|name|path|file|id|key|source)s?|\w*orig\w*|old\w*|image|img|video)")
# A picture in an object within an object is still found.
_MAX_DEPTH = 3


class _Concern(NamedTuple):
    """A kind of field that may change what is learned."""

    # This completes "The field may be".
    meaning: str
    # With this advice, the field can be used. KEY stands for its key.
    remedy: str
    # A field whose whole name matches this is of the kind.
    names: str | None = None


_WEIGHT = _Concern(
    "a weight on the loss",
    "Only 0 and 1 are read, on an answer or a part of one, as `weight`; `repeat_time` weights a source",
    r"(\w+_)?(weights?|loss|loss_(scale|mask))|((is|should)_)?train(ing|able|_on\w*|_detail)?|mask(ed)?|skip|ignored?"
    r"|supervised?",
)
_TIME_RANGE = _Concern(
    "a time range of the video",
    "If it is in seconds, set `columns: {video_start: START, video_end: END}`",
    r"((video|clip|segment|time|frame)_)?(start|end|begin|stop)(_(time|sec|second|ms|frame|timestamp|idx|index|s)s?)?"
    r"|(start|end)time|(time|frame|clip)_(range|span|indices|ids)|timestamps?|segments?|span|clip",
)
_REASONING = _Concern("reasoning", "Put it on its answer's turn, as one text", r"reasoning_content|thinking")
_CONCERNS_BY_NAME = (
    _WEIGHT,
    _TIME_RANGE,
    _REASONING,
    _Concern(
        "an answer of a preference pair",
        "A pair has one chosen and one rejected answer, which `columns: {chosen: KEY, rejected: KEY}` names",
        f"(?!(chosen|rejected)$)({CHOSEN_NAME.pattern}|{REJECTED_NAME.pattern})",
    ),
    _Concern(
        "a label that says whether the answer is good, or the answer itself",
        "If it is the answer, set `columns: {answer: KEY}`; if it marks bad answers, remove those rows first",
        r"(\w+_)?labels?|kto_tag|reward|(is_)?(correct|good|bad|preferred|desirable|chosen|rejected)",
    ),
    _Concern(
        "a system prompt",
        "A row can have one, which `columns: {system: KEY}` names",
        r"sys(tem)?_?((prompt|msg|message|text|instruction|content)s?)?|meta_instruction|instructions|developer",
    ),
    _Concern(
        "a tool or a call of one",
        "A row can have `tools`, and an answer `tool_calls`",
        r"(\w+_)?(tools|functions|tool_?calls?|function_?calls?)|tool|function"
        r"|(tool|function)_(use|response|result|output|list|definition|schema|spec)s?",
    ),
    _Concern("earlier turns", "Put them into the row's list of turns", r"history"),
    _Concern("audio, which the model would not hear", "Remove such rows", r"audios?(_(path|file|url)s?)?"),
    _Concern(
        "the convention of the boxes",
        "A box is [x1, y1, x2, y2], and `objects` may have a `bbox_type`",
        r"b?box_?(type|format|mode)",
    ),
)
_MEDIA = _Concern(
    "an image or a video that the model would not see",
    "Set `columns: {image: KEY}` or `{video: KEY}`; for several images, give a list of keys",
)
_MEDIA_OF_ONE_ANSWER = _Concern(
    "a picture that only one answer of a pair is about", "Both answers must be to the same question and pictures"
)
_PART_OF_THE_TASK = _Concern(
    "a part of the question or of the answer",
    "Name the right fields, as in `columns: {question: Q, answer: A}`, or `{question: [Q, OPTIONS]}` to join several",
)
_MAPPED = _Concern("meant by the source's `columns`, but the row has no place for it", "Remove it from `columns`")


def account_for_unread_fields(
    row: RowFields, media: Sequence[MediaFile | Video], task_names: re.Pattern[str] | None
) -> None:
    """Tally the unknown fields, and raise a `BadSample` that stops the source if any may change what is learned.

    `media` is what the row was understood to show. Fields of the row itself that match `task_names` stop it too.
    """
    problems: dict[tuple[_Concern, str], list[str]] = {}
    for fields, name, value in row.all_unread():
        if media and name in KNOWN_NOTES:
            continue
        concern = _concern_of(name_of(name), value, media, is_of_row=fields is row)
        if concern is None and task_names and fields is row and task_names.fullmatch(name):
            concern = _PART_OF_THE_TASK
        if task_names and not media and _names_a_scan(name, value):
            concern = _MEDIA
        if fields is row and name in ("question", "answer") and name in row.source.columns:
            concern = _MAPPED
        if concern:
            problems.setdefault((concern, fields.place), []).append(fields.keys[name])
        elif name not in KNOWN_NOTES:
            row.tally.add_unknown(_describe_fields((fields.keys[name],), fields.place))
    if problems:
        sentences = [_describe_problem(keys, place, concern) for (concern, place), keys in problems.items()]
        all_keys = dict.fromkeys(key for keys in problems.values() for key in keys)
        sentences.append(f"To train without it, set `ignore_fields: [{', '.join(all_keys)}]`")
        raise BadSample(". ".join(sentences), RowFault.UNREAD_FIELD)


def tally_unread_pictures(row: RowFields, media: Sequence[MediaFile | Video]) -> None:
    """For a row that is read for its pictures alone, tally the fields that may hold more of them."""
    for fields, name, value in row.all_unread():
        if name not in KNOWN_NOTES and shows_other_media(name_of(name), value, media):
            row.tally.add_unknown(_describe_fields((fields.keys[name],), fields.place))


def _names_a_scan(name: str, value: Any) -> bool:
    """Return whether a table's row that has no picture names one in a way that would be only a note in a chat."""
    if name == "id":
        return looks_like_media(value)
    return name not in KNOWN_NOTES and isinstance(value, str) and value.lower().endswith(".pdf")


@lru_cache(maxsize=4096)
def _describe_fields(keys: tuple[str, ...], place: str) -> str:
    quoted_keys = " and ".join(f"`{key:.60}`" for key in dict.fromkeys(keys))
    return f"{quoted_keys} of {place}" if place else quoted_keys


def _describe_problem(keys: list[str], place: str, concern: _Concern) -> str:
    problem = f"{_describe_fields(tuple(keys), place)} may be {concern.meaning}"
    if place and "columns" in concern.remedy:  # Columns are a row's own keys.
        return problem
    return f"{problem}. {concern.remedy.replace('KEY', keys[0])}"


def _concern_of(name: str, value: Any, media: Sequence[MediaFile | Video], is_of_row: bool) -> _Concern | None:
    if shows_other_media(name, value, media):
        return _MEDIA_OF_ONE_ANSWER if name.startswith(("chosen", "rejected")) else _MEDIA
    concern = _concern_by_name(name)
    if concern is _TIME_RANGE and not any(isinstance(part, Video) for part in media):
        return None
    if concern is _REASONING and not isinstance(value, str | list):  # It only says whether the model reasoned.
        return None
    if concern is _WEIGHT and name.startswith(("mask", "skip", "ignore")):
        return None if as_weight(value) == 0 else concern
    if concern is _WEIGHT and is_of_row and as_weight(value) == 1:
        return None
    return concern


@lru_cache(maxsize=4096)
def _concern_by_name(name: str) -> _Concern | None:
    if name in KNOWN_NOTES:
        return None
    return next((concern for concern in _CONCERNS_BY_NAME if re.fullmatch(concern.names or "", name)), None)


def shows_other_media(name: str, value: Any, media: Sequence[MediaFile | Video]) -> bool:
    """Return whether the field may name or hold an image or a video that is not among the row's."""
    if name in _NEVER_MEDIA:
        return False
    if not media:
        is_a_name = isinstance(value, str | list | dict | bytes) or (name.endswith("id") and type(value) is int)
        return (is_a_name and bool(_MEDIA_NAME.fullmatch(name))) or _holds_media(value, _MAX_DEPTH)
    if _NUMBERED_MEDIA_NAME.fullmatch(name) and isinstance(value, str) and not looks_like_media(value):
        return True
    if not isinstance(value, list):
        return looks_like_media(value) and not _is_note_on_files(name, value, files_of(media))
    return any(looks_like_media(item) and not _is_note_on_files(name, item, files_of(media)) for item in value)


def _holds_media(value: Any, depth: int) -> bool:
    if looks_like_media(value):
        return True
    if depth and isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(_holds_media(item, depth - 1) for item in items)
    return False


def _is_note_on_files(name: str, value: Any, files: Sequence[MediaFile]) -> bool:
    """Return whether a value that looks like a picture only says where one of the row's own came from."""
    if isinstance(value, dict):
        value = location_in(value)
    if isinstance(value, bytes):
        return any(value == file.content for file in files)
    if value.startswith("data:"):
        return False
    path = PurePosixPath(value.replace("\\", "/"))
    for file in files:
        is_video_of_frames = path.suffix in VIDEO_SUFFIXES and f"/{path.stem}/" in f"{file.name}/"
        if f"/{file.name}".endswith(f"/{path}") or is_video_of_frames:
            return True
    # A file may have come from a URL or from another machine, and one that is stored in the row has lost its name.
    has_moved = path.is_absolute() and any(file.name.endswith(f"/{path.name}") for file in files)
    may_be_an_old_name = "://" in value or has_moved or any(file.content is not None for file in files)
    return may_be_an_old_name and bool(_NAME_OF_AN_ORIGIN.fullmatch(name))
