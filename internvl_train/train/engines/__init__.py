"""Engines hold the gradients and the optimizer's state, and keep the ranks in agreement."""

import os
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from internvl_train.config import EngineConfig
from internvl_train.data.loader import Pack
from internvl_train.model.packed import PackedModel
from internvl_train.train.world import World

# What an engine keeps in fp32 for each trained parameter: the master weights, and Adam's moments.
StateKind = Literal["weights", "exp_avg", "exp_avg_sq"]


class Engine(Protocol):
    """All ranks make the same calls in the same order."""

    optimizer: torch.optim.Optimizer

    def backward(self, pack: Pack, scale: float, last: bool) -> Tensor:
        """Adds `scale` times the pack's gradient to the sum over all ranks. Returns its loss, unscaled."""

    def step(self, rescale: float) -> float:
        """Multiplies the summed gradient by `rescale`, clips it and updates. Returns its norm before clipping."""

    def read_state(self, parameter: nn.Parameter, kind: StateKind) -> Tensor: ...

    def write_state(self, parameter: nn.Parameter, kind: StateKind, value: Tensor) -> None:
        """Needs a step first, as the optimizer has no state before it."""

    def close(self) -> None: ...


def choose_backend(settings: EngineConfig) -> str:
    # Only DeepSpeed's launcher sets this variable.
    return settings.backend if settings.backend != "auto" else "deepspeed" if "CROSS_RANK" in os.environ else "ddp"


def build_engine(
    backend: str, model: PackedModel, world: World, dtype: torch.dtype, weight_decay: float, max_grad_norm: float
) -> Engine:
    """`model` is on the world's device, with its weights in `dtype`."""
    if backend == "deepspeed":
        from internvl_train.train.engines.zero import ZeroEngine

        return ZeroEngine(model, world, dtype, weight_decay, max_grad_norm)
    from internvl_train.train.engines.ddp import DdpEngine

    return DdpEngine(model, world, dtype, weight_decay, max_grad_norm)
