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

import numpy as np
from numpy.typing import NDArray

from internvl_train.config import LossAverage
from internvl_train.data.loader.pack import Pack
from internvl_train.data.tables import Table, sums_of_runs
from internvl_train.model.packed import PackedModel
from internvl_train.train.objectives import Objective, PackLoss, Sums


class SupervisedObjective(Objective):
    """This objective trains the model to predict each target from the tokens before it."""

    model: PackedModel

    def __init__(self, model: PackedModel, loss_average: LossAverage) -> None:
        super().__init__()
        self.model = model
        self.weighting = loss_average

    def loss(self, pack: Pack) -> PackLoss:
        hidden = self.model(pack)  # [supervised, width], at the positions that predict a target
        loss_sum, token_losses = self.model.head(hidden, pack.targets, pack.weights)
        return PackLoss(loss_sum, pack.for_all_targets(token_losses))

    def sums_by_sample(self, entries: Table, terms: NDArray[np.float32]) -> Sums:
        return {"loss": sums_of_runs(terms, entries["supervised"])}
