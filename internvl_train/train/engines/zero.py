"""DeepSpeed ZeRO-1: each rank holds its share of the master weights and the optimizer's state."""

import os
import shutil
import sysconfig
import warnings
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from internvl_train.data.loader import Pack
from internvl_train.errors import UserError
from internvl_train.model.packed import PackedModel
from internvl_train.train.engines import StateKind
from internvl_train.train.optimizer import build_optimizer
from internvl_train.train.world import World, process_group_backend


def _import_deepspeed(world: World) -> Any:
    if find_spec("deepspeed") is None:
        raise UserError("engine.backend: deepspeed is not installed here; it needs Linux. Set engine.backend=ddp.")
    if world.device.type == "cpu":
        if not shutil.which(os.environ.get("CXX", "c++")):
            raise UserError("engine.backend: DeepSpeed on a CPU needs a C++ compiler. Install g++, or use ddp.")
        # DeepSpeed compiles with ninja, which pip puts beside Python: off the PATH unless the environment is active.
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    if not dist.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        dist.init_process_group(process_group_backend(world.device), store=dist.HashStore(), rank=0, world_size=1)
    # Raised by a call inside DeepSpeed, which our users cannot change.
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor.* is deprecated", FutureWarning)
    import deepspeed

    return deepspeed


class ZeroEngine:
    def __init__(
        self, model: PackedModel, world: World, dtype: torch.dtype, weight_decay: float, max_grad_norm: float
    ) -> None:
        deepspeed = _import_deepspeed(world)
        self._world, self._state = world, deepspeed.utils
        self._max_grad_norm, self._rescale = max_grad_norm, 1.0
        self.optimizer: torch.optim.Optimizer = build_optimizer(model, weight_decay)
        settings = {
            # The loop decides how many packs make a step, so DeepSpeed's batch arithmetic is unused.
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": max_grad_norm,
            "zero_optimization": {"stage": 1, "overlap_comm": False},
            "bf16": {"enabled": dtype == torch.bfloat16},
            # Both default to bf16, which loses small gradients in a sum over many packs and ranks.
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
        }
        self._engine, *_ = deepspeed.initialize(model=model, optimizer=self.optimizer, config=settings)
        self.optimizer.register_step_pre_hook(self._rescale_shares)
        # DeepSpeed looks for every group's moments when the first group has stepped, and never again.
        for share in self._shares():
            moments = {kind: torch.zeros_like(share) for kind in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[share] = {"step": share.new_zeros(()), **moments}

    def _shares(self) -> list[Tensor]:
        """This rank's flat fp32 slices of the weights, which DeepSpeed has put in the optimizer."""
        return [share for group in self.optimizer.param_groups for share in group["params"]]

    def _rescale_shares(self, *_: Any) -> None:
        for share in self._shares():
            if self._rescale != 1 and share.grad is not None:
                share.grad.mul_(self._rescale)

    def backward(self, pack: Pack, scale: float, last: bool) -> Tensor:
        self._engine.set_gradient_accumulation_boundary(last)
        loss: Tensor = self._engine(pack.lengths, **pack.tensors_on(self._world.device))
        self._engine.backward(loss * (scale * self._world.size), scale_wrt_gas=False)  # DeepSpeed averages over ranks
        return loss.detach()

    def step(self, rescale: float) -> float:
        # DeepSpeed clips before we can reach the gradient. Clipping at limit / r and then scaling by r is the same.
        self._rescale, self._engine.optimizer.clip_grad = rescale, self._max_grad_norm / rescale
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) * rescale

    def read_state(self, parameter: nn.Parameter, kind: StateKind) -> Tensor:
        value: Tensor = (
            self._state.safe_get_full_fp32_param(parameter)
            if kind == "weights"
            else self._state.safe_get_full_optimizer_state(parameter, kind)
        )
        return value

    def write_state(self, parameter: nn.Parameter, kind: StateKind, value: Tensor) -> None:
        value = value.to(parameter.device)
        if kind == "weights":
            self._state.safe_set_full_fp32_param(parameter, value)
            parameter.data.copy_(value)
        else:
            self._state.safe_set_full_optimizer_state(parameter, value, kind)

    def close(self) -> None:
        self._engine.destroy()
