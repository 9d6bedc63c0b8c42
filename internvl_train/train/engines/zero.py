"""DeepSpeed ZeRO: ranks share the optimizer's state (stage 1), the gradients too (2), and the weights too (3)."""

import math
import os
import shutil
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from internvl_train.distributed.context import DistributedContext, ensure_process_group
from internvl_train.errors import UserError
from internvl_train.model.weight_map import tensor_named
from internvl_train.train.engines import EngineLayout, Objective, Shard, stored_shards
from internvl_train.train.engines.fixed_order import FixedOrder
from internvl_train.train.engines.zero_config import zero_config
from internvl_train.train.optimizer import build_optimizer, create_state, state_of, trained_parameters


def _import_deepspeed(distributed: DistributedContext) -> Any:
    if find_spec("deepspeed") is None:
        raise UserError("engine.backend: deepspeed is not installed here; it needs Linux. Set engine.backend=ddp.")
    if distributed.device.type == "cpu":
        if not shutil.which(os.environ.get("CXX", "c++")):
            raise UserError("engine.backend: DeepSpeed on a CPU needs a C++ compiler. Install g++, or use ddp.")
        # DeepSpeed compiles with ninja, which pip puts beside Python: off the PATH unless the environment is active.
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    ensure_process_group(distributed)
    # Raised by a call inside DeepSpeed, which our users cannot change.
    warnings.filterwarnings("ignore", ".*(all_gather_into|reduce_scatter)_tensor.* is deprecated", FutureWarning)
    import deepspeed

    return deepspeed


class ZeroEngine:
    def __init__(
        self,
        layout: EngineLayout,
        objective: Objective,
        distributed: DistributedContext,
        weight_decay: float,
        max_grad_norm: float,
    ) -> None:
        self._deepspeed = _import_deepspeed(distributed)
        self._model = model = objective.model
        self._distributed = distributed
        self._splits_weights = layout.shards_weights
        self._max_grad_norm = max_grad_norm
        self._rescale = 1.0
        self.replica = (0, 1)
        self._torchs_linear = nn.functional.linear
        self._trained = trained_parameters(model)
        # First, as ZeRO-3 hides the shapes that decide what decays.
        self.optimizer: torch.optim.Optimizer = build_optimizer(self._trained, model.weights, weight_decay)
        settings = zero_config(layout, max_grad_norm, hidden_size=model.head.weight.shape[1])
        if self._splits_weights:
            self._partition(layout.dtype, settings)
        else:
            model.load_whole(distributed.device, layout.dtype)
        model.to(distributed.device)
        self._engine, self._zero, *_ = self._deepspeed.initialize(
            model=objective, optimizer=self.optimizer, config=settings
        )
        self.module: Callable[..., Any] = self._engine
        if not self._splits_weights:
            model.quantize_frozen()
            self._reduce_in_fixed_order()
        self.optimizer.register_step_pre_hook(self._rescale_gradients)
        # This rank's flat fp32 slices of the weights, which DeepSpeed puts in the optimizer.
        self._masters = self._zero.fp32_partitioned_groups_flat if self._splits_weights else self._being_updated()
        create_state(self.optimizer, self._masters)
        self._check_tables()

    def _reduce_in_fixed_order(self) -> None:
        """ZeRO-1 and 2 fill their buckets as gradients arrive, and would add up different weights' gradients."""
        from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

        if isinstance(self._zero, BF16_Optimizer):  # ZeRO-1 in bf16 reduces whole buffers, each weight in its place.
            return
        numbers = {parameter: number for number, parameter in enumerate(self._trained.values())}
        order = FixedOrder(numbers.values())
        process_gradient = self._zero.process_gradients
        end_reduction = self._engine.allreduce_gradients

        def process_in_turn(parameter: nn.Parameter, group: int) -> None:
            order.arrive(numbers[parameter], partial(process_gradient, parameter, group))

        def end_with_the_rest() -> None:
            order.finish()
            end_reduction()

        self._zero.process_gradients = process_in_turn
        self._engine.allreduce_gradients = end_with_the_rest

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

    def _partition(self, dtype: torch.dtype, settings: dict[str, Any]) -> None:
        """DeepSpeed would read a weight whole to keep a part of it, so it gets blank ones, one at a time."""
        first = None
        for name, parameter in self._model.named_parameters():
            parameter.data = torch.empty(parameter.shape, dtype=dtype, device=self._distributed.device)
            if first is None:
                first = parameter
                self._deepspeed.zero.Init(module=nn.ParameterList([first]), config_dict_or_path=settings, dtype=dtype)
            else:
                first.convert_to_zero_parameters(param_list=[parameter])  # type: ignore[attr-defined]
            start, size = self._partition_of(parameter)
            self._model.weights.load(name, start, parameter.ds_tensor[:size], dtype)  # type: ignore[attr-defined]

    def _partition_of(self, parameter: Any) -> tuple[int, int]:
        """The start and size of this rank's part under ZeRO-3, without the padding that makes all parts equal."""
        padded = parameter.ds_tensor.ds_numel
        start = min(parameter.ds_numel, padded * self._distributed.rank)
        return start, min(padded, parameter.ds_numel - start)

    def _being_updated(self) -> list[Tensor]:
        """During a step, DeepSpeed may show the optimizer one slice at a time."""
        return [master for group in self.optimizer.param_groups for master in group["params"]]

    def _rescale_gradients(self, *_: Any) -> None:
        for master in self._being_updated():
            if self._rescale != 1 and master.grad is not None:
                master.grad.mul_(self._rescale)

    @contextmanager
    def accumulate(self, sync: bool) -> Iterator[None]:
        self._engine.set_gradient_accumulation_boundary(sync)
        yield

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(
            loss * self._distributed.world_size, scale_wrt_gas=False
        )  # DeepSpeed averages over ranks.

    @contextmanager
    def no_grad(self) -> Iterator[None]:
        with torch.no_grad():
            yield
            if self._splits_weights:  # It has started to gather weights for a backward pass that will not come.
                self._zero.empty_partition_cache()

    def step(self, rescale: float) -> float:
        # DeepSpeed clips before we can reach the gradient. Clipping at limit / r and then scaling by r is the same.
        self._rescale, self._zero.clip_grad = rescale, self._max_grad_norm / rescale
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) * rescale if self._engine.was_step_applied() else math.nan

    def shards(self) -> dict[str, Shard]:
        shards = {name: self._shard(parameter) for name, parameter in self._trained.items()}
        return stored_shards(shards, self._model.weights)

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
        return self._model.weights.stored_tensor(name, self._gather)

    def _gather(self, name: str) -> Tensor:
        tensor = tensor_named(self._model, name)
        with self._deepspeed.zero.GatheredParameters(tensor, enabled=self._splits_weights):
            # Under FP8, a frozen weight waits on the host.
            return tensor.detach().to(self._distributed.device, copy=True)

    def close(self) -> None:
        self._engine.destroy()
        # ZeRO-3 replaces it for the whole process with one that rounds differently, and a later stage must not care.
        nn.functional.linear = self._torchs_linear
