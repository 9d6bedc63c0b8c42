"""The cross-entropy of the answers' tokens."""

from typing import NamedTuple

from torch import Tensor

from internvl_train.config import LossAverage
from internvl_train.data.loader.pack import Pack
from internvl_train.data.plan.loss_weights import total_weight
from internvl_train.data.tables import Table
from internvl_train.model.packed import PackedModel
from internvl_train.train.engines import Objective


class PackLoss(NamedTuple):
    # Weighted, and not yet divided by the step's denominator.
    loss_sum: Tensor  # []
    # Each target's part of it, without a gradient.
    token_losses: Tensor  # [supervised]


class SupervisedObjective(Objective):
    def __init__(self, model: PackedModel, loss_average: LossAverage) -> None:
        super().__init__()
        self.model = model
        self.loss_average = loss_average

    def denominator(self, entries: Table) -> float:
        """Return what the loss sum of these samples is divided by. The plan gives it before any of them is loaded."""
        return total_weight(entries, self.loss_average)

    def forward(self, pack: Pack) -> PackLoss:
        loss_sum, token_losses = self.model.head(self.model(pack), pack.targets, pack.weights)
        # An infinite loss can have a finite gradient. This makes it NaN, which is what engines skip a step for.
        return PackLoss(loss_sum * (1 + 0 * loss_sum.detach()), token_losses)
