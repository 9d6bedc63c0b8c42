"""`Item`, the view of one sample that a step examines."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from PIL import Image

from internvl_train.curate.image_statistics import PictureStatistics, measure_picture
from internvl_train.curate.runner.parts import Part
from internvl_train.data.media.files import MediaFile
from internvl_train.data.media.images import read_image
from internvl_train.data.media.video import open_video
from internvl_train.data.sources.containers import Row
from internvl_train.data.sources.rows import parse_row
from internvl_train.data.sources.rows.messages import MaskedText, build_turn
from internvl_train.data.sources.rows.pairs import join_pair
from internvl_train.data.sources.sample import MEDIA_TAGS, Sample, Turn
from internvl_train.errors import BadSample
from internvl_train.safe_text import quoted

FRAMES_PER_VIDEO = 8

# The group makes `split` return the tags too: texts are at the even positions, and tags at the odd ones.
_MEDIA_TAG = re.compile(f"({'|'.join(MEDIA_TAGS.values())})")


@dataclass
class Item:
    """One sample as a step sees it, with the rewrites of earlier steps. What is costly is computed on first use."""

    part: Part
    # This counts from 0 within the part.
    row_index: int
    stored_row: Row
    # These are the texts of the turns, if a step has rewritten them.
    new_texts: Sequence[str] | None = None
    # An earlier phase of the same step found this out about the sample.
    context: Any = None

    @property
    def source(self) -> str:
        """The name of the sample's source."""
        return self.part.source_name

    @property
    def row(self) -> int:
        """The row's number in its file, from 1."""
        return self.part.row_number(self.row_index)

    @property
    def fields(self) -> dict[str, Any]:
        """The row as it is in the file."""
        return self.stored_row.fields

    @cached_property
    def sample(self) -> Sample:
        sample = parse_row(self.stored_row, self.part.source, self.part.root, self.part.answers)
        return sample if self.new_texts is None else _with_texts(sample, self.new_texts)

    @property
    def texts(self) -> list[str]:
        """The text of every turn, with its `<image>` and `<video>` tags. A pair's rejected answer comes last."""
        return [turn.text for turn in self.sample.all_turns]

    @cached_property
    def questions(self) -> list[str]:
        """The texts of the user's turns, without tags."""
        return [_text_without_tags(turn) for turn in self.sample.turns if turn.role == "user"]

    @cached_property
    def answers(self) -> list[str]:
        """The texts of the turns that the model learns, without tags. A pair has only its chosen one here."""
        return [_text_without_tags(turn) for turn in self.sample.turns if turn.supervised]

    @cached_property
    def has_media(self) -> bool:
        return bool(self.sample.media)

    def pictures(self) -> Iterator[Image.Image]:
        """Yield each image as the model sees it, and evenly spaced frames of each video. Every call decodes them."""
        for image_or_video in self.sample.media:
            if isinstance(image_or_video, MediaFile):
                yield Image.fromarray(read_image(image_or_video))
                continue
            with open_video(image_or_video) as clip:
                frames = clip.read(_evenly_spaced_frames(clip.count))
                yield from map(Image.fromarray, frames)

    @cached_property
    def picture_statistics(self) -> list[PictureStatistics]:
        """The size, contrast and hashes of each picture. The default steps share them, to decode it only once."""
        if not self.has_media:
            return []
        return [measure_picture(picture) for picture in self.pictures()]


def _evenly_spaced_frames(frames_in_clip: int) -> list[int]:
    """Cut a clip into equal stretches, and return the number of the middle frame of each."""
    stretches = min(FRAMES_PER_VIDEO, frames_in_clip)
    return [int((stretch + 0.5) * frames_in_clip / stretches) for stretch in range(stretches)]


def _text_without_tags(turn: Turn) -> str:
    return "".join([part for part in turn.parts if isinstance(part, str)]).strip()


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
        pieces = _MEDIA_TAG.split(text)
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
