"""At native resolution a picture is not cut up. It keeps its shape, and is resized to a whole number of tokens.

Each vision token's square of pixels travels as a tile. It holds two frames: neighbours in a video, or an image twice.
A token has three rotary positions, for its time, its row and its column (M-RoPE).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from internvl_train.data.media.images import Pixels
from internvl_train.data.media.tiles import resize_bicubic
from internvl_train.data.media.tiling import Degrade, Picture, Tiling, TokenGrid
from internvl_train.data.tables import IntArray


@dataclass(frozen=True, kw_only=True)
class NativeResolution(Tiling):
    # The limits of a config count in squares of this many tokens a side. A video frame takes at most one of those.
    unit_side: int
    # A smaller image is enlarged to this area.
    min_pixels: int
    # A second of video lasts so many positions.
    positions_per_second: float = 0

    noun: ClassVar[str] = "vision token"
    frames_per_tile: ClassVar[int] = 2
    frames_keep_shape: ClassVar[bool] = True

    @property
    def per_unit(self) -> int:
        return self.unit_side**2

    def inseparable(self, limit: int) -> int:
        return limit * self.per_unit

    def count(self, widths: IntArray, heights: IntArray, limits: IntArray) -> IntArray:
        rows, columns = self._grids(widths, heights, limits, self.min_pixels)
        return rows * columns

    def count_frame(self, widths: IntArray, heights: IntArray) -> IntArray:
        rows, columns = self._grids(widths, heights, np.array(1), min_pixels=self.size**2)
        return rows * columns

    def _grids(
        self, widths: IntArray, heights: IntArray, limits: IntArray, min_pixels: int
    ) -> tuple[IntArray, IntArray]:
        """Return the rows and columns of tokens that are nearest to each size, within the limits of the area."""
        sides = np.stack([heights, widths]).astype(np.int64)
        areas = sides.prod(axis=0)
        max_pixels = limits.astype(np.int64) * self.per_unit * self.size**2
        least_pixels = np.minimum(min_pixels, max_pixels)
        nearest = np.round(sides / self.size)
        # The order of these operations is the stock processor's, so that they round alike.
        reduced = np.floor(sides / np.sqrt(areas / max_pixels) / self.size).clip(min=1)
        enlarged = np.ceil(sides * np.sqrt(least_pixels / areas) / self.size)
        nearest_pixels = nearest.prod(axis=0) * self.size**2
        grids = np.select([nearest_pixels > max_pixels, nearest_pixels < least_pixels], [reduced, enlarged], nearest)
        rows, columns = grids.astype(np.int64)
        return rows, columns

    def cut_image(self, pixels: Pixels, limit: int, degrade: Degrade | None = None) -> Picture:
        height, width = pixels.shape[:2]
        rows, columns = self._grids(np.array(width), np.array(height), np.array(limit), self.min_pixels)
        grid = TokenGrid(int(rows), int(columns))
        image = self._resized(pixels, grid)[None]
        if degrade:
            image = degrade(image)
        return self._picture(image.expand(self.frames_per_tile, -1, -1, -1), grid)

    def cut_frames(self, frames: Iterable[Pixels], seconds: Sequence[float], size: tuple[int, int] | None) -> Picture:
        assert size
        width, height = size
        rows, columns = self._grids(np.array(width), np.array(height), np.array(1), min_pixels=self.size**2)
        group_starts = np.array(seconds[:: self.frames_per_tile]) - seconds[0]
        # A time that is a whole position but for rounding must not fall to the one before.
        times = np.floor(np.round(group_starts * self.positions_per_second, 6)).astype(int)
        grid = TokenGrid(int(rows), int(columns), tuple(times.tolist()))
        resized = [self._resized(pixels, grid) for pixels in frames]
        resized += resized[-1:] * (-len(resized) % self.frames_per_tile)
        return self._picture(torch.stack(resized), grid)

    def _resized(self, pixels: Pixels, grid: TokenGrid) -> Tensor:  # [3, height, width]
        image = torch.from_numpy(pixels).permute(2, 0, 1)
        return resize_bicubic(image, grid.rows * self.size, grid.columns * self.size)

    def _picture(self, frames: Tensor, grid: TokenGrid) -> Picture:
        """Cut frames of the shape [frames, 3, height, width] into tiles, which are channels-last in memory."""
        squares = frames.unflatten(3, (grid.columns, -1)).unflatten(2, (grid.rows, -1))
        squares = squares.unflatten(0, (-1, self.frames_per_tile))  # [groups, frame, colour, row, y, column, x]
        channels_last = squares.permute(0, 3, 5, 4, 6, 1, 2).reshape(grid.tiles, self.size, self.size, -1)
        return Picture(channels_last.permute(0, 3, 1, 2), grid.columns, grid)

    def position_ids(self, plain: Tensor, image_positions: Tensor, grids: Sequence[TokenGrid]) -> Tensor:
        """Return [tokens, 3]. Text has the same position three times, and goes on after a picture's highest."""
        positions = plain[:, None].repeat(1, 3)
        tiles_before = 0
        for grid in grids:
            start = int(image_positions[tiles_before])
            stop = start + grid.tiles
            offsets = torch.cartesian_prod(
                torch.tensor(grid.times), torch.arange(grid.rows), torch.arange(grid.columns)
            )
            positions[start:stop] = positions[start] + offsets
            positions[stop:] += offsets.max() + 1 - grid.tiles
            tiles_before += grid.tiles
        return positions

    def some_grids(self, tiles: int) -> tuple[TokenGrid, ...]:
        squares, rest = divmod(tiles, self.per_unit)
        grids = [TokenGrid(self.unit_side, self.unit_side)] * squares
        if rest:
            grids.append(TokenGrid(1, rest))
        return tuple(grids)
