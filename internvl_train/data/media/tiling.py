"""A tiling says how a model family turns a picture into tokens. The index, the plan and the loader all go by it.

A *tile* is a square of pixels that becomes a fixed number of tokens. InternVL's are large, and its ViT sees each alone
(`tiles.py`). At native resolution each vision token is a tile, and the ViT sees a whole frame (`native_resolution.py`).
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from internvl_train.data.media.images import Pixels
from internvl_train.data.tables import IntArray

# It adds noise or JPEG artefacts to uint8 images of the shape [images, 3, height, width].
Degrade = Callable[[Tensor], Tensor]


class TokenGrid(NamedTuple):
    """This is the shape of a picture whose tiles belong together. They come frame by frame, and row by row."""

    rows: int
    columns: int
    # This has each frame's position in time, from 0. Frames that share their tiles count as one.
    times: tuple[int, ...] = (0,)

    @property
    def tiles(self) -> int:
        return len(self.times) * self.rows * self.columns


class Picture(NamedTuple):
    """This is what stands between one pair of image tags: an image, or one or more frames of a video."""

    # They come row by row. InternVL's are followed by a thumbnail, if there are several.
    tiles: Tensor  # [tiles, channels, size, size], uint8
    columns: int
    # This is None if the ViT sees each tile alone.
    grid: TokenGrid | None = None

    def frames(self) -> list["Picture"]:
        """Return a picture for each of the grid's times."""
        if self.grid is None:
            return [self]
        frame = TokenGrid(self.grid.rows, self.grid.columns)
        return [Picture(tiles, self.columns, frame) for tiles in self.tiles.split(frame.tiles)]


@dataclass(frozen=True)
class Tiling:
    """A tile is a square of `size` pixels a side, which takes `tokens` tokens in the LLM's input."""

    size: int
    tokens: int
    # Neighbouring tiles of an image share so many pixels.
    overlap: int = 0

    # This is what messages call a tile.
    noun: ClassVar[str] = "tile"
    # A tile holds the three colours of so many frames.
    frames_per_tile: ClassVar[int] = 1
    # If this is false, every video frame becomes one tile, and its size need not be known.
    frames_keep_shape: ClassVar[bool] = False

    @property
    def per_unit(self) -> int:
        """Return how many tiles 1 stands for in `data.max_tiles` and `data.pack_tiles`."""
        return 1

    def inseparable(self, limit: int) -> int:
        """Return about the most tiles that the ViT sees together, under this limit of an image."""
        return 1

    def count(self, widths: IntArray, heights: IntArray, limits: IntArray) -> IntArray:  # all [images]
        """Return each image's number of tiles. The limits are in the units of `data.max_tiles`."""
        raise NotImplementedError

    def count_frame(self, widths: IntArray, heights: IntArray) -> IntArray:  # all [videos]
        """Return the tiles of one frame of each video. It is called only if `frames_keep_shape`."""
        raise NotImplementedError

    def cut_image(self, pixels: Pixels, limit: int, degrade: Degrade | None = None) -> Picture:
        raise NotImplementedError

    def cut_frames(self, frames: Iterable[Pixels], seconds: Sequence[float], size: tuple[int, int] | None) -> Picture:
        """Return one picture of these frames. `size` is the video's width and height, if `frames_keep_shape`."""
        raise NotImplementedError

    def position_ids(self, plain: Tensor, image_positions: Tensor, grids: Sequence[TokenGrid]) -> Tensor:
        """Return the rotary positions of one sample's tokens, given those that they would have as text: [tokens]."""
        return plain

    def some_grids(self, tiles: int) -> tuple[TokenGrid, ...]:
        """Return the grids of made-up pictures that have so many tiles in all."""
        return ()

    def no_tiles(self) -> Tensor:
        return torch.empty(0, 3 * self.frames_per_tile, self.size, self.size, dtype=torch.uint8)

    def frame_groups(self, frames: IntArray) -> IntArray:
        """Return how many times the tiles of one frame so many frames take."""
        return (frames + self.frames_per_tile - 1) // self.frames_per_tile
