"""Turns one sample into what the model gets: token ids, labels and uint8 tiles.

In come a `Sample`, and how many tiles and frames it may have. Its images and videos are decoded and cut into tiles.
Its text is tokenized into an *outline*, in which each image or frame is an empty `<img></img>`, and each of those is
then filled with the context tokens of its tiles. Training and generation both render their samples here.

Next: `pack.py` lays the rendered samples of a pack end to end.
"""

from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import NamedTuple

import numpy as np

from internvl_train.config.source import Augmentation
from internvl_train.data.index.picture_markup import PictureMarkup
from internvl_train.data.index.tokenizing import ChatFormat, TokenizedText
from internvl_train.data.media.document_augmentation import add_noise, age_page
from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.media.frames import choose_frames
from internvl_train.data.media.images import read_image
from internvl_train.data.media.motion import MotionMeter, frames_by_motion
from internvl_train.data.media.tiles import jpeg_augment
from internvl_train.data.media.tiling import Picture, Tiling, TokenGrid
from internvl_train.data.media.video import Clip, open_video
from internvl_train.data.sources.sample import Sample
from internvl_train.errors import BadSample, RowFault

# Where a model needs the times of frames that have none, they are taken to come at this rate.
_ASSUMED_FPS = 2


@dataclass(frozen=True)
class RenderSettings:
    """The settings that one sample is rendered with. In training, the plan has decided them."""

    # The most tiles that the grid of each image may have.
    tiles_per_image: int
    # How many frames each video gives, and whether their labels show their times.
    frames: int = 0
    timestamps: bool = False
    # With this, the frames lie closer together where more moves. Without, they are evenly spaced.
    motion: MotionMeter | None = None
    augment: Augmentation = False
    # For a document, the positions in its outline that are kept after its header.
    piece: range | None = None


class RenderedSample(NamedTuple):
    """A sample's tokens, and its pictures in the order in which the tokens refer to them."""

    text: TokenizedText
    pictures: list[Picture]
    # A pair's text ends in its chosen answer. The rejected one goes on from so many of that text's tokens instead.
    rejected: TokenizedText | None = None
    shared_tokens: int = 0

    @property
    def branches(self) -> list[TokenizedText]:
        return [self.text, self.rejected] if self.rejected else [self.text]

    @property
    def grids(self) -> tuple[TokenGrid, ...]:
        return tuple(picture.grid for picture in self.pictures if picture.grid)


def render(
    sample: Sample, settings: RenderSettings, chat: ChatFormat, tile: Tiling, rng: np.random.Generator | None = None
) -> RenderedSample:
    """Load the sample's pictures and tokenize it. Without `rng`, no frame is random and nothing is augmented."""
    if sample.videos and not settings.frames:
        raise BadSample("the row has changed since it was indexed", RowFault.CHANGED)

    # Videos come first, because the labels of the chosen frames are part of the text.
    sample, frames = _load_videos(chat.markup.with_own_line_breaks(sample), settings, chat.markup, tile, rng)
    outline = chat.outline(sample)
    media = sample.media
    if settings.piece is not None:
        positions = chat.image_positions(outline)
        media = [part for part, position in zip(media, positions, strict=True) if position in settings.piece]
        outline = _header_and_piece(outline, chat.answer_start(outline), settings.piece)

    remaining_frames = iter(frames)
    pictures = []
    for part in media:
        if isinstance(part, MediaFile):
            pictures.append(_load_image(part, settings, tile, rng))
        else:
            pictures.append(next(remaining_frames))
    context_tokens = [len(picture.tiles) * tile.tokens for picture in pictures]
    of_videos = {number for number, part in enumerate(media) if isinstance(part, Video)}
    text = chat.fill_images(outline, context_tokens, of_videos)
    if sample.rejected:
        return RenderedSample(text, pictures, chat.rejected_branch(sample.rejected), chat.answer_start(text) - 1)
    return RenderedSample(text, pictures)


def _load_videos(
    sample: Sample, settings: RenderSettings, markup: PictureMarkup, tile: Tiling, rng: np.random.Generator | None
) -> tuple[Sample, list[Picture]]:
    """Return the sample with each video spelled out as labelled pictures, and all those pictures."""
    pictures: list[Picture] = []

    def load_pictures_and_label(video: Video) -> list[str]:
        labels: list[str] = []
        with open_video(video) as clip:
            size = clip.frame_size() if tile.frames_keep_shape else None
            frame_numbers, spaced_seconds = _choose_frames(video, clip, settings, rng)
            frames = clip.read(frame_numbers)
            for first in range(0, len(frame_numbers), markup.frames_per_picture):
                in_picture = slice(first, first + markup.frames_per_picture)
                numbers = frame_numbers[in_picture]
                pictures.append(tile.cut_frames(islice(frames, len(numbers)), spaced_seconds[in_picture], size))
                middle = (_seconds(clip, numbers[0]) + _seconds(clip, numbers[-1])) / 2
                shows_time = settings.timestamps or markup.always_shows_times
                labels.append(markup.frame_label(len(labels) + 1, middle if shows_time else None))
        return labels

    labelled_sample = sample.with_frame_labels(load_pictures_and_label)
    return labelled_sample, pictures


def _choose_frames(
    video: Video, clip: Clip, settings: RenderSettings, rng: np.random.Generator | None
) -> tuple[list[int], list[float]]:
    """Return the frames' numbers and their times. Those of uniform frames are evenly spaced, as a server has them."""
    if settings.motion and clip.is_timed:
        numbers = frames_by_motion(clip, settings.motion.rates(video), settings.frames, rng)
        return numbers, [_seconds(clip, number) for number in numbers]
    even_seconds = np.linspace(0, _seconds(clip, clip.count), settings.frames, endpoint=False)
    return choose_frames(clip.count, settings.frames, rng), even_seconds.tolist()


def _seconds(clip: Clip, number: int) -> float:
    """Return a frame's time, as the nearest simple fraction, so that it rounds as `number / fps` does."""
    if not clip.is_timed:
        return number / _ASSUMED_FPS
    return float(Fraction(clip.seconds(number)).limit_denominator())


def _load_image(file: MediaFile, settings: RenderSettings, tile: Tiling, rng: np.random.Generator | None) -> Picture:
    pixels = read_image(file)  # [height, width, 3]
    if not settings.augment or rng is None:
        return tile.cut_image(pixels, settings.tiles_per_image)
    if settings.augment == "document":
        return tile.cut_image(age_page(pixels, rng), settings.tiles_per_image, lambda tiles: add_noise(tiles, rng))
    return tile.cut_image(pixels, settings.tiles_per_image, lambda tiles: jpeg_augment(tiles, rng))


def _header_and_piece(outline: TokenizedText, header_tokens: int, piece: range) -> TokenizedText:
    """Return a document's header, which is all that comes before its text, followed by one piece of that text."""
    ids = outline.ids[:header_tokens] + outline.ids[piece.start : piece.stop]
    labels = outline.labels[:header_tokens] + outline.labels[piece.start : piece.stop]
    return TokenizedText(ids, labels)
