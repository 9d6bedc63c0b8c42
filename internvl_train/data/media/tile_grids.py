"""Chooses the grid of tiles that an image is cut into, as InternVL's dynamic tiling does. It needs only image sizes."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from internvl_train.data.tables import IntArray

# This bounds the [images, grids] arrays in memory.
_COMPARISONS_AT_ONCE = 2**20
_HEIGHT_BITS = 32
_HEIGHT_MASK = 2**_HEIGHT_BITS - 1


def tile_grid(width: int, height: int, max_tiles: int, tile_size: int = 448, overlap: int = 0) -> tuple[int, int]:
    """Return the `(columns, rows)` of at most `max_tiles` tiles whose aspect ratio is nearest to the image's.

    Neighbouring tiles share `overlap` pixels.
    """
    if min(width, height, max_tiles, tile_size) < 1:
        raise ValueError(f"all must be positive: {width=}, {height=}, {max_tiles=}, {tile_size=}")
    grids = _best_grids(np.array([width], np.int64), np.array([height], np.int64), max_tiles, tile_size, overlap)
    columns, rows = grids[0]
    return int(columns), int(rows)


def tiles_per_image(max_tiles: int, images: ArrayLike) -> IntArray:
    """Return each image's share of the tile limit, in a sample that has `images` images. It is at least one tile."""
    return np.maximum(1, max_tiles // np.maximum(1, images))


def count_tiles(
    widths: IntArray, heights: IntArray, limits: IntArray, tile_size: int, overlap: int
) -> IntArray:  # all [images]
    """Return each image's number of tiles, with the thumbnail that follows a grid of more than one."""
    grid_tiles = np.ones(len(limits), np.int64)
    for limit in np.unique(limits[limits > 1]).tolist():
        has_limit = limits == limit
        grid_tiles[has_limit] = _count_grid_tiles(widths[has_limit], heights[has_limit], limit, tile_size, overlap)
    return np.where(grid_tiles > 1, grid_tiles + 1, grid_tiles)


def _count_grid_tiles(widths: IntArray, heights: IntArray, max_tiles: int, tile_size: int, overlap: int) -> IntArray:
    # Data sets repeat their image sizes, so each distinct one is tiled once. Single integers sort faster than pairs.
    packed_sizes = (widths.astype(np.int64) << _HEIGHT_BITS) | heights
    distinct_sizes, size_of_image = np.unique(packed_sizes, return_inverse=True)
    block_count = 1 + len(distinct_sizes) * len(_candidate_grids(max_tiles)) // _COMPARISONS_AT_ONCE
    grids = [
        _best_grids(block >> _HEIGHT_BITS, block & _HEIGHT_MASK, max_tiles, tile_size, overlap)
        for block in np.array_split(distinct_sizes, block_count)
    ]
    tiles_of_size: IntArray = np.concatenate(grids).prod(axis=1)
    return tiles_of_size[size_of_image]


@cache
def _candidate_grids(max_tiles: int) -> IntArray:  # [grids, 2]
    """Return every `(columns, rows)` of at most `max_tiles` tiles, the smallest first."""
    grids = [(columns, rows) for columns in range(1, max_tiles + 1) for rows in range(1, max_tiles // columns + 1)]
    return np.array(sorted(grids, key=lambda grid: grid[0] * grid[1]))


def _best_grids(
    widths: IntArray, heights: IntArray, max_tiles: int, tile_size: int, overlap: int
) -> IntArray:  # [images, 2]
    """Return each image's grid of the nearest aspect ratio.

    Among equally near grids, the largest that the image more than half fills is taken, or else the smallest.
    """
    grids = _candidate_grids(max_tiles)
    grid_pixels = grids * (tile_size - overlap) + overlap
    grid_ratios = grid_pixels[:, 0] / grid_pixels[:, 1]
    grid_areas = grid_pixels.prod(axis=1)
    distances = np.abs((widths / heights)[:, None] - grid_ratios)  # [images, grids]
    is_nearest = distances == distances.min(axis=1, keepdims=True)
    is_half_filled = is_nearest & ((2 * widths * heights)[:, None] > grid_areas)
    # `argmax` finds the first True of each row.
    smallest = is_nearest.argmax(axis=1)
    largest_half_filled = len(grids) - 1 - is_half_filled[:, ::-1].argmax(axis=1)
    return grids[np.where(is_half_filled.any(axis=1), largest_half_filled, smallest)]
