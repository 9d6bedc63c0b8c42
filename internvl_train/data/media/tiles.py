"""Cuts images into uint8 tiles, and augments them.

In memory a pixel's colours stay together, as the codecs and the resize have them. The device separates them.
"""

from io import BytesIO

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resize

from internvl_train.data.media.images import Pixels
from internvl_train.data.media.tile_grids import tile_grid

JPEG_QUALITIES = range(75, 101)


def cut_tiles(pixels: Pixels, max_tiles: int, size: int) -> Tensor:  # [tiles, 3, size, size], uint8
    """The grid row by row, then a thumbnail of the whole image if the grid has more than one tile."""
    image = torch.from_numpy(pixels).permute(2, 0, 1)
    columns, rows = tile_grid(image.shape[2], image.shape[1], max_tiles, size)
    grid = _resize(image, rows * size, columns * size)
    tiles = [tile for row in grid.split(size, dim=1) for tile in row.split(size, dim=2)]
    if len(tiles) > 1:
        tiles.append(_resize(image, size, size))
    return join_tiles([tile[None] for tile in tiles])


def join_tiles(groups: list[Tensor]) -> Tensor:
    return torch.cat([tiles.permute(0, 2, 3, 1) for tiles in groups]).permute(0, 3, 1, 2)


def _resize(image: Tensor, height: int, width: int) -> Tensor:
    resized: Tensor = resize(image, [height, width], InterpolationMode.BICUBIC, antialias=True)
    return resized


def recompress(tiles: Tensor, random: np.random.Generator) -> Tensor:
    """Passes each tile through JPEG at a quality of its own."""
    results = []
    for tile in tiles.permute(0, 2, 3, 1).numpy():
        file = BytesIO()
        Image.fromarray(tile).save(file, "JPEG", quality=int(random.choice(JPEG_QUALITIES)))
        results.append(np.asarray(Image.open(file)))
    return torch.from_numpy(np.stack(results)).permute(0, 3, 1, 2)
