"""FSDP2: each rank of a shard group holds some rows of every weight, and gathers one layer at a time."""

import math
import warnings

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from internvl_train.data.loader import Pack
from internvl_train.model.layers import layers_of
from internvl_train.model.packed import PackedModel
from internvl_train.model.saving import tensor_named
from internvl_train.train.engines import Layout, Shard
from internvl_train.train.optimizer import (
    build_optimizer,
    clip_and_update,
    create_state,
    gradient_norm,
    state_of,
    trained_parameters,
)
from internvl_train.train.world import World, ensure_process_group


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    assert isinstance(tensor, DTensor)
    return tensor.to_local().view(-1)


def _units(model: PackedModel) -> list[nn.Module]:
    """What is gathered together, inner ones first."""
    vlm = model.vlm
    embeddings, parts = vlm.get_input_embeddings(), [vlm.model.vision_tower, vlm.model.multi_modal_projector]
    return [*layers_of(vlm), *parts, *([] if embeddings.weight is vlm.lm_head.weight else [embeddings]), model]


class FsdpEngine:
    """Trained shards are fp32, and are gathered in the layout's precision. Frozen shards stay in that."""

    def __init__(
        self, layout: Layout, model: PackedModel, world: World, weight_decay: float, max_grad_norm: float
    ) -> None:
        ensure_process_group(world)
        # That would matter if the view were changed in place, and the packed forward pass only reads it.
        warnings.filterwarnings("ignore", ".*MultiModalProjector. returned a view tensor")
        self._world, self._max_grad_norm, self._group_size = world, max_grad_norm, layout.shard_group_size
        self.replica = (world.rank // self._group_size, world.size // self._group_size)
        stored = {name: parameter.data for name, parameter in model.named_parameters()}
        self._shard_empty(model, layout)
        for name, parameter in model.named_parameters():
            own, start = _local(parameter), self._start_of(parameter)
            own.copy_(stored.pop(name).flatten()[start : start + len(own)].to(layout.dtype))
        assert isinstance(model, FSDPModule)
        self._model = model
        self._trained = trained_parameters(model.vlm)
        self.optimizer: torch.optim.Optimizer = build_optimizer(model.vlm, weight_decay)
        create_state(self.optimizer, self._trained.values())

    def _shard_empty(self, model: PackedModel, layout: Layout) -> None:
        """`fully_shard` would read a unit whole to keep a part of it, so it gets blank weights."""
        device, groups = self._world.device, self.replica[1]
        mesh = init_device_mesh(device.type, (groups, self._group_size), mesh_dim_names=("replicate", "shard"))
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if layout.offload else OffloadPolicy()
        for unit in _units(model):
            for parameter in unit.parameters():
                if not isinstance(parameter, DTensor):
                    dtype = torch.float32 if parameter.requires_grad else layout.dtype
                    parameter.data = torch.empty(parameter.shape, dtype=dtype, device=device)
            # The model's own inputs include the loss weights, which must stay fp32.
            precision = MixedPrecisionPolicy(layout.dtype, torch.float32, cast_forward_inputs=unit is not model)
            fully_shard(unit, mesh=mesh if groups > 1 else mesh["shard"], mp_policy=precision, offload_policy=offload)

    def _start_of(self, parameter: Tensor) -> int:
        """Rows are dealt out as `torch.chunk` does."""
        rows = len(parameter)
        first_row = min(rows, math.ceil(rows / self._group_size) * (self._world.rank % self._group_size))
        return first_row * parameter.numel() // rows

    def backward(self, pack: Pack, scale: float, last: bool) -> Tensor:
        self._model.set_requires_all_reduce(last)  # Between shard groups. Within one, every pack is reduced.
        loss, terms = self._model(pack.lengths, **pack.tensors_on(self._world.device))
        (loss * (scale * self._world.size)).backward()  # FSDP averages over ranks
        result: Tensor = terms
        return result

    @torch.no_grad()
    def forward(self, pack: Pack) -> Tensor:
        terms: Tensor = self._model(pack.lengths, **pack.tensors_on(self._world.device))[1]
        self._model.reshard()  # The outermost unit waits, gathered, for a backward pass.
        return terms

    def step(self, rescale: float) -> float:
        gradients = [_local(parameter.grad) for parameter in self._trained.values() if parameter.grad is not None]
        squares = self._world.sum(gradient_norm(gradients).to(self._world.device).square())
        norm = math.sqrt(squares.item() / self.replica[1])
        norm = clip_and_update(self.optimizer, gradients, norm, rescale, self._max_grad_norm)
        self.optimizer.zero_grad()
        return norm

    def shards(self) -> dict[str, Shard]:
        return {
            name: Shard(
                self._start_of(parameter),
                {kind: _local(value) for kind, value in state_of(self.optimizer, parameter).items()},
            )
            for name, parameter in self._trained.items()
        }

    def adopt_shards(self) -> None:
        """Every forward pass gathers them anew."""

    def whole(self, name: str) -> Tensor:
        tensor = tensor_named(self._model.vlm, name).detach().to(self._world.device)
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def close(self) -> None:
        self.optimizer.state.clear()
