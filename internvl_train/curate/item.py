"""`Item`, the view of one sample that a step examines."""

import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from PIL import Image

from internvl_train.curate.changes import Changes, combined, with_changes
from internvl_train.curate.image_statistics import PictureStatistics, measure_picture
from internvl_train.curate.runner.parts import Part
from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.media.images import read_image
from internvl_train.data.media.video import open_video
from internvl_train.data.sources.containers import Row
from internvl_train.data.sources.rows import parse_row
from internvl_train.data.sources.sample import Sample, Turn

FRAMES_PER_VIDEO = 8
_DRAFT_THREADS = 3


@dataclass
class Item:
    """One sample as a step sees it, with the changes of earlier steps. What is costly is computed on first use."""

    part: Part
    # This counts from 0 within the part.
    row_index: int
    stored_row: Row
    # Earlier steps have made this sample of the row's own.
    changes: Changes | None = None
    # An earlier phase of the same step found this out about the sample.
    context: Any = None
    # A step has made this sample of the row's own.
    is_made: bool = False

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
        """The row as it is in the file, with any fields that steps have added."""
        if self.changes and "fields" in self.changes:
            return {**self.stored_row.fields, **self.changes["fields"]}
        return self.stored_row.fields

    @cached_property
    def sample(self) -> Sample:
        sample = parse_row(self.stored_row, self.part.source, self.part.root, self.part.answers)
        return with_changes(sample, self.changes, self.part.images_folder) if self.changes else sample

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

    @property
    def has_text(self) -> bool:
        """Whether the sample is more than its pictures, as those of a bare folder are not."""
        return bool(self.answers)

    def changed_by(self, changes: Changes) -> "Item":
        return replace(self, changes=combined(self.changes, changes))

    def with_original(self) -> list["Item"]:
        """Return this sample, followed by the row's own if steps have changed that."""
        return [self, replace(self, changes=None, is_made=False)] if self.changes else [self]

    def random(self, seed: int = 0) -> random.Random:
        """Return a generator that depends only on `seed` and on the sample, wherever its row or its folder moves."""
        files = [(file.name.rpartition("/")[2], zlib.crc32(file.content or b"")) for file in self.sample.files]
        return random.Random(ascii([seed, self.texts, files, [video.clip for video in self.sample.videos]]))

    def images(self) -> Iterator[Image.Image]:
        """Yield each image as the model sees it, without the videos. Every call decodes them."""
        return (Image.fromarray(read_image(file)) for file in self.sample.images)

    def video_frames(self) -> Iterator[Image.Image]:
        """Yield evenly spaced frames of each video."""
        return (frame for video in self.sample.videos for frame in _frames_of(video, FRAMES_PER_VIDEO))

    def pictures(self, frames_per_video: int = FRAMES_PER_VIDEO, is_draft: bool = False) -> Iterator[Image.Image]:
        """Yield each image as the model sees it, and evenly spaced frames of each video. Every call decodes them.

        A draft's frames come faster, and are only good enough to look at.
        """
        for image_or_video in self.sample.media:
            if isinstance(image_or_video, MediaFile):
                yield Image.fromarray(read_image(image_or_video))
            else:
                yield from _frames_of(image_or_video, frames_per_video, is_draft)

    @cached_property
    def picture_statistics(self) -> list[PictureStatistics]:
        """The size, contrast and hashes of each picture. The default steps share them, to decode it only once."""
        if not self.has_media:
            return []
        return [measure_picture(picture) for picture in self.pictures()]


def _frames_of(video: Video, count: int, is_draft: bool = False) -> Iterator[Image.Image]:
    with open_video(video, _DRAFT_THREADS if is_draft else 1, is_draft) as clip:
        yield from map(Image.fromarray, clip.read(evenly_spaced_frames(clip.count, count)))


def evenly_spaced_frames(frames_in_clip: int, wanted: int) -> list[int]:
    """Cut a clip into equal stretches, and return the number of the middle frame of each."""
    stretches = min(wanted, frames_in_clip)
    return [int((stretch + 0.5) * frames_in_clip / stretches) for stretch in range(stretches)]


def _text_without_tags(turn: Turn) -> str:
    return "".join([part for part in turn.parts if isinstance(part, str)]).strip()
