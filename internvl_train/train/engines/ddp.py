"""Under plain data parallelism, every rank holds the whole model and optimizer. One process alone runs on it too.

In comes each pass's loss, from `train/step.py`. Out go the updated weights, and the gradient's norm. In one step:

1. `backward` adds each pass's gradients to fp32 sums, one for each trained parameter.
2. In the step's last pass, those are summed over the ranks. They are not averaged: the step has already divided every
   loss by the total weight of all ranks' samples, so the plain sum is the gradient of the mean loss.
3. `step` clips that gradient, lets AdamW update the fp32 master weights, and copies those into the model.

torch's DistributedDataParallel is not used, because it would sum and reduce the gradients of bf16 weights in bf16.

A sample's path ends here. The details of the first two are in `gradient_sums.py`, and of the third in `optimizer.py`.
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
from internvl_train.train.engines.gradient_sums import GradientSums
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


class DdpEngine:
    """This is the `Engine` that shards nothing. `interface.py` says what each method promises."""

    def __init__(
        self,
        layout: EngineLayout,
        objective: Objective,
        distributed: DistributedContext,
        weight_decay: float,
        max_grad_norm: float,
    ) -> None:
        self.module: Callable[..., Any] = objective
        self.replica_rank = distributed.rank
        self.num_replicas = distributed.world_size
        self._model = objective.model
        self._distributed = distributed
        self._max_grad_norm = max_grad_norm

        self._model.load_unsharded(distributed.device, layout.dtype)
        self._model.quantize_frozen()
        self._trained = trained_parameters(self._model)
        if distributed.world_size > 1:  # New weights are seeded, but different CPUs may round them differently.
            for parameter in self._trained.values():
                dist.broadcast(parameter.data, src=0)

        # The optimizer sees only the fp32 masters, whose gradients are the sums. An fp32 weight is its own master.
        self._gradients = GradientSums(list(self._trained.values()))
        self._masters = {name: parameter.detach().float() for name, parameter in self._trained.items()}
        self._masters_are_copies = layout.dtype != torch.float32
        for master, gradient_sum in zip(self._masters.values(), self._gradients.sums, strict=True):
            master.grad = gradient_sum
        self.optimizer: torch.optim.Optimizer = build_optimizer(self._masters, self._model.weights, weight_decay)
        create_adam_state(self.optimizer, self._masters.values())

    @contextmanager
    def accumulate(self, sync: bool) -> Iterator[None]:
        """Wrap one pass. With `sync`, the gradients are summed over the ranks while its backward pass runs."""
        reduces = sync and self._distributed.world_size > 1
        if reduces:
            self._gradients.start_reducing()
        yield
        if reduces:
            self._gradients.finish_reducing()

    def backward(self, loss: Tensor) -> None:
        loss.backward()  # The hooks of `GradientSums` move each gradient into its fp32 sum.

    def no_grad(self) -> AbstractContextManager[None]:
        return torch.no_grad()

    def step(self, rescale: float) -> float:
        """Update the weights. Every rank has the same sums by now, so all make the same update without talking."""
        unscaled_norm = gradient_norm(self._gradients.sums).item()
        grad_norm = clip_and_update(self.optimizer, unscaled_norm, rescale, self._max_grad_norm)
        self._gradients.zero()
        self.apply_master_weights()
        return grad_norm

    def shards(self) -> dict[str, Shard]:
        """Return every trained tensor whole, as one shard."""
        shards = {}
        for name, master in self._masters.items():
            state = master_and_moments(self.optimizer, master)
            shards[name] = Shard(start=0, state={kind: tensor.view(-1) for kind, tensor in state.items()})
        return stored_shards(shards, self._model.weights)

    @torch.no_grad()
    def apply_master_weights(self) -> None:
        if self._masters_are_copies:
            torch._foreach_copy_(list(self._trained.values()), list(self._masters.values()))

    def gather_tensor(self, name: str) -> Tensor:
        tensor = self._model.weights.stored_tensor(name, partial(tensor_named, self._model))
        return tensor.to(self._distributed.device)  # Under FP8, a frozen weight waits on the host.

    def close(self) -> None:
        self._gradients.close()
        self.optimizer.state.clear()
