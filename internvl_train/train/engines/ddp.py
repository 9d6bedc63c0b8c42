"""Every rank holds everything: one process alone, or torch's DistributedDataParallel."""

import warnings
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from internvl_train.data.loader import Pack
from internvl_train.model.packed import PackedModel
from internvl_train.train.engines import StateKind
from internvl_train.train.optimizer import build_optimizer, trained_parameters
from internvl_train.train.world import World


class DdpEngine:
    """Trained weights are fp32 and autocast computes in `dtype`. Frozen weights stay in `dtype`."""

    def __init__(
        self, model: PackedModel, world: World, dtype: torch.dtype, weight_decay: float, max_grad_norm: float
    ) -> None:
        self._world, self._dtype, self._max_grad_norm = world, dtype, max_grad_norm
        self._parameters = list(trained_parameters(model).values())
        for parameter in self._parameters:
            parameter.data = parameter.data.float()
        self.optimizer: torch.optim.Optimizer = build_optimizer(model, weight_decay)
        self._model: nn.Module = model
        if world.size > 1:
            # The name that replaces it is missing from the oldest torch that we support.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            self._model = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)

    def backward(self, pack: Pack, scale: float, last: bool) -> Tensor:
        model, device = self._model, self._world.device
        with model.no_sync() if isinstance(model, DistributedDataParallel) and not last else nullcontext():
            with torch.autocast(device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
                loss: Tensor = model(pack.lengths, **pack.tensors_on(device))
            (loss * (scale * self._world.size)).backward()  # DDP averages over ranks
        return loss.detach()

    def step(self, rescale: float) -> float:
        if rescale != 1:
            for parameter in self._parameters:
                assert parameter.grad is not None
                parameter.grad.mul_(rescale)
        norm = nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    def read_state(self, parameter: nn.Parameter, kind: StateKind) -> Tensor:
        return parameter.data if kind == "weights" else self.optimizer.state[parameter][kind]

    def write_state(self, parameter: nn.Parameter, kind: StateKind, value: Tensor) -> None:
        self.read_state(parameter, kind).copy_(value)

    def close(self) -> None:
        self.optimizer.state.clear()
