"""Engines hold the weights, the gradients and the optimizer's state, and keep the ranks in agreement."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from internvl_train.distributed.context import DistributedContext
from internvl_train.distributed.devices import return_freed_memory
from internvl_train.model.packed import PackedModel
from internvl_train.model.weight_map import WeightMap


class Shard(NamedTuple):
    """The stretch of one flattened parameter that this rank updates. It may be empty."""

    start: int
    # Flat fp32 views of the engine's own memory: the master `weights`, and Adam's two moments.
    state: dict[str, Tensor]


@dataclass(frozen=True)
class EngineLayout:
    """An engine's settings, with nothing left to `auto`."""

    backend: Literal["ddp", "fsdp", "deepspeed"]
    dtype: torch.dtype
    zero_stage: int = 0
    shard_group_size: int = 1
    offload: bool = False
    # From the user's DeepSpeed JSON, by dotted key.
    deepspeed: dict[str, Any] = field(default_factory=dict)

    @property
    def shards_weights(self) -> bool:
        return self.backend == "fsdp" or self.zero_stage == 3

    @property
    def communicates_in_every_pass(self) -> bool:
        return self.backend == "fsdp" or self.zero_stage >= 2

    def __str__(self) -> str:
        detail = {"ddp": "", "fsdp": f" in groups of {self.shard_group_size}", "deepspeed": f" ZeRO-{self.zero_stage}"}
        offload = ", offloaded," if self.offload else ""
        return f"{self.backend}{detail[self.backend]}{offload} in {str(self.dtype).removeprefix('torch.')}"


class Objective(nn.Module):
    """The module that an engine wraps. It runs the model inside its `forward`."""

    model: PackedModel


class Engine(Protocol):
    """All ranks make the same calls in the same order.

    Weights and activations have the layout's precision. Master weights, gradient sums and reductions are fp32.
    Names are those of the stored tensors.
    """

    # The objective, as it must be called.
    module: Callable[..., Any]
    optimizer: torch.optim.Optimizer
    # Of the ranks that hold the same shards as this one: its number among them, and how many they are.
    replica: tuple[int, int]

    def accumulate(self, sync: bool) -> AbstractContextManager[None]:
        """Wrap one forward and backward pass in it. `sync` is for the step's last."""

    def backward(self, loss: Tensor) -> None:
        """Add the loss's gradient to the sum over all passes and ranks."""

    def no_grad(self) -> AbstractContextManager[None]:
        """Wrap one forward pass in it that has no backward pass."""

    def step(self, rescale: float) -> float:
        """Multiplies the summed gradient by `rescale`, clips it and updates. Returns its norm before clipping.

        If that is not finite, it is so on all ranks, and the gradient is dropped without an update.
        """

    def shards(self) -> dict[str, Shard]:
        """Of every trained parameter."""

    def adopt_shards(self) -> None:
        """After the shards were written to: makes the model compute with them."""

    def whole(self, name: str) -> Tensor:
        """Gathers one parameter or buffer."""

    def close(self) -> None: ...


def stored_shards(shards: dict[str, Shard], weights: WeightMap) -> dict[str, Shard]:
    """Cut the shards of joined parameters into those of their stored tensors, and leave out any padding."""
    stored = {}
    for name, shard in shards.items():
        size = len(shard.state["weights"])
        for piece in weights.pieces[name]:
            low, high = (min(size, max(0, end - shard.start)) for end in (piece.start, piece.stop))
            start = shard.start + low - piece.start if low < high else 0
            stored[piece.name] = Shard(start, {kind: flat[low:high] for kind, flat in shard.state.items()})
    return stored


def build_engine(
    layout: EngineLayout,
    objective: Objective,
    distributed: DistributedContext,
    weight_decay: float,
    max_grad_norm: float,
) -> Engine:
    """The model's weights are still in their files. An engine reads only what this rank will hold."""
    if distributed.device.type == "cpu" and (layout.shard_group_size > 1 or layout.zero_stage == 3):
        return_freed_memory()
    if layout.backend == "deepspeed":
        from internvl_train.train.engines.zero import ZeroEngine

        return ZeroEngine(layout, objective, distributed, weight_decay, max_grad_norm)
    if layout.backend == "fsdp":
        from internvl_train.train.engines.fsdp import FsdpEngine

        return FsdpEngine(layout, objective, distributed, weight_decay, max_grad_norm)
    from internvl_train.train.engines.ddp import DdpEngine

    return DdpEngine(layout, objective, distributed, weight_decay, max_grad_norm)
