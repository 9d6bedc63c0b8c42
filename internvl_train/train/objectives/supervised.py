"""The supervised objective is the weighted cross-entropy of the answers' tokens, which are called targets.

In comes one pack, from `train/step.py`. Out goes the sum of weight * cross-entropy over the pack's targets. A target's
weight depends on `train.loss_average`, and on the number n of targets in its sample:

    loss_average   one target    the whole sample
    token          1             n                  long answers dominate
    square         1 / sqrt(n)   sqrt(n)            the default, between the other two
    sample         1 / n         1                  every sample counts alike

The loader has put these weights in `pack.weights` (see `data/plan/loss_weights.py`). The sum is no mean yet. The step
divides it by the denominator, which is the total weight of all samples of the step, on all ranks. The quotients of all
packs add up to the step's mean loss, which is why gradients are summed over ranks, and not averaged.

Next: `train/engines/ddp.py` shows what becomes of the gradient.
"""

from typing import NamedTuple

from torch import Tensor

from internvl_train.config import LossAverage
from internvl_train.data.loader.pack import Pack
from internvl_train.data.plan.loss_weights import total_weight
from internvl_train.data.tables import Table
from internvl_train.model.packed import PackedModel
from internvl_train.train.objectives import Objective


class PackLoss(NamedTuple):
    """This is one pack's weighted loss, not yet divided by the step's denominator."""

    loss_sum: Tensor  # []
    # These are the terms of that sum, without a gradient. The metrics are made from them.
    token_losses: Tensor  # [supervised]


class SupervisedObjective(Objective):
    """This objective trains the model to predict each target from the tokens before it."""

    def __init__(self, model: PackedModel, loss_average: LossAverage) -> None:
        super().__init__()
        self.model = model
        self.loss_average = loss_average

    def denominator(self, entries: Table) -> float:
        """Return the total weight of these samples' targets. The plan gives it before any sample is loaded."""
        return total_weight(entries, self.loss_average)

    def loss(self, pack: Pack) -> PackLoss:
        hidden = self.model(pack)  # [supervised, width], at the positions that predict a target
        loss_sum, token_losses = self.model.head(hidden, pack.targets, pack.weights)
        # An infinite loss can have a finite gradient, but engines skip a step only for a gradient that is not finite.
        # This factor is exactly 1 for a finite loss and NaN for any other, and needs no wait for the device.
        one_or_nan = 1 + 0 * loss_sum.detach()
        return PackLoss(loss_sum * one_or_nan, token_losses)
