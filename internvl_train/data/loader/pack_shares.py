"""Divides a pack among the ranks of a sequence group. Each gets a `Pack` with a run of tokens and a run of tiles.

The two runs need not belong together, since all ranks should have as many of each. So once the ViT has run, the ranks
send its features to those that have their placeholder tokens.
"""

import math
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from internvl_train.data.loader.pack import Pack, PackShare
from internvl_train.data.media.tiling import TokenGrid
from internvl_train.distributed.sequence_group import SequenceGroup


def share_of(pack: Pack, group: SequenceGroup) -> Pack:
    """Return the part of a pack that this member runs. A group of one runs all of it."""
    if group.size == 1:
        return pack
    member = group.member
    # Every member gets as many tokens, and at least one. Nothing reads those that are added at the end.
    tokens_each = math.ceil(len(pack.input_ids) / group.size)
    token_bounds = torch.arange(group.size + 1) * tokens_each
    first_token = member * tokens_each

    def own_tokens(by_token: Tensor) -> Tensor:
        own = by_token[first_token : first_token + tokens_each]
        return torch.cat([own, own.new_zeros(tokens_each - len(own), *own.shape[1:])])

    # Member n has the tiles, the image tokens and the targets from its bound up to the next.
    tile_bounds = _tile_bounds(pack, group.size)
    placeholder_bounds = torch.searchsorted(pack.image_positions, token_bounds).tolist()
    target_bounds = torch.searchsorted(pack.predicting_positions, token_bounds).tolist()
    tiles, placeholders, targets = (
        slice(*bounds[member : member + 2]) for bounds in (tile_bounds, placeholder_bounds, target_bounds)
    )
    tokens_per_tile = len(pack.image_positions) // max(1, len(pack.tiles))
    feature_bounds = [bound * tokens_per_tile for bound in tile_bounds]

    share = PackShare(
        group=group,
        whole_size=pack.size,
        features_sent=_overlaps(feature_bounds[member : member + 2], placeholder_bounds),
        features_received=_overlaps(placeholder_bounds[member : member + 2], feature_bounds),
        tiles_by_member=_lengths(tile_bounds),
        targets_by_member=_lengths(target_bounds),
    )
    # A slice would be sent to its member with all that it is cut from.
    return replace(
        pack,
        input_ids=own_tokens(pack.input_ids),
        position_ids=own_tokens(pack.position_ids),
        tiles=pack.tiles[tiles].clone(),
        image_positions=pack.image_positions[placeholders] - first_token,
        predicting_positions=pack.predicting_positions[targets] - first_token,
        targets=pack.targets[targets].clone(),
        weights=pack.weights[targets].clone(),
        # Shortcuts would leave the members with unequal runs, and gain little in long samples.
        run_positions=None,
        shared_prefix_index=None,
        origin=pack.origin._replace(tile_indices=pack.origin.tile_indices[tiles]),
        grids=tuple(frame for start, frame in _frames_by_start(pack).items() if tiles.start <= start < tiles.stop),
        share=share,
    )


def _tile_bounds(pack: Pack, members: int) -> list[int]:
    """Divide the tiles evenly. At native resolution the ViT must see a frame whole, so bounds lie between frames."""
    even_bounds = [number * len(pack.tiles) // members for number in range(members + 1)]
    if not pack.grids:
        return even_bounds
    possible = [*_frames_by_start(pack), len(pack.tiles)]
    return [min(possible, key=lambda bound: abs(bound - even)) for even in even_bounds]


def _frames_by_start(pack: Pack) -> dict[int, TokenGrid]:
    """Return a grid for each frame of the pack's pictures, by the number of its first tile."""
    frames = [TokenGrid(grid.rows, grid.columns) for grid in pack.grids for _ in grid.times]
    return dict(zip(accumulate((frame.tiles for frame in frames), initial=0), frames, strict=False))


def receive_shares(passes: list[Pack] | None, group: SequenceGroup, loader: int) -> list[Pack]:
    """Return this member's shares of a pack's passes, which only the member `loader` has loaded."""
    shares_by_member = None
    if passes is not None:
        # A process group cannot be sent, so each member puts its own in afterwards.
        members = [SequenceGroup(group.size, member) for member in range(group.size)]
        shares_by_member = [[share_of(pack, member) for pack in passes] for member in members]
    own_shares = group.scatter(shares_by_member, loader)
    return [replace(pack, share=pack.share and pack.share._replace(group=group)) for pack in own_shares]


def _lengths(bounds: list[int]) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in pairwise(bounds))


def _overlaps(own_bounds: list[int], bounds: list[int]) -> tuple[int, ...]:
    """Return how much of one range lies between each two neighbouring bounds."""
    start, stop = own_bounds
    return _lengths([min(stop, max(start, bound)) for bound in bounds])
