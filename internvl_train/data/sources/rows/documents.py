"""Reads a document of interleaved text and images, as OBELICS and MMC4 store it, into one supervised message."""

from typing import Any

from internvl_train.data.media.files import MediaFile
from internvl_train.data.sources.rows.attachments import VIDEO_KEYS, Attachments
from internvl_train.data.sources.rows.fields import RowFields
from internvl_train.data.sources.rows.messages import MaskedText, Message, Parts, on_separate_lines, texts_in
from internvl_train.data.sources.rows.values import as_objects, structured
from internvl_train.errors import BadSample
from internvl_train.safe_text import quoted


def read_parallel_lists(row: RowFields, attachments: Attachments) -> Message:
    """Read OBELICS's two lists. At each position, one of them has a part and the other has null."""
    texts = structured(row.take("texts"))
    images = structured(row.take("images")) or [None] * len(texts)
    if not isinstance(images, list) or len(images) != len(texts):
        raise BadSample("a document's `texts` and `images` must be lists of one length, with null in one of the two")
    parts: Parts = []
    for text, image in zip(texts, images, strict=True):
        if text and image:
            raise BadSample("a document has a text and an image at one position; one of the two must be null")
        parts.append(attachments.image(image) if image else _read_text(text))
    return _as_message(parts, row)


def read_matched_sentences(row: RowFields, attachments: Attachments) -> Message:
    """Read MMC4's sentences, and put each image before the sentence that it was matched with."""
    sentences = structured(row.take("text_list"))
    if not isinstance(sentences, list):
        raise BadSample("`text_list` is not a list of sentences")
    images_before: dict[int, list[MediaFile]] = {}
    for stored in as_objects(row.take("image_info") or [], "image_info"):
        image = row.nested(stored, "`image_info`")
        index = image.take("matched_text_index")
        if type(index) is not int or not 0 <= index < len(sentences):
            raise BadSample(f"`matched_text_index` is {quoted(index, 40)}, and there are {len(sentences)} sentences")
        images_before.setdefault(index, []).append(attachments.image(image.take("image_name")))

    parts: Parts = []
    for index, sentence in enumerate(sentences):
        if index in images_before:
            parts += images_before[index]
        elif index > 0:
            parts.append(" ")  # Without it, each sentence would get a line of its own.
        parts.append(_read_text(sentence))
    return _as_message(parts, row)


def finish_document(messages: list[Message]) -> None:
    """Check a document whose images are in place, and put its parts on separate lines."""
    *before, document = messages
    if not document.is_document or any(message.role != "system" for message in before):
        raise BadSample("a document must be the row's only turn, after a system prompt if it has one")
    texts = texts_in([document])
    if not any(text.strip() for text in texts):
        raise BadSample("no text to learn from: the document has none")
    if document.thought or any(isinstance(text, MaskedText) for text in texts):
        raise BadSample("a document is learned whole, so it can have neither weights on its parts nor reasoning")
    document.parts = on_separate_lines(document.parts)


def _read_text(value: Any) -> str:
    if not isinstance(value, str | None):
        raise BadSample(f"a document's text is {quoted(value, 40)}")
    return value or ""


def _as_message(parts: Parts, row: RowFields) -> Message:
    if any(row.unread.get(name) for name in ("image", "images", *VIDEO_KEYS)):
        raise BadSample("a document has no place for its `image` or `video`")
    return Message("assistant", parts, supervised=True, is_document=True)
