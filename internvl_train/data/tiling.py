"""Dynamic tiling: the grid of tiles that an image is cut into."""

from dataclasses import dataclass
from functools import cache


@cache
def _grids(max_tiles: int) -> list[tuple[int, int]]:
    grids = [(columns, rows) for columns in range(1, max_tiles + 1) for rows in range(1, max_tiles // columns + 1)]
    return sorted(grids, key=lambda grid: grid[0] * grid[1])


def tile_grid(width: int, height: int, max_tiles: int, tile_size: int = 448) -> tuple[int, int]:
    """The `(columns, rows)` of at most `max_tiles` tiles whose shape is nearest to the image's."""
    if min(width, height, max_tiles, tile_size) < 1:
        raise ValueError(f"all must be positive: {width=}, {height=}, {max_tiles=}, {tile_size=}")
    aspect = width / height
    best, best_distance = (1, 1), float("inf")
    for columns, rows in _grids(max_tiles):
        distance = abs(aspect - columns / rows)
        fills_half = 2 * width * height > columns * rows * tile_size**2
        if distance < best_distance or (distance == best_distance and fills_half):
            best, best_distance = (columns, rows), distance
    return best


def tiles_per_image(max_tiles: int, images: int) -> int:
    """A sample's images share its tile limit."""
    return max(1, max_tiles // max(1, images))


@dataclass(frozen=True)
class TileShape:
    """What one tile is to a model."""

    size: int
    tokens: int

    def count(self, width: int, height: int, max_tiles: int) -> int:
        """The image's tiles, with the thumbnail that follows a grid of more than one."""
        columns, rows = tile_grid(width, height, max_tiles, self.size)
        return 1 if columns * rows == 1 else columns * rows + 1
