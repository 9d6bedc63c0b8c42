"""This is what the step, the checkpoints and the saving of the model may ask of any engine."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from internvl_train.train.engines.shards import Shard


class Engine(Protocol):
    """An engine sums gradients and updates the weights. All ranks make the same calls in the same order.

    Weights and activations have the layout's precision. Master weights, gradient sums and reductions are fp32.
    Tensors go by the names that they have in files, which differ from those in memory (see `WeightMap`).
    """

    # This is the objective, as it must be called: an engine may have wrapped it.
    module: Callable[..., Any]
    optimizer: torch.optim.Optimizer
    # Ranks that hold the same shards are replicas. These say which of them this rank is, and how many there are.
    replica_rank: int
    num_replicas: int

    def accumulate(self, sync: bool) -> AbstractContextManager[None]:
        """Return the context for one forward and backward pass. `sync` marks the step's last pass."""

    def backward(self, loss: Tensor) -> None:
        """Add the loss's gradient to the sum over all passes and ranks. Nothing is averaged."""

    def no_grad(self) -> AbstractContextManager[None]:
        """Return the context for one forward pass that has no backward pass."""

    def step(self, rescale: float) -> float:
        """Multiply the summed gradient by `rescale`, clip it and update the weights. Return its norm before clipping.

        If that is not finite, it is so on all ranks, and the gradient is dropped without an update.
        """

    def shards(self) -> dict[str, Shard]:
        """Return this rank's shard of every trained tensor."""

    def apply_master_weights(self) -> None:
        """Make the model compute with the master weights in the shards, after those were written to."""

    def gather_tensor(self, name: str) -> Tensor:
        """Return one whole parameter or buffer, on the device."""

    def close(self) -> None:
        """Release the engine's state and hooks, so that another stage can follow in this process."""
