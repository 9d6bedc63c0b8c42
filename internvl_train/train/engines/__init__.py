"""Engines hold the weights, the gradients and the optimizer's state, and keep the ranks in agreement."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from internvl_train.data.loader import Pack
from internvl_train.devices import return_freed_memory
from internvl_train.model.packed import PackedModel
from internvl_train.train.world import World


class Shard(NamedTuple):
    """The stretch of one flattened parameter that this rank updates. It may be empty."""

    start: int
    # Flat fp32 views of the engine's own memory: the master `weights`, and Adam's two moments.
    state: dict[str, Tensor]


@dataclass(frozen=True)
class Layout:
    """An engine's settings, with nothing left to `auto`."""

    backend: Literal["ddp", "fsdp", "deepspeed"]
    dtype: torch.dtype
    zero_stage: int = 0
    shard_group_size: int = 1
    offload: bool = False
    # From the user's DeepSpeed JSON, by dotted key.
    deepspeed: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        detail = {"ddp": "", "fsdp": f" in groups of {self.shard_group_size}", "deepspeed": f" ZeRO-{self.zero_stage}"}
        offload = ", offloaded," if self.offload else ""
        return f"{self.backend}{detail[self.backend]}{offload} in {str(self.dtype).removeprefix('torch.')}"


class Engine(Protocol):
    """All ranks make the same calls in the same order. Names are those of the model's `vlm`."""

    optimizer: torch.optim.Optimizer
    # Of the ranks that hold the same shards as this one: its number among them, and how many they are.
    replica: tuple[int, int]

    def backward(self, pack: Pack, scale: float, last: bool) -> Tensor:
        """Adds `scale` times the pack's gradient to the sum over all ranks. Returns each target's loss, unscaled."""

    def forward(self, pack: Pack) -> Tensor:
        """Each target's loss, without a gradient."""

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


def build_engine(layout: Layout, model: PackedModel, world: World, weight_decay: float, max_grad_norm: float) -> Engine:
    """`model` is still mapped from its files. An engine reads only what this rank will hold."""
    if world.device.type == "cpu" and (layout.shard_group_size > 1 or layout.zero_stage == 3):
        return_freed_memory()
    if layout.backend == "deepspeed":
        from internvl_train.train.engines.zero import ZeroEngine

        return ZeroEngine(layout, model, world, weight_decay, max_grad_norm)
    if layout.backend == "fsdp":
        from internvl_train.train.engines.fsdp import FsdpEngine

        return FsdpEngine(layout, model, world, weight_decay, max_grad_norm)
    from internvl_train.train.engines.ddp import DdpEngine

    return DdpEngine(layout, model, world, weight_decay, max_grad_norm)
