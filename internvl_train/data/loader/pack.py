"""A pack is a micro-batch: the samples of one forward pass, end to end, without padding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from internvl_train.config import LossAverage
from internvl_train.data.index.entries import ENTRY
from internvl_train.data.index.tokenizing import UNSUPERVISED
from internvl_train.data.loader.shared_prefixes import find_shortcuts
from internvl_train.data.media.tile_grids import TileShape
from internvl_train.data.media.tiles import join_tiles
from internvl_train.data.plan.loss_weights import token_weights
from internvl_train.data.plan.plan import PackSize
from internvl_train.data.sources.skipped import SkippedRow
from internvl_train.data.tables import Table


class PackFormat(NamedTuple):
    """What all packs of a stage have in common."""

    tile: TileShape
    image_token_id: int
    # Any other token. A pack without samples is made of it.
    filler_token_id: int
    loss_average: LossAverage


class LoadedSample(NamedTuple):
    entry: np.void
    ids: Tensor  # [tokens]
    labels: Tensor  # [tokens], UNSUPERVISED where a token is no target
    tiles: list[Tensor]  # each [tiles, 3, size, size], uint8


class PassOrigin(NamedTuple):
    """Where a pass lies in the pack that was planned, so that splitting a pack changes none of its random choices."""

    seed: int
    pass_number: int
    # How many tiles the whole pack has, and the places of this pass's tiles among them.
    whole_tiles: int
    tile_places: tuple[int, ...]


@dataclass(frozen=True)
class Pack:
    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens], from 0 in each sample
    cu_seqlens: Tensor  # [samples + 1], int32
    tiles: Tensor  # [tiles, 3, size, size], uint8
    image_positions: Tensor  # [tiles * tokens per tile]
    predicting_positions: Tensor  # [supervised], each just before its target
    targets: Tensor  # [supervised]
    weights: Tensor  # [supervised], fp32
    # The positions that the LLM must run, and the one among those that stands for each position. See `shortcuts`.
    run_positions: Tensor | None  # [rows]
    shared_prefix_index: Tensor | None  # [tokens]

    # The rest stays on the host.
    lengths: tuple[int, ...]
    # The samples that were loaded. A blank pack, which only keeps a rank in step, has none.
    entries: Table
    origin: PassOrigin
    skipped: Sequence[SkippedRow] = ()

    @property
    def samples(self) -> int:
        return len(self.entries)

    @property
    def size(self) -> PackSize:
        return PackSize(len(self.input_ids) if self.samples else 0, len(self.tiles), len(self.targets))

    @property
    def tokens_not_run(self) -> int:
        return 0 if self.run_positions is None else len(self.input_ids) - len(self.run_positions)

    def pin_memory(self) -> Self:
        """torch's DataLoader calls this."""
        return self._with_tensors(Tensor.pin_memory)

    def to(self, device: torch.device) -> Self:
        """On a GPU the tensors are copied beside the work on the pack before, which the host is ahead of."""
        if device.type != "cuda":
            return self._with_tensors(lambda tensor: tensor.to(device))
        copying = _copying_stream(device)
        computing = torch.cuda.current_stream(device)

        def copy(tensor: Tensor) -> Tensor:
            on_device = tensor.to(device, non_blocking=True)
            on_device.record_stream(computing)  # Or the next pack could be given its memory too early.
            return on_device

        with torch.cuda.stream(copying):
            pack = self._with_tensors(copy)
        computing.wait_stream(copying)
        return pack

    def _with_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {
            name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, **changed)


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def build_pack(samples: Sequence[LoadedSample], pack_format: PackFormat, origin: PassOrigin | None = None) -> Pack:
    """Lay the samples end to end. Without an `origin` they are a whole pack, with a seed of 0."""
    entries = np.array([sample.entry for sample in samples], ENTRY)
    # Every rank must run the model equally often, so a blank pack is one unsupervised token.
    ids_by_sample = [sample.ids for sample in samples] or [torch.tensor([pack_format.filler_token_id])]
    lengths = tuple(map(len, ids_by_sample))
    ids = torch.cat(ids_by_sample)
    labels = torch.cat([sample.labels for sample in samples] or [torch.tensor([UNSUPERVISED])])
    no_tiles = torch.empty(0, 3, pack_format.tile.size, pack_format.tile.size, dtype=torch.uint8)
    tiles = join_tiles([no_tiles, *(group for sample in samples for group in sample.tiles)])
    image_positions = (ids == pack_format.image_token_id).nonzero()[:, 0]
    # A sample's first token is never supervised, so the position before a target is in the same sample.
    target_positions = (labels != UNSUPERVISED).nonzero()[:, 0]
    weights = token_weights(entries, pack_format.loss_average).repeat(entries["supervised"])
    run_positions, shared_prefix_index = find_shortcuts(lengths, ids, image_positions, target_positions - 1)
    return Pack(
        input_ids=ids,
        position_ids=torch.cat([torch.arange(length) for length in lengths]),
        cu_seqlens=torch.tensor([0, *lengths]).cumsum(dim=0, dtype=torch.int32),
        tiles=tiles,
        image_positions=image_positions,
        predicting_positions=target_positions - 1,
        targets=labels[target_positions],
        weights=torch.from_numpy(weights).float(),
        run_positions=run_positions,
        shared_prefix_index=shared_prefix_index,
        lengths=lengths,
        entries=entries,
        origin=origin or PassOrigin(0, 0, len(tiles), tuple(range(len(tiles)))),
    )


def build_passes(
    samples: Mapping[int, LoadedSample], groups: Sequence[Sequence[int]], pack_format: PackFormat, seed: int
) -> list[Pack]:
    """Build a pack for each group of sample numbers. A number that `samples` lacks failed to load, and is left out."""
    tile_places = {}
    whole_tiles = 0
    for number, sample in samples.items():
        tile_places[number] = range(whole_tiles, whole_tiles + sample.entry["tiles"])
        whole_tiles += len(tile_places[number])
    passes = []
    for pass_number, group in enumerate(groups):
        loaded = [number for number in group if number in samples]
        places = tuple(place for number in loaded for place in tile_places[number])
        origin = PassOrigin(seed, pass_number, whole_tiles, places)
        passes.append(build_pack([samples[number] for number in loaded], pack_format, origin))
    return passes
