"""Drop path: each branch of each ViT block leaves out some tiles at random, and does no work for them."""

from typing import NamedTuple

import torch
from torch import Tensor

from internvl_kernels.gather import move_rows
from internvl_train.data.loader.pack import PassOrigin


class KeptTiles(NamedTuple):
    """The tiles that one branch runs."""

    # Their numbers. If none is kept this is [-1], a tile of zeros that nothing reads: every rank must run the branch.
    tiles: Tensor  # [kept]
    # For each tile, its place among those, or -1.
    places: Tensor  # [tiles]
    # A tensor, so that blocks with different rates share their compiled code.
    survival_rate: Tensor  # []


def take_kept(hidden: Tensor, kept: KeptTiles | None) -> Tensor:
    return hidden if kept is None else move_rows(hidden, kept.tiles, kept.places)


def add_branch(hidden: Tensor, branch: Tensor, kept: KeptTiles | None) -> Tensor:
    """Add a branch's output to the residual stream. `branch` has the rows that `take_kept` gave."""
    if kept is None:
        return hidden + branch
    return hidden + move_rows(branch, kept.places, kept.tiles) / kept.survival_rate


def draw_kept_tiles(origin: PassOrigin, last_rate: float, blocks: int, device: torch.device) -> list[KeptTiles]:
    """Return the tiles of each block's two branches. The rate rises from 0 in the first block to `last_rate`.

    The masks are drawn for the whole pack, on the host. So they are the same on any device and with any split.
    """
    generator = torch.Generator().manual_seed(origin.seed)
    rates = torch.linspace(0, last_rate, blocks).repeat_interleave(2).tolist()
    masks = torch.ones(len(rates), max(1, origin.tiles_in_pack))
    for mask, rate in zip(masks, rates, strict=True):
        if rate:
            mask.bernoulli_(1 - rate, generator=generator)
    # A pass without tiles runs a blank one.
    is_kept = masks[:, list(origin.tile_indices) or [0]].bool()  # [branches, tiles]

    places = torch.where(is_kept, is_kept.cumsum(dim=1) - 1, -1)
    order = is_kept.byte().argsort(dim=1, descending=True, stable=True)
    kept_first = torch.where(is_kept.gather(1, order), order, -1)
    tables = [kept_first, places, 1 - torch.tensor(rates)]
    if device.type == "cuda":  # A copy from memory that is not pinned may wait for the device.
        tables = [table.pin_memory().to(device, non_blocking=True) for table in tables]
    counts = is_kept.sum(dim=1).clamp(min=1).tolist()
    # Compiled code would take views of one table for a different input each time.
    return [
        KeptTiles(tiles[:count].clone(), branch_places.clone(), survival_rate.clone())
        for count, tiles, branch_places, survival_rate in zip(counts, *tables, strict=True)
    ]
