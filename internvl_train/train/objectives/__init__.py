"""An objective turns a model and a pack into a loss. It knows nothing of ranks, sharding or clipping.

`supervised.py` is the one to read first. `factory.py` builds the one that a config names.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from internvl_train.config import Weighting
from internvl_train.data.loader.pack import Pack
from internvl_train.data.plan.loss_weights import total_weight
from internvl_train.data.tables import Table
from internvl_train.model.block_model import BlockModel
from internvl_train.model.kv_cache import GenerationPass
from internvl_train.model.packed import PackedModel

# These are named numbers that add up over samples. Each is of one sample, of one source, or of a whole step.
Sums = Mapping[str, NDArray[np.float64]]


class PackLoss(NamedTuple):
    """This is one pack's weighted loss, not yet divided by the step's denominator."""

    loss_sum: Tensor  # []
    # The metrics are made from these, by the objective's `sums_by_sample`. They have no gradient.
    terms: Tensor


class StepSamples(NamedTuple):
    """This is what an objective may know of a step's samples, on all ranks, before any of them runs."""

    planned: Table
    # This loads all the packs, and adds up what a function counts in each. It leaves out samples that fail to load.
    count_loaded: Callable[[Callable[[Pack], Mapping[str, int]]], Sums]


class Objective(nn.Module):
    """An objective is the one module that an engine wraps, and it runs the model inside its `forward`.

    A call of the model from outside it would skip FSDP2's and ZeRO's hooks.
    """

    model: BlockModel
    weighting: Weighting

    def forward(self, inputs: Pack | GenerationPass) -> Any:
        """Return a pack's loss, or the next tokens' logits when the validation generates answers."""
        if isinstance(inputs, GenerationPass):
            assert isinstance(self.model, PackedModel)
            return self.model.next_token_logits(inputs)
        loss_sum, terms = self.loss(inputs)
        # An infinite loss can have a finite gradient, but engines skip a step only for a gradient that is not finite.
        # This factor is exactly 1 for a finite loss and NaN for any other, and needs no wait for the device.
        one_or_nan = 1 + 0 * loss_sum.detach()
        return PackLoss(loss_sum * one_or_nan, terms)

    def start_step(self, samples: StepSamples) -> float:
        """Return the step's denominator. By default it is the samples' total weight, which the plan gives."""
        return total_weight(samples.planned, self.weighting)

    def loss(self, pack: Pack) -> PackLoss:
        raise NotImplementedError

    def smooth_loss(self, pack: Pack) -> Tensor:
        """Return a loss that runs the same kernels, and that rounding hardly moves. The fast path is checked by it."""
        return self.loss(pack).loss_sum

    def sums_by_sample(self, entries: Table, terms: NDArray[np.float32]) -> Sums:
        """Return each sample's share in the metrics, given the `terms` of some packs end to end."""
        raise NotImplementedError

    def figures(self, sums: Sums) -> Sums:
        """Return the figures to log, by their keys in metrics.jsonl. `sums` also has the samples' `weight`."""
        return {"loss": sums["loss"] / sums["weight"]}

    def finish_step(self, sums: Sums) -> None:
        """Take note of a step that has updated the weights."""

    @property
    def running_state(self) -> dict[str, float]:
        """Return what the objective keeps from step to step. Checkpoints store it."""
        return {}

    def restore(self, running_state: Mapping[str, float]) -> None:
        """Go on from a checkpoint's `running_state`."""


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Switch to `eval()`, and back for only the modules that were training, as frozen parts never are."""
    training_modules = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True
