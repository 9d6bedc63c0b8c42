"""Defines the pack, which is a micro-batch: the samples of one forward pass, end to end, without padding.

In come loaded samples, each with its token ids, labels and tiles. Out goes a `Pack`, which is all that the model and
the objective get. A planned pack that is too large to run at once is built as several smaller `Pack`s, its *passes*.

A sample is one *sequence*, in which each token attends to those before it. A preference pair is two: its prompt with
the chosen answer, and then the rejected answer alone, which also attends to that prompt. So the prompt runs once.

Next: `train/step.py` runs each pack forward and backward.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from internvl_train.config import Weighting
from internvl_train.data.index.entries import ENTRY
from internvl_train.data.index.tokenizing import UNSUPERVISED
from internvl_train.data.loader.shared_prefixes import find_positions_to_run
from internvl_train.data.loader.tile_store import StoredTiles
from internvl_train.data.media.tiles import join_tiles
from internvl_train.data.media.tiling import Tiling, TokenGrid
from internvl_train.data.plan.loss_weights import token_weights
from internvl_train.data.plan.plan import PackSize
from internvl_train.data.sources.skipped import SkippedRow
from internvl_train.data.tables import Table
from internvl_train.distributed.sequence_group import SequenceGroup


def build_pack(samples: Sequence[LoadedSample], pack_format: PackFormat, origin: PassOrigin | None = None) -> Pack:
    """Lay the samples end to end. Without an `origin` they are a whole pack, with a seed of 0."""
    if samples:
        sequences = [sequence for sample in samples for sequence in sample.sequences]
        ids = torch.cat([sample.ids for sample in samples])
        labels = torch.cat([sample.labels for sample in samples])
        position_ids = torch.cat([_position_ids(sample, pack_format) for sample in samples])
    else:
        # Every rank must run the model equally often, so a blank pack is one unsupervised token.
        sequences = [SequenceShape(length=1)]
        ids = torch.tensor([pack_format.filler_token_id])
        labels = torch.tensor([UNSUPERVISED])
        position_ids = pack_format.tile.position_ids(torch.arange(1), ids[:0], ())
    lengths = tuple(sequence.length for sequence in sequences)
    borrowed = tuple(sequence.borrowed for sequence in sequences)
    cu_seqlens = _running_sums(lengths)

    no_tiles = pack_format.tile.no_tiles()
    tiles = join_tiles([no_tiles, *(picture_tiles for sample in samples for picture_tiles in sample.tiles)])
    image_positions = _image_positions(ids, pack_format)

    target_positions = (labels != UNSUPERVISED).nonzero()[:, 0]
    # A sequence's first token is never supervised, so the position before a target is in the same sequence.
    predicting_positions = target_positions - 1
    entries = np.array([sample.entry for sample in samples], ENTRY)
    # Each of a sample's n targets has the same weight: 1 / sqrt(n) by default, or else 1 or 1 / n.
    weights = token_weights(entries, pack_format.weighting).repeat(entries["supervised"])

    run_positions, shared_prefix_index = find_positions_to_run(
        lengths, ids, image_positions, predicting_positions, borrowed
    )
    key_lengths = tuple(sequence.borrowed + sequence.length for sequence in sequences)
    references = [sample.reference for sample in samples if sample.reference]
    if origin is None:
        origin = PassOrigin(seed=0, pass_number=0, tiles_in_pack=len(tiles), tile_indices=tuple(range(len(tiles))))
    return Pack(
        input_ids=ids,
        position_ids=position_ids,
        cu_seqlens=cu_seqlens,
        tiles=tiles,
        image_positions=image_positions,
        predicting_positions=predicting_positions,
        targets=labels[target_positions],
        weights=torch.from_numpy(weights).float(),
        run_positions=run_positions,
        shared_prefix_index=shared_prefix_index,
        lengths=lengths,
        entries=entries,
        origin=origin,
        grids=tuple(grid for sample in samples for grid in sample.grids),
        key_lengths=key_lengths,
        key_positions=_key_positions(sequences) if any(borrowed) else None,
        cu_seqlens_keys=_running_sums(key_lengths) if any(borrowed) else None,
        targets_by_sequence=tuple(torch.searchsorted(target_positions, cu_seqlens).diff().tolist()),
        reference_log_probs=torch.tensor(references, dtype=torch.float32).view(-1, 2),
    )


def _image_positions(ids: Tensor, pack_format: PackFormat) -> Tensor:
    return torch.isin(ids, torch.tensor(pack_format.context_ids)).nonzero()[:, 0]


def _position_ids(sample: LoadedSample, pack_format: PackFormat) -> Tensor:
    plain = torch.cat([torch.arange(borrowed, borrowed + length) for length, borrowed in sample.sequences])
    return pack_format.tile.position_ids(plain, _image_positions(sample.ids, pack_format), sample.grids)


def _running_sums(lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *lengths]).cumsum(dim=0, dtype=torch.int32)


def _key_positions(sequences: Sequence[SequenceShape]) -> Tensor:
    """Return, sequence by sequence, the positions that it attends to: those that it borrows, and then its own."""
    ranges = []
    previous_start = 0
    start = 0
    for length, borrowed in sequences:
        ranges += [torch.arange(previous_start, previous_start + borrowed), torch.arange(start, start + length)]
        previous_start = start
        start += length
    return torch.cat(ranges)


@dataclass(frozen=True)
class Pack:
    """The tensors of one forward pass. `build_pack` makes every one, also for trials and benchmarks."""

    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens], from 0 in each sample, or [tokens, 3] under M-RoPE
    cu_seqlens: Tensor  # [sequences + 1], int32
    tiles: Tensor  # [tiles, channels, size, size], uint8
    # Where the ViT's outputs go among the tokens.
    image_positions: Tensor  # [tiles * tokens per tile]
    # For each supervised token: the position just before it, which predicts it, its id, and its weight in the loss.
    predicting_positions: Tensor  # [supervised]
    targets: Tensor  # [supervised]
    weights: Tensor  # [supervised], fp32
    # The positions that the LLM must run, and for each position the index of the one among those that stands for it.
    # Both are None if it runs them all. See `shared_prefixes.py`.
    run_positions: Tensor | None  # [tokens that are run]
    shared_prefix_index: Tensor | None  # [tokens]
    # In a pack of pairs, these are the positions that the sequences attend to, end to end, and their bounds.
    key_positions: Tensor | None  # [sum of key_lengths]
    cu_seqlens_keys: Tensor | None  # [sequences + 1], int32
    # What the stage's starting model gives each pair's chosen and rejected answer, once that is known.
    reference_log_probs: Tensor  # [pairs, 2], fp32

    # The fields below stay on the host.
    # How many tokens each sequence has, how many it attends to, and how many of them are targets.
    lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    targets_by_sequence: tuple[int, ...]
    # The plan's record of each sample that was loaded. A blank pack, which only keeps a rank in step, has none.
    entries: Table
    origin: PassOrigin
    # At native resolution, these say which tiles make up each picture.
    grids: tuple[TokenGrid, ...]
    # The samples that were planned for the pack, and failed to load.
    skipped: Sequence[SkippedRow] = ()
    # With a store of a frozen ViT's outputs: which tiles it has, and their outputs as bytes, which go to the device.
    stored_tiles: StoredTiles | None = None
    stored_outputs: Tensor | None = None  # [found, bytes per tile], uint8
    # Under sequence parallelism, the tokens, the tiles and the targets are only this rank's. The rest is of the whole.
    share: PackShare | None = None

    @property
    def samples(self) -> int:
        return len(self.entries)

    @property
    def size(self) -> PackSize:
        """Return what the pack holds. The filler token of a blank pack does not count."""
        if self.share:
            return self.share.whole_size
        tokens = len(self.input_ids) if self.samples else 0
        return PackSize(tokens, tiles=len(self.tiles), supervised=len(self.targets))

    @property
    def is_counted_here(self) -> bool:
        """Of the ranks that share a pack, only the first adds it to the metrics."""
        return not (self.share and self.share.group.member)

    def for_all_targets(self, values: Tensor) -> Tensor:
        """Given a value for each of `targets`, return those of the whole pack. Only this rank's have a gradient."""
        return self.share.group.join(values, self.share.targets_by_member) if self.share else values

    def for_all_tiles(self, values: Tensor) -> Tensor:
        """Do the same for a value for each of `tiles`."""
        return self.share.group.join(values, self.share.tiles_by_member) if self.share else values

    @property
    def tokens_not_run(self) -> int:
        """Count the tokens that the LLM can leave out."""
        return 0 if self.run_positions is None else len(self.input_ids) - len(self.run_positions)

    def pin_memory(self) -> Self:
        """Return the pack in pinned memory. torch's DataLoader calls this."""
        return self.map_tensors(Tensor.pin_memory)

    def to(self, device: torch.device) -> Self:
        """Return the pack on the device.

        The host runs ahead of a GPU, so the copy goes on a second stream, beside the work on the pack before.
        """
        if device.type != "cuda":
            return self.map_tensors(lambda tensor: tensor.to(device))
        copy_stream = _copy_stream(device)
        compute_stream = torch.cuda.current_stream(device)

        def copy(tensor: Tensor) -> Tensor:
            on_device = tensor.to(device, non_blocking=True)
            # Without this, the next pack could be given the tensor's memory too early.
            on_device.record_stream(compute_stream)
            return on_device

        with torch.cuda.stream(copy_stream):
            pack = self.map_tensors(copy)
        compute_stream.wait_stream(copy_stream)
        return pack

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        tensors: dict[str, Any] = {
            name: function(value) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, **tensors)


class PackShare(NamedTuple):
    """Where one rank's part of a pack lies among the others'. See `pack_shares.py`. Each tuple is by member."""

    group: SequenceGroup
    whole_size: PackSize
    # These count the image tokens whose features this rank computes for a member, and gets from one.
    features_sent: tuple[int, ...]
    features_received: tuple[int, ...]
    tiles_by_member: tuple[int, ...]
    targets_by_member: tuple[int, ...]


class SequenceShape(NamedTuple):
    length: int
    # It goes on from so many of the first tokens of the sequence before it.
    borrowed: int = 0


class LoadedSample(NamedTuple):
    """One sample as tensors, ready to go into a pack."""

    # Its record in the plan, an `ENTRY`.
    entry: np.void
    ids: Tensor  # [tokens]
    labels: Tensor  # [tokens], UNSUPERVISED where a token is no target
    tiles: list[Tensor]  # for each picture [tiles, channels, size, size], uint8
    # A pair's ids and labels end in its rejected answer, which has this shape.
    rejected: SequenceShape | None = None
    # These are the reference's log-probabilities of its two answers.
    reference: tuple[float, float] | None = None
    grids: tuple[TokenGrid, ...] = ()

    @property
    def sequences(self) -> list[SequenceShape]:
        if self.rejected is None:
            return [SequenceShape(len(self.ids))]
        return [SequenceShape(len(self.ids) - self.rejected.length), self.rejected]


class PackFormat(NamedTuple):
    """What all packs of a stage have in common."""

    tile: Tiling
    # The ViT's outputs take the places of these tokens.
    context_ids: tuple[int, ...]
    # Any other token will do. A pack without samples is made of it.
    filler_token_id: int
    weighting: Weighting
    has_pairs: bool = False


class PassOrigin(NamedTuple):
    """Where a pass lies in the pack that was planned, so that splitting a pack changes none of its random choices."""

    seed: int
    pass_number: int
    # How many tiles the whole pack has, and the indices of this pass's tiles among them.
    tiles_in_pack: int
    tile_indices: tuple[int, ...]
    # That pack's position in its step, and the numbers of this pass's samples in it.
    slot: int = 0
    sample_numbers: tuple[int, ...] = ()


def build_passes(
    samples: Mapping[int, LoadedSample],
    samples_by_pass: Sequence[Sequence[int]],
    pack_format: PackFormat,
    seed: int,
    slot: int = 0,
) -> list[Pack]:
    """Build a `Pack` for each list of sample numbers. A number that `samples` lacks failed to load, and is left out."""
    tiles_by_sample = {}
    tile_count = 0
    for number, sample in samples.items():
        tiles_by_sample[number] = range(tile_count, tile_count + sample.entry["tiles"])
        tile_count += len(tiles_by_sample[number])

    passes = []
    for pass_number, planned_numbers in enumerate(samples_by_pass):
        numbers = [number for number in planned_numbers if number in samples]
        tiles_of_pass = tuple(tile for number in numbers for tile in tiles_by_sample[number])
        origin = PassOrigin(seed, pass_number, tile_count, tiles_of_pass, slot, tuple(numbers))
        passes.append(build_pack([samples[number] for number in numbers], pack_format, origin))
    return passes


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
