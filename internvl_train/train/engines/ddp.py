"""Every rank holds everything: one process alone, or torch's DistributedDataParallel."""

import warnings
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from internvl_train.data.loader import Pack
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
from internvl_train.train.world import World


class DdpEngine:
    """Trained weights are fp32 and autocast computes in the layout's precision. Frozen weights stay in that."""

    def __init__(
        self, layout: Layout, model: PackedModel, world: World, weight_decay: float, max_grad_norm: float
    ) -> None:
        self._world, self._dtype, self._max_grad_norm = world, layout.dtype, max_grad_norm
        self.replica = (world.rank, world.size)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(world.device, layout.dtype)
            if parameter.requires_grad:
                parameter.data = parameter.data.to(torch.float32, copy=True)
        self._model = model.to(world.device)
        self._trained = trained_parameters(model.vlm)
        self.optimizer: torch.optim.Optimizer = build_optimizer(model.vlm, weight_decay)
        create_state(self.optimizer, self._trained.values())
        self._synced: nn.Module = model
        if world.size > 1:
            # The name that replaces it is missing from the oldest torch that we support.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            # Said of the class token when a pack has one tile. Its strides differ only in dimensions of size 1.
            warnings.filterwarnings("ignore", r"(?s)Grad strides do not match.*grad.sizes\(\) = \[1, 1,")
            self._synced = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)

    def _run(self, model: nn.Module, pack: Pack) -> tuple[Tensor, Tensor]:
        device = self._world.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            loss, terms = model(pack.lengths, **pack.tensors_on(device))
        return loss, terms

    def backward(self, pack: Pack, scale: float, last: bool) -> Tensor:
        model = self._synced
        with model.no_sync() if isinstance(model, DistributedDataParallel) and not last else nullcontext():
            loss, terms = self._run(model, pack)
            (loss * (scale * self._world.size)).backward()  # DDP averages over ranks
        return terms

    @torch.no_grad()
    def forward(self, pack: Pack) -> Tensor:
        return self._run(self._model, pack)[1]

    def step(self, rescale: float) -> float:
        gradients = [parameter.grad for parameter in self._trained.values() if parameter.grad is not None]
        norm = gradient_norm(gradients).item()
        norm = clip_and_update(self.optimizer, gradients, norm, rescale, self._max_grad_norm)
        # They are views of DDP's buckets. New ones would take as much memory again while they accumulate.
        self.optimizer.zero_grad(set_to_none=self._world.size == 1)
        return norm

    def shards(self) -> dict[str, Shard]:
        return {
            name: Shard(0, {kind: value.view(-1) for kind, value in state_of(self.optimizer, parameter).items()})
            for name, parameter in self._trained.items()
        }

    def adopt_shards(self) -> None:
        """They are the weights themselves."""

    def whole(self, name: str) -> Tensor:
        return tensor_named(self._model.vlm, name)

    def close(self) -> None:
        self.optimizer.state.clear()
