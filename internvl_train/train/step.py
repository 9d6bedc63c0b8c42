"""One training step turns the packs that the plan gives it into one update of the weights.

In come this rank's packs (micro-batches), from `pack_loader.py`. Out go the step's metrics and the gradient's norm, to
`loop.py`. The step's loss is a weighted mean over the target tokens of all packs on all ranks:

    loss = sum(weight * cross_entropy) / denominator,  where denominator = sum(weight)

By default ("square" averaging), each target of a sample with n targets has the weight 1 / sqrt(n). The plan knows every
sample's n, so every rank knows the whole step's denominator before it loads anything. Each pack's loss sum is divided
by that same number, and the gradients are then summed, not averaged, over packs and ranks. The update is therefore the
same however the samples are spread over packs and ranks. The other objectives have other losses and denominators.

The loop calls `accumulate_step`, stops the run if too many samples failed to load, and then calls `update_weights`.

Next: `model/packed.py` has the forward pass, `objectives/supervised.py` the loss sum, and `engines/ddp.py` the update.
"""

from functools import partial

import torch
from torch import Tensor

from internvl_train.data.loader.pack import Pack
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.distributed.context import DistributedContext
from internvl_train.train.engines import Engine
from internvl_train.train.objectives import Objective, StepSamples
from internvl_train.train.pack_loader import PackLoader
from internvl_train.train.step_metrics import MetricSums, StepMetrics

# Ranks that share a pack must not draw the same dropout masks.
_SEEDS_PER_MEMBER = 2**20


def accumulate_step(
    step: int,
    objective: Objective,
    engine: Engine,
    loader: PackLoader,
    flop_cost: FlopCost,
    distributed: DistributedContext,
) -> StepMetrics:
    """Accumulate gradients over this rank's packs, and return the metrics of all ranks."""
    plan = loader.reader.plan
    sums = MetricSums(plan.sources, objective, flop_cost)
    samples = StepSamples(plan.step_entries(step), count_loaded=partial(loader.count_loaded, step))
    denominator = objective.start_step(samples)  # It covers all packs of all ranks.

    # A pack is one pass, unless it is too large for the device's memory and comes in several.
    for pack, is_last in loader.passes_of(step):
        terms = accumulate_gradient(engine, pack.to(distributed.device), 1 / denominator, sync=is_last)
        sums.add(pack, terms)
    return sums.all_reduce(distributed, loader.seconds_waited, planned_weight=denominator)


def update_weights(engine: Engine, metrics: StepMetrics) -> float:
    """Update the weights once, and return the gradient's norm before clipping. If that is not finite, none changed."""
    rescale = 1.0
    if metrics.skipped and metrics.samples:
        # Samples that failed to load were in the planned denominator, and must leave it. `loaded_weight` is the same
        # sum of weights over only the samples that did load, on all ranks.
        rescale = metrics.planned_weight / metrics.loaded_weight
    return engine.step(rescale)


def accumulate_gradient(engine: Engine, pack: Pack, scale: float, sync: bool) -> Tensor:
    """Run one pass forward and backward, with its loss sum times `scale`. Return the loss's `terms`.

    `sync` marks the step's last pass, after which the gradient is the sum over all ranks.
    """
    # This seeds dropout. Drop path draws from the pack's seed itself.
    member = pack.share.group.member if pack.share else 0
    torch.manual_seed(pack.origin.seed + 1 + pack.origin.pass_number + member * _SEEDS_PER_MEMBER)
    with engine.accumulate(sync):
        output = engine.module(pack)  # This calls the objective's `forward`, which runs the model.
        engine.backward(output.loss_sum * scale)
    terms: Tensor = output.terms
    return terms
