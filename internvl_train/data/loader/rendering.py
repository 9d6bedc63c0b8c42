"""A sample as the model gets it: token ids, labels and uint8 tiles."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from internvl_train.data.index.tokenizing import ChatFormat, Encoded
from internvl_train.data.media.frames import choose_frames, frame_label
from internvl_train.data.media.images import read_image
from internvl_train.data.media.tile_grids import TileShape, tile_grid
from internvl_train.data.media.tiles import cut_tiles, recompress
from internvl_train.data.media.video import open_video
from internvl_train.data.sources.sample import File, Sample, Video
from internvl_train.errors import BadSample, RowFault


class Picture(NamedTuple):
    """An image or a frame."""

    tiles: Tensor  # [tiles, 3, size, size], uint8
    columns: int


class Rendered(NamedTuple):
    text: Encoded
    pictures: list[Picture]


@dataclass(frozen=True)
class Rendering:
    tiles_per_image: int
    # For each video.
    frames: int = 0
    timestamps: bool = False
    augment: bool = False
    # The tokens of a document's outline that are kept after its header.
    piece: range | None = None


def render(
    sample: Sample, how: Rendering, chat: ChatFormat, tile: TileShape, random: np.random.Generator | None = None
) -> Rendered:
    """Without `random`, a video's frames are evenly spaced and nothing is augmented."""
    frames: list[Picture] = []

    def sample_frames(video: Video) -> list[str]:
        with open_video(video) as clip:
            numbers = choose_frames(clip.count, how.frames, random)
            frames.extend(Picture(cut_tiles(pixels, 1, tile.size), 1) for pixels in clip.read(numbers))
            times = [clip.seconds(number) if how.timestamps else None for number in numbers]
        return [frame_label(number, seconds) for number, seconds in enumerate(times, 1)]

    def load_image(file: File) -> Picture:
        pixels = read_image(file)
        tiles = cut_tiles(pixels, how.tiles_per_image, tile.size)
        columns, _ = tile_grid(pixels.shape[1], pixels.shape[0], how.tiles_per_image, tile.size)
        return Picture(recompress(tiles, random) if how.augment and random else tiles, columns)

    if sample.videos and not how.frames:
        raise BadSample("the row has changed since it was indexed", RowFault.CHANGED)
    sample = sample.with_frame_labels(sample_frames)
    outline, media = chat.outline(sample), sample.media
    if piece := how.piece:
        media = [part for part, at in zip(media, chat.image_positions(outline), strict=True) if at in piece]
        header = chat.answer_start(outline)
        outline = Encoded(*(column[:header] + column[piece.start : piece.stop] for column in outline))
    next_frames = iter(frames)
    pictures = [load_image(part) if isinstance(part, File) else next(next_frames) for part in media]
    return Rendered(chat.fill(outline, [len(picture.tiles) * tile.tokens for picture in pictures]), pictures)
