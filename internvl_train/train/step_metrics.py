"""This computes the metrics of one step, or of one validation, by adding up all packs of all ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from internvl_train.data.loader.pack import Pack
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.data.plan.loss_weights import sample_weights
from internvl_train.data.sources.skipped import SkippedRow
from internvl_train.data.tables import Table
from internvl_train.distributed.context import DistributedContext
from internvl_train.train.objectives import Objective, Sums


@dataclass(frozen=True)
class StepMetrics:
    """These are sums over the samples that loaded on all ranks, unless a comment says otherwise."""

    # These are the objective's sums, and the samples' `weight`, which is the true denominator of the loss.
    sums: Sums
    # The objective makes these of its sums: for all samples, and for each source that had any. Both have the `loss`.
    figures: dict[str, float]
    figures_by_source: dict[str, dict[str, float]]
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
    # These are this rank's samples, and the loss that each would have alone.
    local_entries: Table  # [local samples]
    local_losses: NDArray[np.float64]  # [local samples]

    @property
    def loaded_weight(self) -> float:
        """Return the total weight of the samples that loaded."""
        return float(self.sums["weight"])

    @property
    def loss(self) -> float:
        """Return the mean loss, or zero if no sample loaded."""
        return self.figures["loss"]


@dataclass
class MetricSums:
    """This collects one rank's packs. Their losses stay on the device until `all_reduce`, so that no pack waits."""

    source_names: Sequence[str]
    objective: Objective
    flop_cost: FlopCost
    _entries: list[Table] = field(default_factory=list)
    _terms: list[Tensor] = field(default_factory=list)
    _skipped: list[SkippedRow] = field(default_factory=list)
    _tokens: int = 0
    _flops_not_run: float = 0

    def add(self, pack: Pack, terms: Tensor) -> None:
        """Count one pass, given the `terms` of its loss."""
        if not pack.is_counted_here:
            self._entries.append(pack.entries[:0])
            self._terms.append(terms[:0])
            return
        self._entries.append(pack.entries)
        self._terms.append(terms)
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
        by_sample = dict(self.objective.sums_by_sample(entries, torch.cat(self._terms).cpu().numpy()))
        by_sample["weight"] = sample_weights(entries, self.objective.weighting)
        sources = len(self.source_names)
        local_sums = [np.bincount(entries["source"], values, minlength=sources) for values in by_sample.values()]
        # Each rank fills in only its own element, so that the sum lists them all.
        seconds_by_rank = np.zeros(distributed.world_size)
        seconds_by_rank[distributed.rank] = seconds_waited

        sums = distributed.sum_by_name(
            by_source=local_sums,
            samples=len(entries),
            tokens=self._tokens,
            tiles=entries["tiles"].sum(),
            flops=self.flop_cost.of(entries).sum() - self._flops_not_run,
            skipped=len(self._skipped),
            seconds_waited=seconds_by_rank,
        )
        skipped_by_rank = distributed.gather(self._skipped) if sums["skipped"] else []
        by_source = dict(zip(by_sample, sums["by_source"], strict=True))
        totals = {name: values.sum() for name, values in by_source.items()}
        return StepMetrics(
            sums=totals,
            figures=self._figures(totals) if totals["weight"] else {"loss": 0.0},
            figures_by_source={
                source: self._figures({name: values[number] for name, values in by_source.items()})
                for number, source in enumerate(self.source_names)
                if by_source["weight"][number]
            },
            planned_weight=planned_weight,
            samples=int(sums["samples"]),
            tokens=int(sums["tokens"]),
            tiles=int(sums["tiles"]),
            flops=float(sums["flops"]),
            skipped=[row for rows in skipped_by_rank for row in rows],
            seconds_waited=float(sums["seconds_waited"].max()),
            local_entries=entries,
            local_losses=self._figures_of(by_sample)["loss"],
        )

    def _figures(self, sums: Sums) -> dict[str, float]:
        return {name: float(value) for name, value in self._figures_of(sums).items()}

    def _figures_of(self, sums: Sums) -> Sums:
        with np.errstate(invalid="ignore"):  # A step that is not finite is reported in our own words.
            return self.objective.figures(sums)
