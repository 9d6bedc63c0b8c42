"""FSDP2: each rank of a shard group holds some rows of every weight, and gathers one layer at a time."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from internvl_train.distributed.context import DistributedContext, ensure_process_group
from internvl_train.model.weight_map import tensor_named
from internvl_train.train.engines import EngineLayout, Objective, Shard, stored_shards
from internvl_train.train.optimizer import (
    build_optimizer,
    clip_and_update,
    create_state,
    gradient_norm,
    state_of,
    trained_parameters,
)


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    assert isinstance(tensor, DTensor)
    return tensor.to_local().view(-1)


class FsdpEngine:
    """Trained shards are fp32, and are gathered in the layout's precision. Frozen shards stay in that."""

    def __init__(
        self,
        layout: EngineLayout,
        objective: Objective,
        distributed: DistributedContext,
        weight_decay: float,
        max_grad_norm: float,
    ) -> None:
        ensure_process_group(distributed)
        # That would matter if the view were changed in place, and the packed forward pass only reads it.
        warnings.filterwarnings("ignore", ".*Projector. returned a view tensor")
        self._model = objective.model
        self._distributed = distributed
        self._max_grad_norm = max_grad_norm
        self._group_size = layout.shard_group_size
        self.replica = (distributed.rank // self._group_size, distributed.world_size // self._group_size)
        self._shard_empty(objective, layout)
        for name, parameter in self._model.named_parameters():
            self._model.weights.load(name, self._start_of(parameter), _local(parameter), layout.dtype)
        assert isinstance(objective, FSDPModule)
        self._root = objective
        self.module: Callable[..., Any] = objective
        self._trained = trained_parameters(self._model)
        self.optimizer: torch.optim.Optimizer = build_optimizer(self._trained, self._model.weights, weight_decay)
        create_state(self.optimizer, self._trained.values())

    def _shard_empty(self, objective: Objective, layout: EngineLayout) -> None:
        """`fully_shard` would read a unit whole to keep a part of it, so it gets blank weights."""
        device, groups = self._distributed.device, self.replica[1]
        mesh = init_device_mesh(device.type, (groups, self._group_size), mesh_dim_names=("replicate", "shard"))
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if layout.offload else OffloadPolicy()
        # Activations have the layout's precision already. Rotary angles and loss weights must stay fp32.
        precision = MixedPrecisionPolicy(layout.dtype, torch.float32, cast_forward_inputs=False)
        for unit in [*self._model.sharding_units(), objective]:
            for parameter in unit.parameters():
                if not isinstance(parameter, DTensor):
                    dtype = torch.float32 if parameter.requires_grad else layout.dtype
                    parameter.data = torch.empty(parameter.shape, dtype=dtype, device=device)
            fully_shard(unit, mesh=mesh if groups > 1 else mesh["shard"], mp_policy=precision, offload_policy=offload)

    def _start_of(self, parameter: Tensor) -> int:
        """Rows are dealt out as `torch.chunk` does."""
        rows = len(parameter)
        first_row = min(rows, math.ceil(rows / self._group_size) * (self._distributed.rank % self._group_size))
        return first_row * parameter.numel() // rows

    @contextmanager
    def accumulate(self, sync: bool) -> Iterator[None]:
        self._root.set_requires_all_reduce(sync)  # Between shard groups. Within one, every pass is reduced.
        yield

    def backward(self, loss: Tensor) -> None:
        (loss * self._distributed.world_size).backward()  # FSDP averages over ranks.

    @contextmanager
    def no_grad(self) -> Iterator[None]:
        with torch.no_grad():
            yield
        self._root.reshard()  # The outermost unit waits, gathered, for a backward pass.

    def step(self, rescale: float) -> float:
        gradients = [_local(parameter.grad) for parameter in self._trained.values() if parameter.grad is not None]
        squares = self._distributed.sum(gradient_norm(gradients).to(self._distributed.device).square())
        norm = math.sqrt(squares.item() / self.replica[1])
        norm = clip_and_update(self.optimizer, norm, rescale, self._max_grad_norm)
        self.optimizer.zero_grad()
        return norm

    def shards(self) -> dict[str, Shard]:
        shards = {
            name: Shard(
                self._start_of(parameter),
                {kind: _local(value) for kind, value in state_of(self.optimizer, parameter).items()},
            )
            for name, parameter in self._trained.items()
        }
        return stored_shards(shards, self._model.weights)

    def adopt_shards(self) -> None:
        """Every forward pass gathers them anew."""

    def whole(self, name: str) -> Tensor:
        return self._model.weights.stored_tensor(name, self._gather)

    def _gather(self, name: str) -> Tensor:
        tensor = tensor_named(self._model, name).detach().to(self._distributed.device)
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def close(self) -> None:
        self.optimizer.state.clear()
