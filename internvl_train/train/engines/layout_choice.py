"""This settles `engine.*`: the launcher picks the backend, and the model's size picks the least sharding that fits."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

import psutil
import torch

from internvl_train.config import Config, EngineConfig
from internvl_train.config.deepspeed import ZERO_PREFIX, read_deepspeed_config
from internvl_train.distributed.context import DistributedContext
from internvl_train.distributed.ranks import ranks_on_this_node
from internvl_train.errors import UserError
from internvl_train.train.engines.layout import GRADIENT_BYTES, MASTER_BYTES, OPTIMIZER_BYTES, EngineLayout

# Weights, gradients and the optimizer may take this share of a device's memory. The rest is for activations.
SHARE_FOR_STATE = 0.5
_ZERO_STAGES = (1, 2, 3)


class Hardware(NamedTuple):
    """This is all that the choice of a layout, and the memory plan, know of the machines."""

    ranks: int
    ranks_per_node: int
    bytes_per_rank: int


def detect_hardware(distributed: DistributedContext) -> Hardware:
    """Return the least that any rank has, so that all ranks choose alike."""
    if distributed.device.type == "cuda":
        memory = torch.cuda.get_device_properties(distributed.device).total_memory
    else:
        memory = psutil.virtual_memory().total // ranks_on_this_node()
    ranks_per_node = min(distributed.gather(ranks_on_this_node()))
    bytes_per_rank = min(distributed.gather(memory))
    return Hardware(distributed.world_size, ranks_per_node, bytes_per_rank)


def state_bytes(layout: EngineLayout, num_parameters: int, num_trained: int, ranks: int) -> float:
    """Return the bytes of weights, gradients and Adam's state on one rank, without offloading."""
    itemsize = layout.dtype.itemsize
    weights = itemsize * num_parameters
    gradients = GRADIENT_BYTES * num_trained
    optimizer = OPTIMIZER_BYTES * num_trained
    if layout.backend == "ddp":
        if layout.dtype == torch.float32:  # The weights are their own masters.
            optimizer -= MASTER_BYTES * num_trained
        return weights + gradients + optimizer
    if layout.backend == "fsdp":  # A trained weight is kept only as its master.
        frozen_weights = itemsize * (num_parameters - num_trained)
        return (frozen_weights + gradients + optimizer) / layout.shard_group_size
    replicated = {1: weights + gradients, 2: weights, 3: 0}[layout.zero_stage]
    sharded = weights + gradients + optimizer - replicated
    return replicated + sharded / ranks


def choose_layout(
    config: Config, dtype: torch.dtype, num_parameters: int, num_trained: int, hardware: Hardware
) -> EngineLayout:
    """Return the fastest layout that the config allows and whose state fits, or else the smallest."""
    candidates = _candidates(config.engine, read_deepspeed_config(config), dtype, hardware)
    if hardware.ranks == 1:  # One rank has nobody to share with.
        return candidates[0]
    for layout in candidates:
        needed = state_bytes(layout, num_parameters, num_trained, hardware.ranks)
        if needed <= SHARE_FOR_STATE * hardware.bytes_per_rank:
            return layout
    return candidates[-1]


def _backend_of_launcher() -> str:
    # Only DeepSpeed's launcher sets CROSS_RANK. The other two are options of `accelerate launch`.
    if "CROSS_RANK" in os.environ or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        return "deepspeed"
    return "fsdp" if os.environ.get("ACCELERATE_USE_FSDP") == "true" else "auto"


def _candidates(
    engine: EngineConfig, deepspeed_json: dict[str, Any], dtype: torch.dtype, hardware: Hardware
) -> list[EngineLayout]:
    """List the layouts that the settings allow, from the fastest to the smallest."""
    backend = _backend_of_launcher() if engine.implied_backend == "auto" else engine.implied_backend
    if deepspeed_json.get(ZERO_PREFIX + "stage") == 0:  # It shards and offloads nothing, which is what DDP does.
        return [EngineLayout("ddp", dtype)]
    if backend == "deepspeed":
        offload = engine.offload or deepspeed_json.get(ZERO_PREFIX + "offload_optimizer.device") == "cpu"
        return [
            EngineLayout("deepspeed", dtype, zero_stage, offload=offload, deepspeed=deepspeed_json)
            for zero_stage in _allowed_zero_stages(engine, deepspeed_json)
        ]

    ranks = hardware.ranks
    # A run that resumes on fewer ranks than one group had is one group.
    group_size = min(engine.shard_group_size or ranks, ranks)
    if ranks % group_size:
        raise UserError(
            f"engine.shard_group_size: {group_size} does not divide the {ranks} ranks. Set it to a divisor."
        )
    fsdp = EngineLayout("fsdp", dtype, shard_group_size=group_size, offload=engine.offload)
    if backend == "fsdp" or engine.offload:
        return [fsdp]
    ddp = EngineLayout("ddp", dtype)
    if backend == "ddp":
        return [ddp]
    # Gathering within a few nodes is much faster than across all of them.
    whole_nodes = range(hardware.ranks_per_node, ranks, hardware.ranks_per_node)
    hybrids = [replace(fsdp, shard_group_size=size) for size in whole_nodes if ranks % size == 0]
    return [ddp, *hybrids, fsdp]


def _allowed_zero_stages(engine: EngineConfig, deepspeed_json: dict[str, Any]) -> list[int]:
    """Return the ZeRO stage that the config, its JSON or the launcher asks for, in that order, or else all stages."""
    variable = os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "")
    from_launcher = int(variable) if variable.isdecimal() else None
    for zero_stage in (engine.zero_stage, deepspeed_json.get(ZERO_PREFIX + "stage"), from_launcher):
        if zero_stage in _ZERO_STAGES:
            return [zero_stage]
    return list(_ZERO_STAGES)
