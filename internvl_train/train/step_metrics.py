"""This computes the metrics of one step, or of one validation, by adding up all packs of all ranks."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from internvl_train.config import LossAverage
from internvl_train.data.loader.pack import Pack
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.data.plan.loss_weights import sample_weights
from internvl_train.data.sources.skipped import SkippedRow
from internvl_train.data.tables import Table
from internvl_train.distributed.context import DistributedContext


@dataclass(frozen=True)
class StepMetrics:
    """These are sums over the samples that loaded on all ranks, unless a comment says otherwise."""

    # Each source has its weighted loss sum, and its total weight.
    source_losses: NDArray[np.float64]  # [sources]
    source_weights: NDArray[np.float64]  # [sources]
    # This is the total weight of the samples that were planned, loaded or not.
    planned_weight: float
    samples: int
    tokens: int
    tiles: int
    flops: float
    # These rows failed to load.
    skipped: list[SkippedRow]
    # This is the time of the rank that waited longest for its packs.
    seconds_waited: float
    # These are this rank's samples, and the mean loss of each one's targets.
    local_entries: Table  # [local samples]
    local_losses: NDArray[np.float64]  # [local samples]

    @property
    def loaded_weight(self) -> float:
        """Return the total weight of the samples that loaded, which is the true denominator of the loss."""
        return float(self.source_weights.sum())

    @property
    def loss(self) -> float:
        """Return the mean loss, or zero if no sample loaded."""
        return float(self.source_losses.sum() / (self.loaded_weight or 1))

    def loss_by_source(self, names: list[str]) -> dict[str, float]:
        """Return the mean loss of each source that had a sample."""
        sums = zip(names, self.source_losses.tolist(), self.source_weights.tolist(), strict=True)
        return {name: loss_sum / weight for name, loss_sum, weight in sums if weight}


@dataclass
class MetricSums:
    """This collects one rank's packs. Their losses stay on the device until `all_reduce`, so that no pack waits."""

    num_sources: int
    loss_average: LossAverage
    flop_cost: FlopCost
    _entries: list[Table] = field(default_factory=list)
    _token_losses: list[Tensor] = field(default_factory=list)
    _skipped: list[SkippedRow] = field(default_factory=list)
    _tokens: int = 0
    _flops_not_run: float = 0

    def add(self, pack: Pack, token_losses: Tensor) -> None:
        """Count one pass, given the weighted loss of each of its targets."""
        self._entries.append(pack.entries)
        self._token_losses.append(token_losses)
        self._skipped += pack.skipped
        self._tokens += pack.size.tokens
        self._flops_not_run += self.flop_cost.per_token * pack.tokens_not_run
        if pack.stored_tiles:
            self._flops_not_run += self.flop_cost.per_stored_tile * len(pack.stored_tiles.found)

    def all_reduce(
        self, distributed: DistributedContext, seconds_waited: float, planned_weight: float = 0
    ) -> StepMetrics:
        """Return the sums over all ranks. Every rank must call this."""
        entries = np.concatenate(self._entries)
        token_losses = torch.cat(self._token_losses).cpu().numpy()  # [supervised]
        sample_of_token = np.arange(len(entries)).repeat(entries["supervised"])  # [supervised]
        losses = np.bincount(sample_of_token, weights=token_losses, minlength=len(entries))  # [samples]
        weights = sample_weights(entries, self.loss_average)  # [samples]
        # Each rank fills in only its own element, so that the sum lists them all.
        seconds_by_rank = np.zeros(distributed.world_size)
        seconds_by_rank[distributed.rank] = seconds_waited

        sums = distributed.sum_by_name(
            losses=np.bincount(entries["source"], weights=losses, minlength=self.num_sources),
            weights=np.bincount(entries["source"], weights=weights, minlength=self.num_sources),
            samples=len(entries),
            tokens=self._tokens,
            tiles=entries["tiles"].sum(),
            flops=self.flop_cost.of(entries).sum() - self._flops_not_run,
            skipped=len(self._skipped),
            seconds_waited=seconds_by_rank,
        )
        skipped_by_rank = distributed.gather(self._skipped) if sums["skipped"] else []
        return StepMetrics(
            source_losses=sums["losses"],
            source_weights=sums["weights"],
            planned_weight=planned_weight,
            samples=int(sums["samples"]),
            tokens=int(sums["tokens"]),
            tiles=int(sums["tiles"]),
            flops=float(sums["flops"]),
            skipped=[row for rows in skipped_by_rank for row in rows],
            seconds_waited=float(sums["seconds_waited"].max()),
            local_entries=entries,
            local_losses=losses / weights,
        )
