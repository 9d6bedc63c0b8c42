"""DeepSpeed ZeRO: ranks share the optimizer's state (stage 1), the gradients too (2), and the weights too (3)."""

import math
import os
import shutil
import sysconfig
import warnings
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from internvl_train.data.loader import Pack
from internvl_train.errors import UserError
from internvl_train.model.packed import PackedModel
from internvl_train.model.saving import tensor_named
from internvl_train.train.engines import Layout, Shard
from internvl_train.train.engines.zero_config import zero_config
from internvl_train.train.optimizer import build_optimizer, create_state, state_of, trained_parameters
from internvl_train.train.world import World, ensure_process_group


def _import_deepspeed(world: World) -> Any:
    if find_spec("deepspeed") is None:
        raise UserError("engine.backend: deepspeed is not installed here; it needs Linux. Set engine.backend=ddp.")
    if world.device.type == "cpu":
        if not shutil.which(os.environ.get("CXX", "c++")):
            raise UserError("engine.backend: DeepSpeed on a CPU needs a C++ compiler. Install g++, or use ddp.")
        # DeepSpeed compiles with ninja, which pip puts beside Python: off the PATH unless the environment is active.
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    ensure_process_group(world)
    # Raised by a call inside DeepSpeed, which our users cannot change.
    warnings.filterwarnings("ignore", ".*(all_gather_into|reduce_scatter)_tensor.* is deprecated", FutureWarning)
    import deepspeed

    return deepspeed


class ZeroEngine:
    def __init__(
        self, layout: Layout, model: PackedModel, world: World, weight_decay: float, max_grad_norm: float
    ) -> None:
        self._deepspeed = _import_deepspeed(world)
        self._world, self._vlm, self._splits_weights = world, model.vlm, layout.zero_stage == 3
        self._max_grad_norm, self._rescale = max_grad_norm, 1.0
        self.replica = (0, 1)
        self._torchs_linear = nn.functional.linear
        self._trained = trained_parameters(model.vlm)
        # First, as ZeRO-3 hides the shapes that decide what decays.
        self.optimizer: torch.optim.Optimizer = build_optimizer(model.vlm, weight_decay)
        settings = zero_config(layout, max_grad_norm, model.vlm.config.text_config.hidden_size)
        if self._splits_weights:
            self._partition(model, layout.dtype, settings)
        else:
            for parameter in model.parameters():
                parameter.data = parameter.data.to(world.device, layout.dtype)
        model.to(world.device)
        self._engine, self._zero, *_ = self._deepspeed.initialize(
            model=model, optimizer=self.optimizer, config=settings
        )
        self.optimizer.register_step_pre_hook(self._rescale_gradients)
        # This rank's flat fp32 slices of the weights, which DeepSpeed puts in the optimizer.
        self._masters = self._zero.fp32_partitioned_groups_flat if self._splits_weights else self._being_updated()
        create_state(self.optimizer, self._masters)
        self._check_tables()

    def _check_tables(self) -> None:
        """Under some of DeepSpeed's options they point at the wrong weights, which would scramble every checkpoint."""
        for name, parameter in self._trained.items():
            start, state = self._shard(parameter)
            own = parameter.ds_tensor if self._splits_weights else parameter.data.flatten()[start:]  # type: ignore[attr-defined]
            master = state["weights"]
            if not master.allclose(own[: len(master)].to(master), rtol=0, atol=0, equal_nan=True):
                raise UserError(
                    f"DeepSpeed {self._deepspeed.__version__} keeps {name} elsewhere than it says, so checkpoints "
                    "would be wrong. Remove engine.deepspeed_config, or set engine.backend=fsdp."
                )

    def _partition(self, model: PackedModel, dtype: torch.dtype, settings: dict[str, Any]) -> None:
        """DeepSpeed would read a weight whole to keep a part of it, so it gets blank ones, one at a time."""
        first = None
        for parameter in model.parameters():
            stored = parameter.data.flatten()
            parameter.data = torch.empty(parameter.shape, dtype=dtype, device=self._world.device)
            if first is None:
                first = parameter
                self._deepspeed.zero.Init(module=nn.ParameterList([first]), config_dict_or_path=settings, dtype=dtype)
            else:
                first.convert_to_zero_parameters(param_list=[parameter])  # type: ignore[attr-defined]
            start, size = self._partition_of(parameter)
            parameter.ds_tensor[:size].copy_(stored[start : start + size])  # type: ignore[attr-defined]

    def _partition_of(self, parameter: Any) -> tuple[int, int]:
        """The start and size of this rank's part under ZeRO-3, without the padding that makes all parts equal."""
        padded = parameter.ds_tensor.ds_numel
        start = min(parameter.ds_numel, padded * self._world.rank)
        return start, min(padded, parameter.ds_numel - start)

    def _being_updated(self) -> list[Tensor]:
        """During a step, DeepSpeed may show the optimizer one slice at a time."""
        return [master for group in self.optimizer.param_groups for master in group["params"]]

    def _rescale_gradients(self, *_: Any) -> None:
        for master in self._being_updated():
            if self._rescale != 1 and master.grad is not None:
                master.grad.mul_(self._rescale)

    def backward(self, pack: Pack, scale: float, last: bool) -> Tensor:
        self._engine.set_gradient_accumulation_boundary(last)
        loss, terms = self._engine(pack.lengths, **pack.tensors_on(self._world.device))
        self._engine.backward(loss * (scale * self._world.size), scale_wrt_gas=False)  # DeepSpeed averages over ranks
        result: Tensor = terms
        return result

    @torch.no_grad()
    def forward(self, pack: Pack) -> Tensor:
        terms: Tensor = self._engine(pack.lengths, **pack.tensors_on(self._world.device))[1]
        if self._splits_weights:  # It has started to gather weights for a backward pass that will not come.
            self._zero.empty_partition_cache()
        return terms

    def step(self, rescale: float) -> float:
        # DeepSpeed clips before we can reach the gradient. Clipping at limit / r and then scaling by r is the same.
        self._rescale, self._zero.clip_grad = rescale, self._max_grad_norm / rescale
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) * rescale if self._engine.was_step_applied() else math.nan

    def shards(self) -> dict[str, Shard]:
        return {name: self._shard(parameter) for name, parameter in self._trained.items()}

    def _shard(self, parameter: Any) -> Shard:
        """DeepSpeed's public getters copy or gather, so this reads its tables."""
        group = offset = start = size = 0
        if self._splits_weights:
            group, offset, _ = self._zero.grad_position[self._zero.get_param_id(parameter)]
            start, size = self._partition_of(parameter)
        elif mapping := parameter._hp_mapping:
            group, offset = mapping.param_group_index, mapping.hp_fragment_address.start
            start, size = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
        state = state_of(self.optimizer, self._masters[group])
        return Shard(start, {kind: flat[offset : offset + size] for kind, flat in state.items()})

    def adopt_shards(self) -> None:
        if not self._splits_weights:
            self._zero.update_lp_params()
            return
        self._zero.empty_partition_cache()  # Small weights stay gathered between steps.
        for parameter in self._trained.values():
            master = self._shard(parameter).state["weights"]
            parameter.ds_tensor[: len(master)].copy_(master)  # type: ignore[attr-defined]

    def whole(self, name: str) -> Tensor:
        tensor = tensor_named(self._vlm, name)
        with self._deepspeed.zero.GatheredParameters(tensor, enabled=self._splits_weights):
            return tensor.detach().clone()

    def close(self) -> None:
        self._engine.destroy()
        # ZeRO-3 replaces it for the whole process with one that rounds differently, and a later stage must not care.
        nn.functional.linear = self._torchs_linear
