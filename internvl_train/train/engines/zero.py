"""Under DeepSpeed ZeRO, ranks shard the optimizer's state (stage 1), the gradients too (2), and the weights too (3).

DeepSpeed adds attributes to each parameter (`ds_*`, `_hp_mapping`), so parameters are typed as `Any` here. Its `hp`
(high precision) is the master weight, and its `lp` the weight that the model computes with.
"""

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
from internvl_train.train.engines.fixed_order import FixedOrder
from internvl_train.train.engines.layout import EngineLayout
from internvl_train.train.engines.shards import Shard, stored_shards
from internvl_train.train.engines.zero_config import zero_config
from internvl_train.train.objectives import Objective
from internvl_train.train.optimizer import build_optimizer, create_adam_state, master_and_moments, trained_parameters


def _import_deepspeed(distributed: DistributedContext) -> Any:
    """Return the `deepspeed` module, once this process has all that it needs."""
    if find_spec("deepspeed") is None:
        raise UserError("engine.backend: deepspeed is not installed here; it needs Linux. Set engine.backend=ddp.")
    if distributed.device.type == "cpu":
        if not shutil.which(os.environ.get("CXX", "c++")):
            raise UserError("engine.backend: DeepSpeed on a CPU needs a C++ compiler. Install g++, or use ddp.")
        # DeepSpeed compiles with ninja, which pip puts beside Python: off the PATH unless the environment is active.
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    ensure_process_group(distributed)
    # This warning is about a call inside DeepSpeed, which our users cannot change.
    warnings.filterwarnings("ignore", ".*(all_gather_into|reduce_scatter)_tensor.* is deprecated", FutureWarning)
    import deepspeed

    return deepspeed


class ZeroEngine:
    """This is the `Engine` on DeepSpeed, which wraps our AdamW in a ZeRO optimizer. All ranks form one replica."""

    def __init__(
        self,
        layout: EngineLayout,
        objective: Objective,
        distributed: DistributedContext,
        weight_decay: float,
        max_grad_norm: float,
    ) -> None:
        self._deepspeed = _import_deepspeed(distributed)
        model = objective.model
        self._model = model
        self._distributed = distributed
        self._is_zero3 = layout.shards_weights
        self._max_grad_norm = max_grad_norm
        self._rescale = 1.0
        self._original_linear = nn.functional.linear
        self.replica_rank = 0
        self.num_replicas = 1

        self._trained: dict[str, Any] = trained_parameters(model)
        # The optimizer comes first, as ZeRO-3 hides the shapes that decide what decays.
        self.optimizer: torch.optim.Optimizer = build_optimizer(self._trained, model.weights, weight_decay)
        settings = zero_config(layout, max_grad_norm, hidden_size=model.width)
        if self._is_zero3:
            self._load_partitions(layout.dtype, settings)
        else:
            model.load_unsharded(distributed.device, layout.dtype)
        model.to(distributed.device)

        self._deepspeed_engine, self._zero_optimizer, _, _ = self._deepspeed.initialize(
            model=objective, optimizer=self.optimizer, config=settings
        )
        self.module: Callable[..., Any] = self._deepspeed_engine
        if not self._is_zero3:
            model.quantize_frozen()
            self._reduce_in_fixed_order()
        self.optimizer.register_step_pre_hook(self._rescale_gradients)

        # These are this rank's flat fp32 slices of the weights, which DeepSpeed puts in the optimizer.
        if self._is_zero3:
            self._masters = self._zero_optimizer.fp32_partitioned_groups_flat
        else:
            self._masters = self._masters_in_optimizer()
        create_adam_state(self.optimizer, self._masters)
        self._check_partition_tables()

    def _load_partitions(self, dtype: torch.dtype, settings: dict[str, Any]) -> None:
        """Partition each weight for ZeRO-3, and read this rank's part of it.

        DeepSpeed would read a weight whole to keep a part of it, so it gets uninitialized ones, one at a time.
        """
        parameters: dict[str, Any] = dict(self._model.named_parameters())
        first = None
        for name, parameter in parameters.items():
            parameter.data = torch.empty(parameter.shape, dtype=dtype, device=self._distributed.device)
            if first is None:
                first = parameter
                self._deepspeed.zero.Init(module=nn.ParameterList([first]), config_dict_or_path=settings, dtype=dtype)
            else:
                first.convert_to_zero_parameters(param_list=[parameter])
            start, size = self._partition_of(parameter)
            self._model.weights.load(name, start, parameter.ds_tensor[:size], dtype)

    def _partition_of(self, parameter: Any) -> tuple[int, int]:
        """Return the start and size of this rank's part under ZeRO-3, without the padding that makes parts equal."""
        padded_size = parameter.ds_tensor.ds_numel
        start = min(parameter.ds_numel, padded_size * self._distributed.rank)
        return start, min(padded_size, parameter.ds_numel - start)

    def _reduce_in_fixed_order(self) -> None:
        """Make ZeRO-1 and 2 take the gradients in the same order on every rank.

        They fill their buckets as gradients arrive, and would otherwise add up different weights' gradients.
        """
        from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

        # ZeRO-1 in bf16 reduces whole buffers, with each weight in its place.
        if isinstance(self._zero_optimizer, BF16_Optimizer):
            return
        index_of = {parameter: index for index, parameter in enumerate(self._trained.values())}
        order = FixedOrder(index_of.values())
        process_gradients = self._zero_optimizer.process_gradients
        allreduce_gradients = self._deepspeed_engine.allreduce_gradients

        def process_in_turn(parameter: nn.Parameter, group: int) -> None:
            order.arrive(index_of[parameter], partial(process_gradients, parameter, group))

        def process_the_rest_and_allreduce() -> None:
            order.finish()
            allreduce_gradients()

        self._zero_optimizer.process_gradients = process_in_turn
        self._deepspeed_engine.allreduce_gradients = process_the_rest_and_allreduce

    def _check_partition_tables(self) -> None:
        """Check that DeepSpeed's tables lead to the right master weights.

        Under some of its options they point at the wrong ones, which would scramble every checkpoint.
        """
        for name, parameter in self._trained.items():
            shard = self._shard_of(parameter)
            weight = parameter.ds_tensor if self._is_zero3 else parameter.data.flatten()[shard.start :]
            expected = weight[: shard.size].to(shard.master)
            if not shard.master.allclose(expected, rtol=0, atol=0, equal_nan=True):
                raise UserError(
                    f"DeepSpeed {self._deepspeed.__version__} keeps {name} elsewhere than it says, so checkpoints "
                    "would be wrong. Remove engine.deepspeed_config, or set engine.backend=fsdp."
                )

    @contextmanager
    def accumulate(self, sync: bool) -> Iterator[None]:
        self._deepspeed_engine.set_gradient_accumulation_boundary(sync)
        yield

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages over the ranks, and this factor makes a sum of that.
        self._deepspeed_engine.backward(loss * self._distributed.world_size, scale_wrt_gas=False)

    @contextmanager
    def no_grad(self) -> Iterator[None]:
        with torch.no_grad():
            yield
            if self._is_zero3:  # It has started to gather weights for a backward pass that will not come.
                self._zero_optimizer.empty_partition_cache()

    def step(self, rescale: float) -> float:
        # DeepSpeed clips before we can reach the gradient. Clipping at limit / r and then scaling by r is the same.
        self._rescale = rescale
        self._zero_optimizer.clip_grad = self._max_grad_norm / rescale
        self._deepspeed_engine.step()
        if not self._deepspeed_engine.was_step_applied():
            return math.nan
        return float(self._deepspeed_engine.get_global_grad_norm()) * rescale

    def _rescale_gradients(self, *_: Any) -> None:
        """Scale the clipped gradient. This hook runs just before AdamW's update."""
        for master in self._masters_in_optimizer():
            if self._rescale != 1 and master.grad is not None:
                master.grad.mul_(self._rescale)

    def _masters_in_optimizer(self) -> list[Tensor]:
        """Return the slices that AdamW holds at this moment. During a step, DeepSpeed may show it one at a time."""
        return [master for group in self.optimizer.param_groups for master in group["params"]]

    def shards(self) -> dict[str, Shard]:
        shards = {name: self._shard_of(parameter) for name, parameter in self._trained.items()}
        return stored_shards(shards, self._model.weights)

    def _shard_of(self, parameter: Any) -> Shard:
        """Return one parameter's shard. DeepSpeed's public getters copy or gather, so this reads its tables."""
        # The shard lies at `offset` in the flat master of `group`, and at `start` in the flattened parameter.
        if self._is_zero3:
            group, offset, _ = self._zero_optimizer.grad_position[self._zero_optimizer.get_param_id(parameter)]
            start, size = self._partition_of(parameter)
        elif parameter._hp_mapping:
            mapping = parameter._hp_mapping
            group = mapping.param_group_index
            offset = mapping.hp_fragment_address.start
            start = mapping.lp_fragment_address.start
            size = mapping.lp_fragment_address.numel
        else:  # Other ranks hold all of it.
            group = offset = start = size = 0
        state = master_and_moments(self.optimizer, self._masters[group])
        return Shard(start, {kind: flat[offset : offset + size] for kind, flat in state.items()})

    def apply_master_weights(self) -> None:
        if not self._is_zero3:
            self._zero_optimizer.update_lp_params()
            return
        self._zero_optimizer.empty_partition_cache()  # Small weights stay gathered between steps.
        for parameter in self._trained.values():
            shard = self._shard_of(parameter)
            parameter.ds_tensor[: shard.size].copy_(shard.master)

    def gather_tensor(self, name: str) -> Tensor:
        return self._model.weights.stored_tensor(name, self._gather_by_name_in_memory)

    def _gather_by_name_in_memory(self, name: str) -> Tensor:
        tensor = tensor_named(self._model, name)
        with self._deepspeed.zero.GatheredParameters(tensor, enabled=self._is_zero3):
            # Under FP8, a frozen weight waits on the host.
            return tensor.detach().to(self._distributed.device, copy=True)

    def close(self) -> None:
        self._deepspeed_engine.destroy()
        # ZeRO-3 replaces it for the whole process with one that rounds differently, and a later stage must not care.
        nn.functional.linear = self._original_linear
