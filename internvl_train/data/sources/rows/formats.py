"""Recognises the format of a row, and parses the row into a `Sample`.

In comes a `Row`, which is one JSON object as a container such as `containers/jsonl.py` has read it. Out goes a
`Sample`, which is turns of texts and images (`sources/sample.py`), or a `BadSample` is raised with the reason.

To add a format, write a reader in this file and add an entry to `ROW_FORMATS`, above `CAPTION`:

    def _read_instruction(fields: Fields, attachments: Attachments, source: Source) -> list[Message]:
        return read_exchange(fields["instruction"], fields["output"])

    RowFormat(
        name="instruction",
        keys=("instruction", "output"),
        image_keys=("photo",),  # Only if its images are not under `image` or `images`.
        matches=lambda fields: bool(fields.get("instruction") and fields.get("output")),
        read=_read_instruction,
    ),

`parse_row` attaches the row's images, videos and system prompt, and `shard` and `curate` can write the row. A change
to a format's name or keys has the sources indexed again. After a change to a reader alone, delete the cache while you
try it out, and raise `CACHE_VERSION` in `io/cache.py` for a release.

Next: `index/tokenizing.py` turns the sample into token ids.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from internvl_train.config import Source
from internvl_train.data.sources.containers import Row
from internvl_train.data.sources.rows.attachments import IMAGE_KEYS, VIDEO_KEYS, Attachments, not_downloaded_error
from internvl_train.data.sources.rows.conversations import as_objects, read_exchange, read_exchanges, read_messages
from internvl_train.data.sources.rows.documents import read_matched_sentences, read_parallel_lists
from internvl_train.data.sources.rows.messages import Message, has_media, to_turn, to_turns
from internvl_train.data.sources.sample import Sample, Turn
from internvl_train.errors import BadSample, RowFault

MAX_CHARACTERS = 4_000_000
MAX_MEDIA = 4096

Fields = dict[str, Any]


@dataclass(frozen=True)
class RowFormat:
    """A row format is one way to lay out a sample as a JSON object."""

    name: str
    # The reader uses these keys. A row of this format that is written again lacks them, as its sample replaces them.
    keys: tuple[str, ...]
    # This says whether a row has the format. Test values, not keys: in Parquet, every row has every column.
    # Test all that the reader needs, as a row of a later format may have one of the keys as a note.
    matches: Callable[[Fields], bool]
    # This returns the row's messages, or raises `BadSample`. A document is a single message.
    read: Callable[[Fields, Attachments, Source], list[Message]]
    # A document's reader places the images itself. A chat's images and videos are placed for it.
    is_document: bool = False
    # A chat of this format may have its images under these keys, beside `image`, `images` and the other usual ones.
    image_keys: tuple[str, ...] = ()


def _read_conversations(fields: Fields, attachments: Attachments, source: Source) -> list[Message]:
    return read_messages(as_objects(fields["conversations"], "conversations"), attachments)


def _read_messages(fields: Fields, attachments: Attachments, source: Source) -> list[Message]:
    return read_messages(as_objects(fields["messages"], "messages"), attachments)


def _read_mmc4(fields: Fields, attachments: Attachments, source: Source) -> list[Message]:
    return [read_matched_sentences(fields["text_list"], fields.get("image_info"), attachments)]


def _is_obelics(fields: Fields) -> bool:
    """Tell OBELICS from Cauldron, which also has `texts`, but fills it with objects."""
    texts = fields.get("texts")
    return isinstance(texts, list) and len(texts) > 0 and not isinstance(texts[0], dict)


def _read_obelics(fields: Fields, attachments: Attachments, source: Source) -> list[Message]:
    return [read_parallel_lists(fields["texts"], fields.get("images"), attachments)]


def _read_cauldron(fields: Fields, attachments: Attachments, source: Source) -> list[Message]:
    return read_exchanges(as_objects(fields["texts"], "texts"))


def _caption_keys_in(fields: Fields) -> list[str]:
    """Return the caption keys that have a value. The first holds the caption, and the others are only notes."""
    return [key for key in CAPTION.keys if fields.get(key) is not None]


def _read_caption(fields: Fields, attachments: Attachments, source: Source) -> list[Message]:
    """Read the caption as the answer to the source's `caption_prompt`."""
    caption = fields[_caption_keys_in(fields)[0]]
    if not isinstance(caption, str):
        raise BadSample(f"the caption is {caption!r:.40}, not one text")
    # A caption file's last line break is not part of the caption.
    caption = caption.strip().replace("\r\n", "\n")
    if not caption:
        raise BadSample("no answer to learn from: the caption is empty")
    return read_exchange(source.caption_prompt, caption)


CAPTION = RowFormat(
    name="caption",
    keys=("caption", "text", "txt"),
    matches=lambda fields: bool(_caption_keys_in(fields)),
    read=_read_caption,
)

# The first format that matches a row reads it. docs/data.md has an example of each.
ROW_FORMATS: tuple[RowFormat, ...] = (
    RowFormat(
        name="InternVL, LLaVA",
        keys=("conversations",),
        matches=lambda fields: bool(fields.get("conversations")),
        read=_read_conversations,
    ),
    RowFormat(
        name="messages",
        keys=("messages",),
        matches=lambda fields: bool(fields.get("messages")),
        read=_read_messages,
    ),
    RowFormat(
        name="MMC4 document",
        keys=("text_list", "image_info"),
        matches=lambda fields: bool(fields.get("text_list")),
        read=_read_mmc4,
        is_document=True,
    ),
    RowFormat(
        name="OBELICS document",
        keys=("texts",),
        matches=_is_obelics,
        read=_read_obelics,
        is_document=True,
    ),
    RowFormat(
        name="Cauldron, FineVision",
        keys=("texts",),
        matches=lambda fields: bool(fields.get("texts")),
        read=_read_cauldron,
    ),
    # This comes last, because a row of any other format may carry a `caption` or a `text` as a note.
    CAPTION,
)


def find_format(fields: Fields) -> RowFormat | None:
    for row_format in ROW_FORMATS:
        if row_format.matches(fields):
            return row_format
    return None


def format_signatures() -> list[tuple[str, ...]]:
    """Return the formats' names and keys, for the key of anything that is cached from parsed rows."""
    return [(row_format.name, *row_format.keys, *row_format.image_keys) for row_format in ROW_FORMATS]


def parse_row(row: Row | BadSample, source: Source, root: str, needs_answer: bool = True) -> Sample:
    """Return the row's sample, or raise `BadSample`. Relative paths start at `root`, and no file is opened.

    With `needs_answer`, the sample must have a supervised turn, and the turns after the last one are dropped.
    """
    if isinstance(row, BadSample):
        raise row
    fields = row.fields
    if not isinstance(fields, dict):
        raise BadSample(f"the row is {fields!r:.40}, not an object")
    if fields.get("audio") or fields.get("audios"):
        raise BadSample("the row has audio, which the model would not hear")

    row_format = find_format(fields)
    attachments = Attachments(row, root, row_format.image_keys if row_format else ())
    if row_format is None:
        attachments.listed()  # As in a chat, a fault in the row's images or videos is the one to report.
        raise _unknown_format_error(row)
    if row_format.is_document:
        turns = _document_turns(row_format, row, attachments, source)
    else:
        turns = _chat_turns(row_format, row, attachments, source)

    turns = _with_system_turn(turns, fields.get("system"))
    _refuse_if_too_long(turns)
    sample = Sample(turns, row_format.is_document, source.system_prompt)
    return sample.first_answers() if needs_answer else sample


def _document_turns(row_format: RowFormat, row: Row, attachments: Attachments, source: Source) -> tuple[Turn, ...]:
    (document,) = row_format.read(row.fields, attachments, source)
    if any(row.fields.get(key) for key in ("image", *VIDEO_KEYS)):
        raise BadSample("a document has no place for its `image` or `video`")
    return (to_turn(document),)


def _chat_turns(row_format: RowFormat, row: Row, attachments: Attachments, source: Source) -> tuple[Turn, ...]:
    """Read the messages, and put the row's images and videos into them."""
    media = attachments.listed()
    messages = row_format.read(row.fields, attachments, source)
    if not media and not has_media(messages):
        media = attachments.implied()
    if row_format is CAPTION and not media:
        raise _caption_without_image_error(row)
    return to_turns(messages, media, may_have_video=any(key in row.fields for key in VIDEO_KEYS))


def _with_system_turn(turns: tuple[Turn, ...], system: Any) -> tuple[Turn, ...]:
    """Put the row's `system` text first, unless its turns already start with a system turn."""
    if not system or not turns or turns[0].role == "system":
        return turns
    if not isinstance(system, str):
        raise BadSample(f"`system` is {system!r:.40}, not text")
    return (Turn("system", (system,)), *turns)


def _refuse_if_too_long(turns: tuple[Turn, ...]) -> None:
    parts = [part for turn in turns for part in turn.parts]
    text_lengths = [len(part) for part in parts if isinstance(part, str)]
    media_count = len(parts) - len(text_lengths)
    if sum(text_lengths) > MAX_CHARACTERS or media_count > MAX_MEDIA:
        raise BadSample(f"the row is over {MAX_CHARACTERS:,} characters or {MAX_MEDIA:,} images and videos")


def _is_empty(value: Any) -> bool:
    """Tell a missing value from one that is only false, such as a label of 0."""
    return value in (None, "", [], {})


def _unknown_format_error(row: Row) -> BadSample:
    """Return the likeliest reason why no format matches the row."""
    values = [row.fields[key] for row_format in ROW_FORMATS for key in row_format.keys if key in row.fields]
    if values and all(map(_is_empty, values)):
        return BadSample("no answer to learn from: the row's text is empty")
    if row.members:
        return BadSample(f"{next(iter(row.members))} has no caption beside it", RowFault.UNPAIRED_TAR_MEMBER)
    fault = RowFault.WRAPPED_ROWS if len(row.fields) == 1 else RowFault.UNKNOWN_FORMAT
    return BadSample(f"no known format: the row has the keys {', '.join(map(str, row.fields)):.200}", fault)


def _caption_without_image_error(row: Row) -> BadSample:
    url = row.fields.get("url")
    if isinstance(url, str):
        return not_downloaded_error(url)
    if row.members:
        return BadSample("the caption has no image beside it", RowFault.UNPAIRED_TAR_MEMBER)
    return BadSample("the caption has no image in its row", RowFault.CAPTION_WITHOUT_IMAGE)


def known_keys() -> set[str]:
    """Return the keys that some format consumes, and those that all formats share."""
    keys = {*IMAGE_KEYS, *VIDEO_KEYS, "system"}
    for row_format in ROW_FORMATS:
        keys.update(row_format.keys, row_format.image_keys)
    return keys


def other_fields(fields: Fields) -> Fields:
    """Return the fields whose meaning is not in the row's sample, so that a row that is written again can keep them.

    They are those with unknown keys, and the known ones that are only notes in this row: a chat's `caption`, a
    `file_name` beside an `image`, or any key of another format. Empty fields with known keys are left out.
    """
    row_format = find_format(fields)
    used_keys = {*IMAGE_KEYS, *VIDEO_KEYS, "system"}
    if row_format is CAPTION:
        used_keys.add(_caption_keys_in(fields)[0])
    elif row_format:
        used_keys.update(row_format.keys, row_format.image_keys)
    if fields.get("image") or fields.get("images"):
        used_keys.remove("file_name")
    left_out = used_keys | {key for key in known_keys() if _is_empty(fields.get(key))}
    return {key: value for key, value in fields.items() if key not in left_out}
