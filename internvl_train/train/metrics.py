"""The figures of one step, or of one validation."""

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
    """Sums over all ranks, unless a comment says otherwise."""

    # The weighted loss sum and the weight of each source.
    source_losses: NDArray[np.float64]
    source_weights: NDArray[np.float64]
    samples: int
    tokens: int
    tiles: int
    flops: float
    skipped: list[SkippedRow]
    # Of the rank that waited longest for its packs.
    seconds_waited: float
    # This rank's samples, and the mean loss of each one's tokens.
    local_entries: Table
    local_losses: NDArray[np.float64]

    @property
    def loaded_weight(self) -> float:
        return float(self.source_weights.sum())

    @property
    def loss(self) -> float:
        """Return the mean loss, or zero if no sample loaded."""
        return float(self.source_losses.sum() / (self.loaded_weight or 1))

    def loss_by_source(self, names: list[str]) -> dict[str, float]:
        sums = zip(names, self.source_losses.tolist(), self.source_weights.tolist(), strict=True)
        return {name: loss / weight for name, loss, weight in sums if weight}


@dataclass
class MetricSums:
    """Collects this rank's packs. Their losses stay on the device until `all_reduce`, so that no pack waits."""

    sources: int
    loss_average: LossAverage
    cost: FlopCost
    _entries: list[Table] = field(default_factory=list)
    _token_losses: list[Tensor] = field(default_factory=list)
    _skipped: list[SkippedRow] = field(default_factory=list)
    _tokens: int = 0
    _tokens_not_run: int = 0

    def add(self, pack: Pack, token_losses: Tensor) -> None:
        self._entries.append(pack.entries)
        self._token_losses.append(token_losses)
        self._skipped += pack.skipped
        self._tokens += pack.size.tokens
        self._tokens_not_run += pack.tokens_not_run

    def all_reduce(self, distributed: DistributedContext, seconds_waited: float) -> StepMetrics:
        entries = np.concatenate(self._entries)
        sample_of_token = np.arange(len(entries)).repeat(entries["supervised"])
        losses = np.bincount(sample_of_token, torch.cat(self._token_losses).cpu().numpy(), len(entries))
        weights = sample_weights(entries, self.loss_average)
        sums = distributed.sum_by_name(
            losses=np.bincount(entries["source"], losses, self.sources),
            weights=np.bincount(entries["source"], weights, self.sources),
            samples=len(entries),
            tokens=self._tokens,
            tiles=entries["tiles"].sum(),
            flops=self.cost.of(entries).sum() - self.cost.per_token * self._tokens_not_run,
            skipped=len(self._skipped),
            # Each rank fills in its own place, so that the sum lists them all.
            seconds_waited=seconds_waited * (np.arange(distributed.world_size) == distributed.rank),
        )
        skipped_by_rank = distributed.gather(self._skipped) if sums["skipped"] else []
        return StepMetrics(
            source_losses=sums["losses"],
            source_weights=sums["weights"],
            samples=int(sums["samples"]),
            tokens=int(sums["tokens"]),
            tiles=int(sums["tiles"]),
            flops=float(sums["flops"]),
            skipped=[skip for of_rank in skipped_by_rank for skip in of_rank],
            seconds_waited=float(sums["seconds_waited"].max()),
            local_entries=entries,
            local_losses=losses / weights,
        )
