"""Under FSDP2, each rank of a shard group holds some rows of every weight, and gathers one layer at a time."""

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
from internvl_train.train.engines.layout import EngineLayout
from internvl_train.train.engines.shards import Shard, stored_shards
from internvl_train.train.objectives import Objective
from internvl_train.train.optimizer import (
    build_optimizer,
    clip_and_update,
    create_adam_state,
    gradient_norm,
    master_and_moments,
    trained_parameters,
)


def _local_view(tensor: Tensor) -> Tensor:
    """Return a flat view of this rank's rows of a sharded tensor."""
    tensor = tensor.detach()
    assert isinstance(tensor, DTensor)
    return tensor.to_local().view(-1)


class FsdpEngine:
    """This is the `Engine` on FSDP2. Each shard group is one replica.

    Trained shards are fp32, and are gathered in the layout's precision. Frozen shards are kept in that precision.
    """

    def __init__(
        self,
        layout: EngineLayout,
        objective: Objective,
        distributed: DistributedContext,
        weight_decay: float,
        max_grad_norm: float,
    ) -> None:
        ensure_process_group(distributed)
        # The warning would matter if the view were changed in place, but the packed forward pass only reads it.
        warnings.filterwarnings("ignore", ".*Projector. returned a view tensor")
        self._model = objective.model
        self._distributed = distributed
        self._max_grad_norm = max_grad_norm
        self._group_size = layout.shard_group_size
        self.replica_rank = distributed.rank // self._group_size
        self.num_replicas = distributed.world_size // self._group_size

        self._shard_blank_weights(objective, layout)
        for name, parameter in self._model.named_parameters():
            self._model.weights.load(name, self._shard_start(parameter), _local_view(parameter), layout.dtype)
        assert isinstance(objective, FSDPModule)
        self._root = objective
        self.module: Callable[..., Any] = objective

        self._trained = trained_parameters(self._model)
        self.optimizer: torch.optim.Optimizer = build_optimizer(self._trained, self._model.weights, weight_decay)
        create_adam_state(self.optimizer, self._trained.values())

    def _shard_blank_weights(self, objective: Objective, layout: EngineLayout) -> None:
        """Shard the model with uninitialized weights, as `fully_shard` would read a unit whole to keep a part of it."""
        device = self._distributed.device
        mesh_shape = (self.num_replicas, self._group_size)
        mesh = init_device_mesh(device.type, mesh_shape, mesh_dim_names=("replicate", "shard"))
        if self.num_replicas == 1:
            mesh = mesh["shard"]
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if layout.offload else OffloadPolicy()
        # Activations have the layout's precision already. Rotary angles and loss weights must stay fp32.
        precision = MixedPrecisionPolicy(
            param_dtype=layout.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        for unit in [*self._model.sharding_units(), objective]:
            for parameter in unit.parameters():
                if not isinstance(parameter, DTensor):  # Those of an inner unit are sharded already.
                    dtype = torch.float32 if parameter.requires_grad else layout.dtype
                    parameter.data = torch.empty(parameter.shape, dtype=dtype, device=device)
            fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=offload)

    def _shard_start(self, parameter: Tensor) -> int:
        """Return where this rank's shard starts in the flattened parameter. Rows are dealt as by `torch.chunk`."""
        rows = len(parameter)
        rows_per_rank = math.ceil(rows / self._group_size)
        rank_in_group = self._distributed.rank % self._group_size
        first_row = min(rows, rows_per_rank * rank_in_group)
        return first_row * parameter.numel() // rows

    @contextmanager
    def accumulate(self, sync: bool) -> Iterator[None]:
        # This is the reduction between shard groups. Within a group, every pass is reduced.
        self._root.set_requires_all_reduce(sync)
        yield

    def backward(self, loss: Tensor) -> None:
        # FSDP2 averages over the ranks, and this factor makes a sum of that.
        (loss * self._distributed.world_size).backward()

    @contextmanager
    def no_grad(self) -> Iterator[None]:
        with torch.no_grad():
            yield
        self._root.reshard()  # The outermost unit waits, gathered, for a backward pass.

    def step(self, rescale: float) -> float:
        gradients = [_local_view(parameter.grad) for parameter in self._trained.values() if parameter.grad is not None]
        local_norm = gradient_norm(gradients).to(self._distributed.device)
        sum_of_squares = self._distributed.sum(local_norm.square()).item()
        # Every replica has added the same squares.
        unscaled_norm = math.sqrt(sum_of_squares / self.num_replicas)
        grad_norm = clip_and_update(self.optimizer, unscaled_norm, rescale, self._max_grad_norm)
        self.optimizer.zero_grad()
        return grad_norm

    def shards(self) -> dict[str, Shard]:
        shards = {}
        for name, parameter in self._trained.items():
            state = master_and_moments(self.optimizer, parameter)
            local_state = {kind: _local_view(tensor) for kind, tensor in state.items()}
            shards[name] = Shard(self._shard_start(parameter), local_state)
        return stored_shards(shards, self._model.weights)

    def apply_master_weights(self) -> None:
        """Do nothing, as every forward pass gathers the masters anew."""

    def gather_tensor(self, name: str) -> Tensor:
        return self._model.weights.stored_tensor(name, self._gather_by_name_in_memory)

    def _gather_by_name_in_memory(self, name: str) -> Tensor:
        tensor = tensor_named(self._model, name).detach().to(self._distributed.device)
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def close(self) -> None:
        self.optimizer.state.clear()
