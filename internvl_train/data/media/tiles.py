"""Cuts images into uint8 tiles, and augments them.

Tiles have the shape [tiles, 3, size, size], but are channels-last in memory, as the codecs and the resize have them.
They are made channels-first only on the device.
"""

import hashlib
from collections.abc import Iterable, Sequence
from io import BytesIO

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resize

from internvl_train.data.media.images import Pixels
from internvl_train.data.media.tile_grids import count_tiles, tile_grid
from internvl_train.data.media.tiling import Degrade, Picture, Tiling
from internvl_train.data.tables import IntArray

JPEG_QUALITIES = range(75, 101)


class TileShape(Tiling):
    """This is InternVL's dynamic tiling: an image becomes a grid of tiles and a thumbnail, and a frame one tile."""

    def count(self, widths: IntArray, heights: IntArray, limits: IntArray) -> IntArray:
        return count_tiles(widths, heights, limits, self.size, self.overlap)

    def cut_image(self, pixels: Pixels, limit: int, degrade: Degrade | None = None) -> Picture:
        tiles = cut_tiles(pixels, limit, self.size, self.overlap)
        height, width = pixels.shape[:2]
        columns, _ = tile_grid(width, height, limit, self.size, self.overlap)
        return Picture(degrade(tiles) if degrade else tiles, columns)

    def cut_frames(self, frames: Iterable[Pixels], seconds: Sequence[float], size: tuple[int, int] | None) -> Picture:
        (pixels,) = frames
        return Picture(cut_tiles(pixels, 1, self.size), columns=1)


def cut_tiles(pixels: Pixels, max_tiles: int, size: int, overlap: int = 0) -> Tensor:  # [tiles, 3, size, size], uint8
    """Return the tiles of the image's grid row by row, then a thumbnail of it if the grid has more than one."""
    image = torch.from_numpy(pixels).permute(2, 0, 1)
    _, height, width = image.shape
    columns, rows = tile_grid(width, height, max_tiles, size, overlap)
    stride = size - overlap
    resized = resize_bicubic(image, rows * stride + overlap, columns * stride + overlap)
    tops = range(0, rows * stride, stride)
    lefts = range(0, columns * stride, stride)
    tiles = [resized[:, top : top + size, left : left + size] for top in tops for left in lefts]
    if len(tiles) > 1:
        tiles.append(resize_bicubic(image, size, size))
    return join_tiles([tile[None] for tile in tiles])


def join_tiles(groups: list[Tensor]) -> Tensor:  # [tiles, 3, size, size]
    """Concatenate groups of tiles, and keep them channels-last in memory."""
    channels_last = torch.cat([tiles.permute(0, 2, 3, 1) for tiles in groups])
    return channels_last.permute(0, 3, 1, 2)


def resize_bicubic(image: Tensor, height: int, width: int) -> Tensor:
    resized: Tensor = resize(image, [height, width], InterpolationMode.BICUBIC, antialias=True)
    return resized


def jpeg_augment(tiles: Tensor, random: np.random.Generator) -> Tensor:  # [tiles, 3, size, size], uint8
    """Pass each tile through JPEG, at a quality that is drawn for that tile."""
    results = []
    for tile in tiles.permute(0, 2, 3, 1).numpy():
        quality = int(random.choice(JPEG_QUALITIES))
        jpeg = BytesIO()
        Image.fromarray(tile).save(jpeg, "JPEG", quality=quality)
        results.append(np.asarray(Image.open(jpeg)))
    return torch.from_numpy(np.stack(results)).permute(0, 3, 1, 2)


def tile_checksums(tiles: Tensor) -> list[int]:
    """Return a 63-bit hash of each tile's pixels, by which work on equal tiles is shared."""
    digests = (hashlib.sha256(tile.contiguous().numpy().data).digest() for tile in tiles.permute(0, 2, 3, 1))
    return [int.from_bytes(digest[:8]) >> 1 for digest in digests]
