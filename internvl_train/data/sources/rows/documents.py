"""Rows that are interleaved documents: OBELICS and MMC4."""

from typing import Any

from internvl_train.data.sources.rows.attachments import Attachments
from internvl_train.data.sources.rows.chats import as_records, merged, on_separate_lines
from internvl_train.data.sources.sample import File, Part, Turn
from internvl_train.errors import BadSample


def read_parallel_lists(fields: dict[str, Any], attachments: Attachments) -> Turn:
    texts, images = fields["texts"], fields.get("images") or [None] * len(fields["texts"])
    if not isinstance(images, list) or len(images) != len(texts):
        raise BadSample("a document's `texts` and `images` must be lists of one length, with null in one of the two")
    parts: list[Part] = []
    for text, image in zip(texts, images, strict=True):
        if text and image:
            raise BadSample("a document has a text and an image at one position; one of the two must be null")
        parts.append(attachments.image(image) if image else _text(text))
    return _document(parts)


def read_matched_sentences(fields: dict[str, Any], attachments: Attachments) -> Turn:
    """Each image goes before the sentence that it was matched with."""
    sentences = fields["text_list"]
    if not isinstance(sentences, list):
        raise BadSample("`text_list` is not a list of sentences")
    images: dict[int, list[File]] = {}
    for entry in as_records(fields.get("image_info") or [], "image_info"):
        place = entry.get("matched_text_index")
        if type(place) is not int or not 0 <= place < len(sentences):
            raise BadSample(f"`matched_text_index` is {place!r:.40}, and there are {len(sentences)} sentences")
        images.setdefault(place, []).append(attachments.image(entry.get("image_name")))
    parts: list[Part] = []
    for place, sentence in enumerate(sentences):
        parts += [*images.get(place, [" "] if place else []), _text(sentence)]
    return _document(parts)


def _text(value: Any) -> str:
    if not isinstance(value, str | None):
        raise BadSample(f"a document's text is {value!r:.40}")
    return value or ""


def _document(parts: list[Part]) -> Turn:
    if not any(isinstance(part, str) and part.strip() for part in parts):
        raise BadSample("no text to learn from: the document has none")
    return Turn("assistant", merged(on_separate_lines(parts)), supervised=True)
