"""Turns one sample into what the model gets: token ids, labels and uint8 tiles.

In come a `Sample`, and how many tiles and frames it may have. Its images and videos are decoded and cut into tiles.
Its text is tokenized into an *outline*, in which each image or frame is an empty `<img></img>`, and each of those is
then filled with the context tokens of its tiles. Training and generation both render their samples here.

Next: `pack.py` lays the rendered samples of a pack end to end.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from internvl_train.config.source import Augmentation
from internvl_train.data.index.tokenizing import ChatFormat, TokenizedText
from internvl_train.data.media.document_augmentation import add_noise, age_page
from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.media.frames import choose_frames, frame_label
from internvl_train.data.media.images import read_image
from internvl_train.data.media.motion import MotionMeter, frames_by_motion
from internvl_train.data.media.tile_grids import TileShape, tile_grid
from internvl_train.data.media.tiles import cut_tiles, jpeg_augment
from internvl_train.data.media.video import open_video
from internvl_train.data.sources.sample import Sample
from internvl_train.errors import BadSample, RowFault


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


class Picture(NamedTuple):
    """An image or a video frame, cut into tiles."""

    # The grid comes row by row. A thumbnail follows if it has more than one tile.
    tiles: Tensor  # [tiles, 3, size, size], uint8
    columns: int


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


def render(
    sample: Sample, settings: RenderSettings, chat: ChatFormat, tile: TileShape, rng: np.random.Generator | None = None
) -> RenderedSample:
    """Load the sample's pictures and tokenize it. Without `rng`, no frame is random and nothing is augmented."""
    if sample.videos and not settings.frames:
        raise BadSample("the row has changed since it was indexed", RowFault.CHANGED)

    # Videos come first, because the labels of the chosen frames are part of the text.
    sample, frames = _load_videos(sample, settings, tile, rng)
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
    text = chat.fill_images(outline, context_tokens)
    if sample.rejected:
        return RenderedSample(text, pictures, chat.rejected_branch(sample.rejected), chat.answer_start(text) - 1)
    return RenderedSample(text, pictures)


def _load_videos(
    sample: Sample, settings: RenderSettings, tile: TileShape, rng: np.random.Generator | None
) -> tuple[Sample, list[Picture]]:
    """Return the sample with each video spelled out as labelled frames, and all those frames, of one tile each."""
    frames: list[Picture] = []

    def load_frames_and_label(video: Video) -> list[str]:
        with open_video(video) as clip:
            if settings.motion and clip.is_timed:
                frame_numbers = frames_by_motion(clip, settings.motion.rates(video), settings.frames, rng)
            else:
                frame_numbers = choose_frames(clip.count, settings.frames, rng)
            for pixels in clip.read(frame_numbers):
                frames.append(Picture(cut_tiles(pixels, 1, tile.size), columns=1))
            times = [clip.seconds(number) if settings.timestamps else None for number in frame_numbers]
        return [frame_label(number, seconds) for number, seconds in enumerate(times, 1)]

    labelled_sample = sample.with_frame_labels(load_frames_and_label)
    return labelled_sample, frames


def _load_image(file: MediaFile, settings: RenderSettings, tile: TileShape, rng: np.random.Generator | None) -> Picture:
    pixels = read_image(file)  # [height, width, 3]
    if settings.augment == "document" and rng is not None:
        pixels = age_page(pixels, rng)
    tiles = cut_tiles(pixels, settings.tiles_per_image, tile.size, tile.overlap)
    height, width = pixels.shape[:2]
    columns, _ = tile_grid(width, height, settings.tiles_per_image, tile.size, tile.overlap)
    if settings.augment and rng is not None:
        tiles = add_noise(tiles, rng) if settings.augment == "document" else jpeg_augment(tiles, rng)
    return Picture(tiles, columns)


def _header_and_piece(outline: TokenizedText, header_tokens: int, piece: range) -> TokenizedText:
    """Return a document's header, which is all that comes before its text, followed by one piece of that text."""
    ids = outline.ids[:header_tokens] + outline.ids[piece.start : piece.stop]
    labels = outline.labels[:header_tokens] + outline.labels[piece.start : piece.stop]
    return TokenizedText(ids, labels)
