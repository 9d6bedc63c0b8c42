"""One training step."""

import torch
from torch import Tensor

from internvl_train.data.loader.pack import Pack
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.distributed.context import DistributedContext
from internvl_train.train.engines import Engine
from internvl_train.train.metrics import MetricSums, StepMetrics
from internvl_train.train.objectives.supervised import SupervisedObjective
from internvl_train.train.pack_loader import PackLoader


def train_step(
    step: int,
    objective: SupervisedObjective,
    engine: Engine,
    loader: PackLoader,
    cost: FlopCost,
    distributed: DistributedContext,
) -> tuple[StepMetrics, float]:
    """Accumulate gradients over this rank's packs (micro-batches), then update the weights once.

    Return the step's metrics, and the gradient's norm before clipping.
    """
    plan = loader.reader.plan
    sums = MetricSums(len(plan.sources), objective.loss_average, cost)
    denominator = objective.denominator(plan.step_entries(step))  # Over all ranks and packs.
    for pack, is_last in loader.passes_of(step):
        token_losses = accumulate_gradient(engine, pack.to(distributed.device), 1 / denominator, sync=is_last)
        sums.add(pack, token_losses)
    metrics = sums.all_reduce(distributed, loader.seconds_waited)
    # Samples that failed to load were in the planned denominator, and must leave it.
    rescale = denominator / metrics.loaded_weight if metrics.skipped and metrics.samples else 1
    return metrics, engine.step(rescale)


def accumulate_gradient(engine: Engine, pack: Pack, scale: float, sync: bool) -> Tensor:
    """Run one pass forward and backward, with its loss times `scale`. Return each target's loss, unscaled."""
    # For dropout. Drop path draws from the pack's seed itself.
    torch.manual_seed(pack.origin.seed + 1 + pack.origin.pass_number)
    with engine.accumulate(sync):
        output = engine.module(pack)
        engine.backward(output.loss_sum * scale)
    token_losses: Tensor = output.token_losses
    return token_losses
