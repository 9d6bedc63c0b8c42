"""Dynamic tiling: the grid of tiles that an image is cut into."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from internvl_train.data.tables import IntArray

_COMPARISONS_AT_ONCE = 2**20


@cache
def _grids(max_tiles: int) -> IntArray:  # [grids, 2], the smallest first
    grids = [(columns, rows) for columns in range(1, max_tiles + 1) for rows in range(1, max_tiles // columns + 1)]
    return np.array(sorted(grids, key=lambda grid: grid[0] * grid[1]))


def _best_grids(widths: IntArray, heights: IntArray, max_tiles: int, tile_size: int) -> IntArray:  # [images, 2]
    """Of the grids nearest in shape, the largest that the image half fills, or else the smallest."""
    grids = _grids(max_tiles)
    distances = np.abs((widths / heights)[:, None] - grids[:, 0] / grids[:, 1])
    nearest = distances == distances.min(axis=1, keepdims=True)
    filled = nearest & ((2 * widths * heights)[:, None] > grids.prod(axis=1) * tile_size**2)
    return grids[np.where(filled.any(axis=1), len(grids) - 1 - filled[:, ::-1].argmax(axis=1), nearest.argmax(axis=1))]


def tile_grid(width: int, height: int, max_tiles: int, tile_size: int = 448) -> tuple[int, int]:
    """The `(columns, rows)` of at most `max_tiles` tiles whose shape is nearest to the image's."""
    if min(width, height, max_tiles, tile_size) < 1:
        raise ValueError(f"all must be positive: {width=}, {height=}, {max_tiles=}, {tile_size=}")
    ((columns, rows),) = _best_grids(np.array([width], np.int64), np.array([height], np.int64), max_tiles, tile_size)
    return int(columns), int(rows)


def tiles_per_image(max_tiles: int, images: ArrayLike) -> IntArray:
    """A sample's images share its tile limit."""
    return np.maximum(1, max_tiles // np.maximum(1, images))


@dataclass(frozen=True)
class TileShape:
    """What one tile is to a model."""

    size: int
    tokens: int

    def count(self, widths: IntArray, heights: IntArray, limits: IntArray) -> IntArray:
        """Each image's tiles, with the thumbnail that follows a grid of more than one."""
        tiles = np.ones(len(limits), np.int64)
        for limit in np.unique(limits[limits > 1]).tolist():
            own = limits == limit
            # Data sets repeat their image sizes, so each distinct one is tiled once.
            sizes, size_of_image = np.unique(widths[own].astype(np.int64) << 32 | heights[own], return_inverse=True)
            blocks = np.array_split(sizes, 1 + len(sizes) * len(_grids(limit)) // _COMPARISONS_AT_ONCE)
            grids = np.concatenate([_best_grids(block >> 32, block & 2**32 - 1, limit, self.size) for block in blocks])
            tiles[own] = grids.prod(axis=1)[size_of_image]
        return tiles + (tiles > 1)
