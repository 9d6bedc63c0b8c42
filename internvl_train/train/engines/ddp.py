"""Plain data parallelism: every rank holds everything. One process alone runs on it too.

torch's DistributedDataParallel would sum and reduce the gradients of bf16 weights in bf16, so this does it itself.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from internvl_train.distributed.context import DistributedContext
from internvl_train.model.weight_map import tensor_named
from internvl_train.train.engines import EngineLayout, Objective, Shard, stored_shards
from internvl_train.train.engines.gradient_sums import GradientSums
from internvl_train.train.optimizer import (
    build_optimizer,
    clip_and_update,
    create_state,
    gradient_norm,
    state_of,
    trained_parameters,
)


class DdpEngine:
    def __init__(
        self,
        layout: EngineLayout,
        objective: Objective,
        distributed: DistributedContext,
        weight_decay: float,
        max_grad_norm: float,
    ) -> None:
        self.module: Callable[..., Any] = objective
        self.replica = (distributed.rank, distributed.world_size)
        self._model = objective.model
        self._distributed = distributed
        self._max_grad_norm = max_grad_norm
        self._model.load_whole(distributed.device, layout.dtype)
        self._model.quantize_frozen()

        self._trained = trained_parameters(self._model)
        if distributed.world_size > 1:  # New weights are seeded, but unlike CPUs may round them differently.
            for parameter in self._trained.values():
                dist.broadcast(parameter.data, src=0)
        self._gradients = GradientSums(list(self._trained.values()))
        # In fp32 a master is the weight itself.
        self._masters = {name: parameter.detach().float() for name, parameter in self._trained.items()}
        self._has_own_masters = layout.dtype != torch.float32
        for master, total in zip(self._masters.values(), self._gradients.sums, strict=True):
            master.grad = total
        self.optimizer: torch.optim.Optimizer = build_optimizer(self._masters, self._model.weights, weight_decay)
        create_state(self.optimizer, self._masters.values())

    @contextmanager
    def accumulate(self, sync: bool) -> Iterator[None]:
        reduces = sync and self._distributed.world_size > 1
        if reduces:
            self._gradients.start_reducing()
        yield
        if reduces:
            self._gradients.finish_reducing()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def no_grad(self) -> AbstractContextManager[None]:
        return torch.no_grad()

    def step(self, rescale: float) -> float:
        norm = gradient_norm(self._gradients.sums).item()
        norm = clip_and_update(self.optimizer, norm, rescale, self._max_grad_norm)
        self._gradients.zero()
        self.adopt_shards()
        return norm

    def shards(self) -> dict[str, Shard]:
        shards = {
            name: Shard(0, {kind: value.view(-1) for kind, value in state_of(self.optimizer, master).items()})
            for name, master in self._masters.items()
        }
        return stored_shards(shards, self._model.weights)

    @torch.no_grad()
    def adopt_shards(self) -> None:
        if self._has_own_masters:
            torch._foreach_copy_(list(self._trained.values()), list(self._masters.values()))

    def whole(self, name: str) -> Tensor:
        tensor = self._model.weights.stored_tensor(name, partial(tensor_named, self._model))
        return tensor.to(self._distributed.device)  # Under FP8, a frozen weight waits on the host.

    def close(self) -> None:
        self._gradients.close()
        self.optimizer.state.clear()
