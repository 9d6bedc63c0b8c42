"""Recognises a row's shape, and makes a sample of it."""

from typing import Any

from internvl_train.config import Source
from internvl_train.data.sources.containers import Row
from internvl_train.data.sources.rows.attachments import IMAGE_KEYS, VIDEO_KEYS, Attachments, needs_download
from internvl_train.data.sources.rows.chats import Message, as_records, read_exchanges, read_messages, to_turns
from internvl_train.data.sources.rows.documents import read_matched_sentences, read_parallel_lists
from internvl_train.data.sources.sample import File, Sample, Turn, Video
from internvl_train.errors import BadSample, RowFault
from internvl_train.io.urls import parent

MAX_CHARACTERS = 4_000_000
MAX_MEDIA = 4096

_CHAT_KEYS = ("conversations", "messages")
_CAPTION_KEYS = ("caption", "text", "txt")
KNOWN_KEYS = {*_CHAT_KEYS, *_CAPTION_KEYS, *IMAGE_KEYS, *VIDEO_KEYS, "texts", "text_list", "image_info", "system"}


def root_of(source: Source, file: str) -> str:
    return parent(file) if source.root is None else source.root


def other_fields(fields: dict[str, Any], sample: Sample) -> dict[str, Any]:
    """Those whose meaning is not in the sample, such as a chat's `caption`, or a `file_name` beside an `image`."""
    is_caption = not sample.is_document and not any(map(fields.get, (*_CHAT_KEYS, "texts")))
    captions = [key for key in _CAPTION_KEYS if fields.get(key) is not None]
    notes = captions[is_caption:] + (["file_name"] if fields.get("image") or fields.get("images") else [])
    return {key: value for key, value in fields.items() if key not in KNOWN_KEYS or (key in notes and value)}


def parse_row(row: Row | BadSample, source: Source, root: str, needs_answer: bool = True) -> Sample:
    if isinstance(row, BadSample):
        raise row
    fields = row.fields
    if not isinstance(fields, dict):
        raise BadSample(f"the row is {fields!r:.40}, not an object")
    if fields.get("audio") or fields.get("audios"):
        raise BadSample("the row has audio, which the model would not hear")
    attachments = Attachments(row, root)
    document = None if any(map(fields.get, _CHAT_KEYS)) else _document(fields, attachments)
    turns = (document,) if document else _chat(row, attachments, source.caption_prompt)
    if (system := fields.get("system")) and turns and turns[0].role != "system":
        if not isinstance(system, str):
            raise BadSample(f"`system` is {system!r:.40}, not text")
        turns = (Turn("system", (system,)), *turns)

    parts = [part for turn in turns for part in turn.parts]
    texts = [len(part) for part in parts if isinstance(part, str)]
    if sum(texts) > MAX_CHARACTERS or len(parts) - len(texts) > MAX_MEDIA:
        raise BadSample(f"the row is over {MAX_CHARACTERS:,} characters or {MAX_MEDIA:,} images and videos")
    sample = Sample(turns, document is not None, source.system_prompt)
    return sample.first_answers() if needs_answer else sample


def _document(fields: dict[str, Any], attachments: Attachments) -> Turn | None:
    texts = fields.get("texts")
    if fields.get("text_list"):
        document = read_matched_sentences(fields, attachments)
    elif texts and isinstance(texts, list) and not isinstance(texts[0], dict):
        document = read_parallel_lists(fields, attachments)
    else:
        return None
    if fields.get("image") or any(map(fields.get, VIDEO_KEYS)):
        raise BadSample("a document has no place for its `image` or `video`")
    return document


def _chat(row: Row, attachments: Attachments, caption_prompt: str) -> tuple[Turn, ...]:
    fields = row.fields
    listed: list[File | Video] = [*attachments.listed_images(), *attachments.listed_videos()]
    if key := next(filter(fields.get, _CHAT_KEYS), None):
        messages = read_messages(as_records(fields[key], key), attachments)
    elif fields.get("texts"):
        messages = read_exchanges(as_records(fields["texts"], "texts"))
    else:
        messages = [Message("user", [caption_prompt]), Message("assistant", [_caption(row)], supervised=True)]
        listed = listed or attachments.implied()
        if not listed:
            if isinstance(url := fields.get("url"), str):
                raise needs_download(url)
            if row.members:
                raise BadSample("the caption has no image beside it", RowFault.UNPAIRED_TAR_MEMBER)
            raise BadSample("the caption has no image in its row", RowFault.CAPTION_WITHOUT_IMAGE)
    in_parts = (isinstance(part, File | Video) for message in messages for part in message.parts)
    if not listed and not any(in_parts):
        listed = attachments.implied()
    return to_turns(messages, listed, may_have_video=any(key in fields for key in VIDEO_KEYS))


def _caption(row: Row) -> str:
    fields = row.fields
    captions = [fields[key] for key in _CAPTION_KEYS if fields.get(key) is not None]
    if not captions and any(key in fields for key in (*_CHAT_KEYS, *_CAPTION_KEYS, "texts", "text_list")):
        raise BadSample("no answer to learn from: the row's text is empty")
    if not captions and row.members:
        raise BadSample(f"{next(iter(row.members))} has no caption beside it", RowFault.UNPAIRED_TAR_MEMBER)
    if not captions:
        raise BadSample(
            f"no known shape: the row has the keys {', '.join(map(str, fields)):.200}",
            RowFault.WRAPPED_ROWS if len(fields) == 1 else RowFault.UNKNOWN_FORMAT,
        )
    if not isinstance(captions[0], str):
        raise BadSample(f"the caption is {captions[0]!r:.40}, not one text")
    if not captions[0].strip():
        raise BadSample("no answer to learn from: the caption is empty")
    # A caption file's last line break is not part of the caption.
    return captions[0].strip().replace("\r\n", "\n")
