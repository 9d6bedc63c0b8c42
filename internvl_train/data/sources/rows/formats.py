"""Recognises the format of a row, and parses the row into a `Sample`.

In comes a `Row`, which is one JSON object as a container such as `containers/jsonl.py` has read it. Out goes a
`Sample`, which is turns of texts and images (`sources/sample.py`), or a `BadSample` is raised with the reason.

A reader *takes* each field that it uses (`fields.py`), and `unread_fields.py` accounts for the rest. To add a format,
write a reader, and add an entry to `ROW_FORMATS`, above `CAPTION`:

    def _read_riddle(row: RowFields, reader: TurnReader) -> list[Message]:
        return reader.read_exchange(row.take("riddle"), row.take("solution"))

    RowFormat(
        name="riddle",
        keys=("riddle", "solution"),
        matches=lambda row: "riddle" in row.values,
        read=_read_riddle,
    ),

`parse_row` attaches the row's images, videos, boxes, tools and system prompt, and `shard` and `curate` can write the
row. It also reads preference pairs in the format (`pairs.py`).
A change to a format's name or keys has the sources indexed again. After a change to a reader alone, delete the
cache while you try it out, and raise `CACHE_VERSION` in `io/cache.py` for a release.

Next: `index/tokenizing.py` turns the sample into token ids.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from internvl_train.config import Source
from internvl_train.config.source import PictureSource
from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.sources.containers import Row
from internvl_train.data.sources.rows import flat
from internvl_train.data.sources.rows.attachments import IMAGE_KEYS, VIDEO_KEYS, Attachments, not_downloaded_error
from internvl_train.data.sources.rows.boxes import write_boxes
from internvl_train.data.sources.rows.conversations import TurnReader, is_turn_list
from internvl_train.data.sources.rows.documents import finish_document, read_matched_sentences, read_parallel_lists
from internvl_train.data.sources.rows.fields import RowFields
from internvl_train.data.sources.rows.messages import Message, media_in, text_of, to_turns
from internvl_train.data.sources.rows.pairs import PAIR_KEYS, join_pair, split_pair
from internvl_train.data.sources.rows.placing import place_media
from internvl_train.data.sources.rows.splits import refuse_row_of_other_split
from internvl_train.data.sources.rows.tally import FieldTally
from internvl_train.data.sources.rows.tools import take_tools
from internvl_train.data.sources.rows.unread_fields import account_for_unread_fields, tally_unread_pictures
from internvl_train.data.sources.rows.values import structured
from internvl_train.data.sources.sample import Sample, Turn
from internvl_train.errors import BadSample, RowFault
from internvl_train.safe_text import quoted

MAX_CHARACTERS = 4_000_000
MAX_MEDIA = 4096

SYSTEM_NAMES = ("system", "system_prompt", "system_message", "system_instruction")
_KEYS_OF_WHOLE_TEXTS = ("conversations", "messages", "texts", "text_list")
_FAILED_DOWNLOAD_STATUSES = ("failed_to_download", "failed_to_resize")


class Answers(Enum):
    """What a caller needs of a row's answers. Where it needs one, the turns after the last answer are dropped."""

    TO_LEARN = auto()
    # An empty answer counts as one too, so that curation's steps can judge it.
    TO_EXAMINE = auto()
    # A chat may end in a question, as each side of a pair is checked once both are read.
    OPTIONAL = auto()
    # A model is to give them, or it is a test set. So a flat row needs only a question, or an image and a `prompt`.
    TO_GENERATE = auto()
    # A curation step is to write them. As `TO_EXAMINE`, but a row without any text is one turn with its pictures.
    TO_WRITE = auto()


@dataclass(frozen=True)
class RowFormat:
    """A row format is one way to lay out a sample as a JSON object."""

    name: str
    # These are the names of the fields that the reader may take.
    keys: tuple[str, ...]
    # This says whether a row has the format.
    matches: Callable[[RowFields], bool]
    # This returns the row's messages, or raises `BadSample`. A document is a single message.
    read: Callable[[RowFields, TurnReader], list[Message]]
    # An unread field with such a name would have been a part of the question or of the answer, and stops the source.
    task_names: re.Pattern[str] | None = None
    # This says whether the answer can only be about a picture. The row is then bad without one, and a tag in the
    # answer is only text.
    needs_media: Callable[[RowFields], bool] = lambda row: False


def _chat_format(name: str, key: str) -> RowFormat:
    def read(row: RowFields, reader: TurnReader) -> list[Message]:
        return flat.with_separate_answer(reader.read_turns(row.take(key), key), row, reader)

    return RowFormat(name, keys=(key,), matches=lambda row: key in row.values, read=read)


def _is_obelics(row: RowFields) -> bool:
    """Tell OBELICS from Cauldron, which also has `texts`, but fills it with objects."""
    texts = structured(row.values.get("texts"))
    return isinstance(texts, list) and len(texts) > 0 and not isinstance(texts[0], dict)


CAPTION = RowFormat(
    name="caption",
    keys=flat.CAPTION_NAMES,
    matches=lambda row: bool(row.first_name(flat.CAPTION_NAMES)),
    read=flat.read_caption,
    task_names=flat.BESIDE_A_CAPTION,
    needs_media=lambda row: True,
)

# This one is only for callers that need no answers.
_UNANSWERED = RowFormat(
    name="question",
    keys=flat.FLAT_NAMES,
    matches=lambda row: not row.has_column(_KEYS_OF_WHOLE_TEXTS) and flat.is_unanswered(row),
    read=flat.read_question_alone,
    task_names=flat.BESIDE_AN_ANSWER,
    needs_media=flat.lacks_question,
)

# The first format that matches a row reads it. docs/rows.md has an example of each.
ROW_FORMATS: tuple[RowFormat, ...] = (
    _chat_format("InternVL, LLaVA", "conversations"),
    _chat_format("messages", "messages"),
    RowFormat(
        name="MMC4 document",
        keys=("text_list", "image_info"),
        matches=lambda row: "text_list" in row.values,
        read=lambda row, reader: [read_matched_sentences(row, reader.attachments)],
    ),
    RowFormat(
        name="OBELICS document",
        keys=("texts",),
        matches=_is_obelics,
        read=lambda row, reader: [read_parallel_lists(row, reader.attachments)],
    ),
    RowFormat(
        name="Cauldron, FineVision",
        keys=("texts",),
        matches=lambda row: "texts" in row.values,
        read=lambda row, reader: reader.read_exchanges(row.take("texts"), "texts"),
    ),
    RowFormat(
        name="question and answer",
        keys=flat.FLAT_NAMES,
        matches=flat.has_answer,
        read=flat.read_question_and_answer,
        task_names=flat.BESIDE_AN_ANSWER,
        needs_media=flat.lacks_question,
    ),
    RowFormat(
        name="label",
        keys=("label",),
        matches=flat.has_only_a_label,
        read=flat.read_label,
        task_names=flat.BESIDE_A_LABEL,
        needs_media=flat.lacks_question,
    ),
    # This comes last, because a row of any other format may carry a `caption` or a `text` as a note.
    CAPTION,
)


def known_keys() -> set[str]:
    """Return the keys that some format reads, and those that all formats share."""
    keys_of_formats = (key for row_format in ROW_FORMATS for key in row_format.keys)
    return {*IMAGE_KEYS, *VIDEO_KEYS, *SYSTEM_NAMES, *PAIR_KEYS, *keys_of_formats}


def reading_key(source: Source) -> list[Any]:
    """Return all that decides how the source's rows read, beside their root, for the key of what is cached of them."""
    formats = [(row_format.name, *row_format.keys) for row_format in ROW_FORMATS]
    settings = source.model_dump(include={"system_prompt", "caption_prompt", "prompt", "split", *Source.ROW_SETTINGS})
    return [formats, settings, "pictures alone"] if isinstance(source, PictureSource) else [formats, settings]


def parse_row(
    stored: Row | BadSample,
    source: Source,
    root: str,
    answers: Answers = Answers.TO_LEARN,
    tally: FieldTally | None = None,
) -> Sample:
    """Return the row's sample, or raise `BadSample`. Relative paths start at `root`.

    The row's unknown fields are added to `tally`.
    """
    if isinstance(stored, BadSample):
        raise stored
    if not isinstance(stored.fields, dict):
        raise BadSample(f"the row is {quoted(stored.fields, 40)}, not an object")
    row = RowFields(stored.fields, source, tally or FieldTally())
    _refuse_rows_for_other_uses(row, stored)
    row, rejected_row = split_pair(row)
    if answers is Answers.TO_WRITE and rejected_row is None and _has_no_text(row):
        return _read_without_text(row, stored, root)
    if isinstance(source, PictureSource):
        return _read_pictures(row, stored, root)
    if rejected_row is None:
        return _read_sample(row, stored, root, answers)
    chosen = _read_sample(row, stored, root, Answers.OPTIONAL)
    return join_pair(chosen, _read_sample(rejected_row, stored, root, Answers.OPTIONAL))


def _read_sample(row: RowFields, stored: Row, root: str, answers: Answers) -> Sample:
    # 1. Read all that the row says, and account for what is left.
    attachments = Attachments(row, stored.members, root)
    is_unanswered = answers is Answers.TO_GENERATE and _UNANSWERED.matches(row)
    row_format = _UNANSWERED if is_unanswered else _find_format(row, stored, attachments)
    if answers is Answers.TO_GENERATE and row_format is CAPTION and "text" in row.values:
        row.tally.notes.add("`text` is taken for a caption. If it is the question, call it `question`")
    messages = row_format.read(row, TurnReader(row, attachments))
    messages = _with_system_message(messages, row)
    tools = take_tools(row, messages)
    listed, all_media = _take_media(row, messages, attachments)
    text = text_of(*messages)
    _refuse_if_too_long(text, all_media)
    needs_media = row_format.needs_media(row)
    lacks_media = needs_media and not all_media
    if lacks_media and isinstance(row.values.get("url"), str):
        raise not_downloaded_error(row.values["url"])
    write_boxes(messages, text, row, all_media)
    account_for_unread_fields(row, all_media, row_format.task_names)
    attachments.tally_unused_members(all_media)

    # 2. Put the sample together.
    if lacks_media:
        raise _no_image_error(stored)
    if not all_media and answers is not Answers.TO_GENERATE and row_format.task_names and row.has_column(IMAGE_KEYS):
        row.tally.notes.add("some rows have a question and an answer but a blank image, and train as text")
    place_media(messages, listed, row.has_column(VIDEO_KEYS), answers_may_have_tags=not needs_media)
    is_document = any(message.is_document for message in messages)
    if is_document:
        finish_document(messages)
    turns = to_turns(messages, keeps_empty_answers=answers is not Answers.TO_LEARN)
    sample = Sample(turns, is_document, row.source.system_prompt, tools, row.notes())
    return sample if answers in (Answers.OPTIONAL, Answers.TO_GENERATE) else sample.first_answers()


def _has_no_text(row: RowFields) -> bool:
    return not any(row_format.matches(row) for row_format in ROW_FORMATS) and flat.lacks_question(row)


def _read_without_text(row: RowFields, stored: Row, root: str) -> Sample:
    attachments = Attachments(row, stored.members, root)
    _, media = _take_media(row, [], attachments)
    if not media:
        raise BadSample("the row has neither a text in a known format, nor an image or a video", RowFault.NO_PICTURE)
    account_for_unread_fields(row, media, task_names=None)
    attachments.tally_unused_members(media)
    return Sample((Turn("user", tuple(media)),), system_prompt=row.source.system_prompt, notes=row.notes())


def _read_pictures(row: RowFields, stored: Row, root: str) -> Sample:
    """Return the row's images and videos as a sample without words, which is measured, packed and loaded like any."""
    attachments = Attachments(row, stored.members, root)
    # Only whole texts and lists of turns can name pictures. A question or a caption need not even be readable.
    has_turns = row.first_name(_KEYS_OF_WHOLE_TEXTS) or any(map(is_turn_list, row.values.values()))
    row_format = next((known for known in (*ROW_FORMATS, _UNANSWERED) if known.matches(row)), None)
    messages = row_format.read(row, TurnReader(row, attachments)) if has_turns and row_format else []
    _, media = _take_media(row, messages, attachments)
    tally_unread_pictures(row, media)
    if not media:
        raise BadSample("the row has no image or video", RowFault.NO_PICTURE)
    if any(isinstance(part, Video) for part in media):
        return Sample((Turn("user", tuple(media)), Turn("assistant", (), supervised=True)), system_prompt="")
    # A document, unlike a chat, is split if it has more images than a pack takes.
    return Sample((Turn("assistant", tuple(media), supervised=True),), is_document=True, system_prompt="")


def _refuse_rows_for_other_uses(row: RowFields, stored: Row) -> None:
    if (row.values.get("audio") or row.values.get("audios")) and not isinstance(row.source, PictureSource):
        raise BadSample("the row has audio, which the model would not hear")
    status = row.values.get("status")
    if status in _FAILED_DOWNLOAD_STATUSES and not row.first_name(IMAGE_KEYS) and not stored.members:
        raise BadSample(f"img2dataset has no image for it: {status}", RowFault.FAILED_DOWNLOAD)
    refuse_row_of_other_split(row)


def _find_format(row: RowFields, stored: Row, attachments: Attachments) -> RowFormat:
    for row_format in ROW_FORMATS:
        if row_format.matches(row):
            return row_format
    attachments.listed(row)  # As in a chat, a fault in the row's images or videos is the one to report.
    if row.has_column((*_KEYS_OF_WHOLE_TEXTS, *flat.CAPTION_NAMES)):
        raise BadSample("no answer to learn from: the row's text is empty")
    if stored.members:
        raise BadSample(f"{next(iter(stored.members))} has no caption beside it", RowFault.UNPAIRED_TAR_MEMBER)
    is_wrapper = len(row.keys) == 1 and isinstance(next(iter(stored.fields.values())), list)
    for key in stored.fields:
        row.tally.add_unknown(f"`{key:.60}`")
    fault = RowFault.WRAPPED_ROWS if is_wrapper else RowFault.UNKNOWN_FORMAT
    raise BadSample(f"no known format: the row has the keys {', '.join(map(str, stored.fields)):.200}", fault)


def _with_system_message(messages: list[Message], row: RowFields) -> list[Message]:
    """Put the row's system prompt first. One that differs from a system turn, or from another field, stays unread."""
    name = row.first_name(SYSTEM_NAMES)
    if name is None or not messages:
        return messages
    if messages[0].role != "system":
        if not isinstance(row.values[name], str):
            raise BadSample(f"`{name}` is {quoted(row.values[name], 40)}, not text")
        messages = [Message("system", [row.values[name]]), *messages]
    for name in SYSTEM_NAMES:
        if row.values.get(name) == text_of(messages[0]):
            row.take(name)
    return messages


def _take_media(
    row: RowFields, messages: list[Message], attachments: Attachments
) -> tuple[list[MediaFile | Video], list[MediaFile | Video]]:
    """Return the row's images and videos that are still to be placed, and all that it has."""
    placed = media_in(messages)
    listed = attachments.listed(row)
    if not listed and not placed:
        listed = attachments.implied(row)
    if placed and set(listed) == set(placed):  # The row lists what its turns name too.
        return [], placed
    return listed, placed + listed


def _refuse_if_too_long(text: str, media: list[MediaFile | Video]) -> None:
    if len(text) > MAX_CHARACTERS or len(media) > MAX_MEDIA:
        raise BadSample(f"the row is over {MAX_CHARACTERS:,} characters or {MAX_MEDIA:,} images and videos")


def _no_image_error(stored: Row) -> BadSample:
    if stored.members:
        return BadSample("the caption has no image beside it", RowFault.UNPAIRED_TAR_MEMBER)
    return BadSample("the answer or caption has no question and no image in its row", RowFault.CAPTION_WITHOUT_IMAGE)
