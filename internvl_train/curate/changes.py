"""What steps have changed of a sample, and how that is applied to the sample that its row gives.

Changes are JSON, so they are stored with the verdicts. The row itself is never touched.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.sources.rows.messages import MaskedText, build_turn
from internvl_train.data.sources.rows.pairs import join_pair
from internvl_train.data.sources.sample import MEDIA_TAGS, Sample, Turn
from internvl_train.errors import BadSample
from internvl_train.safe_text import quoted

# The group makes `split` return the tags too: texts are at the even positions, and tags at the odd ones.
MEDIA_TAG = re.compile(f"({'|'.join(MEDIA_TAGS.values())})")


class Changes(TypedDict, total=False):
    """These are applied in the order in which they stand here."""

    # Each is a question and its answer. They replace all turns, and an empty list leaves only the pictures.
    exchanges: list[list[str]]
    # This has the new text of each turn.
    texts: list[str]
    # By an image's position in the sample, this names the stored file that takes its place.
    images: dict[str, Any]
    # The sample's one video is cut to this start and end, in seconds from the start of its file.
    clip: list[float]
    # The row gains these.
    fields: dict[str, Any]


def combined(earlier: Changes | None, later: Changes) -> Changes:
    """Return the changes that have the effect of both."""
    if not earlier:
        return later
    changes = earlier | later
    if "exchanges" in later and "texts" not in later:
        changes.pop("texts", None)
    if "images" in earlier and "images" in later:
        changes["images"] = earlier["images"] | later["images"]
    if "fields" in earlier and "fields" in later:
        changes["fields"] = earlier["fields"] | later["fields"]
    return changes


def with_changes(sample: Sample, changes: Changes, images_folder: Path) -> Sample:
    """Return the changed sample, or raise `BadSample` if the changes do not fit it."""
    if "exchanges" in changes:
        sample = _with_exchanges(sample, changes["exchanges"])
    if "texts" in changes:
        sample = _with_texts(sample, changes["texts"])
    if "images" in changes:
        names = changes["images"]
        new_files = {
            image: MediaFile(str(images_folder / names[str(position)]))
            for position, image in enumerate(sample.images)
            if str(position) in names
        }
        sample = sample.with_images(new_files)
    if "clip" in changes:
        sample = _with_clip(sample, *changes["clip"])
    if "fields" in changes:
        sample = replace(sample, notes={**sample.notes, **changes["fields"]})
    return sample


def without_tags(text: str) -> str:
    """Remove each `<image>` and `<video>`, which in a question would ask for a picture."""
    while MEDIA_TAG.search(text):
        text = MEDIA_TAG.sub("", text)
    return text.strip()


def tags_of(sample: Sample) -> list[str]:
    return [MEDIA_TAGS[type(part)] for part in sample.media]


def _with_exchanges(sample: Sample, exchanges: Sequence[Sequence[str]]) -> Sample:
    """Return a new chat, with the sample's images and videos where its questions have their tags."""
    turns = [] if exchanges else [Turn("user", tuple(sample.media))]
    media = iter(sample.media)
    for question, answer in exchanges:
        pieces: list[Any] = MEDIA_TAG.split(question)
        pieces[1::2] = [next(media) for _ in pieces[1::2]]
        turns.append(build_turn("user", pieces, supervised=False))
        turns.append(build_turn("assistant", [answer], supervised=True))
    return Sample(tuple(turns), system_prompt=sample.system_prompt, notes=sample.notes)


def _with_clip(sample: Sample, start: float, end: float) -> Sample:
    if len(sample.videos) != 1 or not 0 <= start < end:
        raise BadSample("a `clip` is a start and a later end, for a sample with one video")

    def cut(turn: Turn) -> Turn:
        parts = tuple(replace(part, clip=(start, end)) if isinstance(part, Video) else part for part in turn.parts)
        return replace(turn, parts=parts)

    return replace(sample, turns=tuple(map(cut, sample.turns)))


def _with_texts(sample: Sample, texts: Sequence[str]) -> Sample:
    """Return the sample with new texts in its turns. It ends with the last answer that has a text."""
    all_turns = sample.all_turns
    has_too_few = sample.rejected and len(texts) < len(all_turns)
    if has_too_few or len(texts) > len(all_turns) or not all(isinstance(text, str) for text in texts):
        raise BadSample(f"a rewrite needs one text for each of the sample's turns ({len(all_turns)})")
    turns = tuple(_with_text(turn, text) for turn, text in zip(all_turns, texts, strict=False))
    if sample.rejected:
        return join_pair(replace(sample, turns=turns[:-1]), replace(sample, turns=(*turns[:-2], turns[-1])))
    return replace(sample, turns=turns).first_answers()


def _with_text(turn: Turn, text: str) -> Turn:
    """Return the turn with a new text, and with its images and videos where that text has their tags."""
    if text == turn.text:
        return turn
    media = [part for part in turn.parts if not isinstance(part, str)]
    # Only in a user's turn does a tag ask for an image. In any other it is plain text.
    asks_for_image = turn.role == "user" and MEDIA_TAGS[MediaFile] in text
    pieces: list[Any] = [text]
    if media or asks_for_image:
        pieces = MEDIA_TAG.split(text)
        if pieces[1::2] != [MEDIA_TAGS[type(part)] for part in media]:
            raise BadSample(f"a rewritten turn must keep its <image> and <video> tags, and {quoted(text, 80)} does not")
        pieces[1::2] = media
    return build_turn(turn.role, _with_masks(pieces, turn), turn.supervised)


def _with_masks(pieces: list[Any], original: Turn) -> list[Any]:
    """Mark again, in a rewritten answer, the texts that were not to be learned. Each must be there, and only once."""
    for position in original.masked_parts:
        masked_text = str(original.parts[position])
        holders = [index for index, piece in enumerate(pieces) if type(piece) is str and masked_text in piece]
        if len(holders) != 1 or pieces[holders[0]].count(masked_text) != 1:
            raise BadSample(
                f"a rewritten answer must have its part that is not learned once: {quoted(masked_text, 80)}"
            )
        (index,) = holders
        before, _, after = pieces[index].partition(masked_text)
        pieces = [*pieces[:index], before, MaskedText(masked_text), after, *pieces[index + 1 :]]
    return pieces
