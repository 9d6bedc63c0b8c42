"""Reads a document of interleaved text and images, as OBELICS and MMC4 store it, into one supervised message."""

from typing import Any

from internvl_train.data.media.files import MediaFile
from internvl_train.data.sources.rows.attachments import Attachments
from internvl_train.data.sources.rows.conversations import as_objects
from internvl_train.data.sources.rows.messages import Message, on_separate_lines
from internvl_train.data.sources.sample import Part
from internvl_train.errors import BadSample


def read_parallel_lists(texts: list[Any], images: Any, attachments: Attachments) -> Message:
    """Read OBELICS's two lists. At each position, one of them has a part and the other has null."""
    images = images or [None] * len(texts)
    if not isinstance(images, list) or len(images) != len(texts):
        raise BadSample("a document's `texts` and `images` must be lists of one length, with null in one of the two")
    parts: list[Part] = []
    for text, image in zip(texts, images, strict=True):
        if text and image:
            raise BadSample("a document has a text and an image at one position; one of the two must be null")
        parts.append(attachments.image(image) if image else _read_text(text))
    return _as_message(parts)


def read_matched_sentences(sentences: Any, image_info: Any, attachments: Attachments) -> Message:
    """Read MMC4's sentences, and put each image before the sentence that it was matched with."""
    if not isinstance(sentences, list):
        raise BadSample("`text_list` is not a list of sentences")
    images_before: dict[int, list[MediaFile]] = {}
    for image in as_objects(image_info or [], "image_info"):
        index = image.get("matched_text_index")
        if type(index) is not int or not 0 <= index < len(sentences):
            raise BadSample(f"`matched_text_index` is {index!r:.40}, and there are {len(sentences)} sentences")
        images_before.setdefault(index, []).append(attachments.image(image.get("image_name")))

    parts: list[Part] = []
    for index, sentence in enumerate(sentences):
        if index in images_before:
            parts += images_before[index]
        elif index > 0:
            parts.append(" ")  # Without it, each sentence would get a line of its own.
        parts.append(_read_text(sentence))
    return _as_message(parts)


def _read_text(value: Any) -> str:
    if not isinstance(value, str | None):
        raise BadSample(f"a document's text is {value!r:.40}")
    return value or ""


def _as_message(parts: list[Part]) -> Message:
    if not any(isinstance(part, str) and part.strip() for part in parts):
        raise BadSample("no text to learn from: the document has none")
    return Message("assistant", on_separate_lines(parts), supervised=True)
