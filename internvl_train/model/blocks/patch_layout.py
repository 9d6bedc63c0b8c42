"""Works out, on the host, in which order a native-resolution ViT runs a pack's patches, and which see one another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from internvl_kernels.attention import SampleBoundaries
from internvl_train.data.media.tiling import TokenGrid
from internvl_train.data.tables import IntArray


class PatchLayout(NamedTuple):
    """A token's patches stay together. Within a frame, the tokens are sorted by their windows."""

    # This is the index of each running token among the pack's tiles, and the other way round.
    order: Tensor  # [tokens]
    inverse_order: Tensor  # [tokens]
    # This has each running patch's row and column in its frame.
    places: Tensor  # [patches, 2]
    frames: SampleBoundaries
    windows: SampleBoundaries


def lay_out(grids: Sequence[TokenGrid], merge: int, window: int | None, device: torch.device) -> PatchLayout:
    """A token has `merge` patches a side, and a window has `window` tokens a side. With None, a frame is one window."""
    orders = []
    token_places = []
    tokens_by_window = []
    tokens_by_frame = []
    tokens_before = 0
    for grid in grids:
        order, window_sizes = _sort_by_window(grid, window or max(grid.rows, grid.columns))
        for _ in grid.times:
            orders.append(tokens_before + order)
            token_places.append(np.stack(np.divmod(order, grid.columns), axis=1))
            tokens_by_window += window_sizes
            tokens_by_frame.append(len(order))
            tokens_before += len(order)

    places_in_token = np.stack(np.divmod(np.arange(merge**2), merge), axis=1)
    places = np.concatenate(token_places)[:, None] * merge + places_in_token  # [tokens, patches of a token, 2]
    order = np.concatenate(orders)

    def on_device(numbers: np.ndarray) -> Tensor:
        return torch.from_numpy(numbers).to(device, non_blocking=True)

    def boundaries(tokens: list[int]) -> SampleBoundaries:
        lengths = tuple(count * merge**2 for count in tokens)
        return SampleBoundaries(lengths, on_device(np.cumsum([0, *lengths], dtype=np.int32)))

    return PatchLayout(
        order=on_device(order),
        inverse_order=on_device(order.argsort()),
        places=on_device(places.reshape(-1, 2)),
        frames=boundaries(tokens_by_frame),
        windows=boundaries(tokens_by_window),
    )


def _sort_by_window(grid: TokenGrid, window: int) -> tuple[IntArray, list[int]]:
    """Return one frame's tokens window by window, and the windows' sizes. Equal windows go together, as a batch."""
    rows, columns = np.divmod(np.arange(grid.rows * grid.columns), grid.columns)
    window_numbers = rows // window * grid.columns + columns // window
    sizes = np.bincount(window_numbers)
    return np.lexsort((window_numbers, sizes[window_numbers])), sorted(sizes[sizes > 0].tolist())
