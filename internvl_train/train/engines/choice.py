"""Settles `engine.*`: the launcher picks the family, and the model's size picks the least sharding that fits."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

import psutil
import torch

from internvl_train.config import Config, EngineConfig
from internvl_train.config.deepspeed import ZERO, read_deepspeed_config
from internvl_train.distributed.context import DistributedContext
from internvl_train.distributed.ranks import ranks_on_this_node
from internvl_train.errors import UserError
from internvl_train.train.engines import EngineLayout

# Of a device's memory. The rest is for activations.
SHARE_FOR_STATE = 0.5


class Hardware(NamedTuple):
    ranks: int
    ranks_per_node: int
    bytes_per_rank: int


def detect_hardware(distributed: DistributedContext) -> Hardware:
    """The least over the ranks, so that all choose alike."""
    if distributed.device.type == "cuda":
        memory = torch.cuda.get_device_properties(distributed.device).total_memory
    else:
        memory = psutil.virtual_memory().total // ranks_on_this_node()
    return Hardware(
        distributed.world_size, min(distributed.gather(ranks_on_this_node())), min(distributed.gather(memory))
    )


def state_bytes(layout: EngineLayout, parameters: int, trained: int, ranks: int) -> float:
    """Of weights, gradients and Adam's state on one rank, without offloading."""
    width = layout.dtype.itemsize
    if layout.backend == "ddp":  # In fp32 the weights are their own masters.
        return width * parameters + (12 if width == 4 else 16) * trained
    if layout.backend == "fsdp":
        return (width * (parameters - trained) + 16 * trained) / layout.shard_group_size
    whole = {1: width * parameters + 4 * trained, 2: width * parameters, 3: 0}[layout.zero_stage]
    return whole + (width * parameters + 16 * trained - whole) / ranks


def choose_layout(
    config: Config, dtype: torch.dtype, parameters: int, trained: int, hardware: Hardware
) -> EngineLayout:
    def fits(layout: EngineLayout) -> bool:
        return state_bytes(layout, parameters, trained, hardware.ranks) <= SHARE_FOR_STATE * hardware.bytes_per_rank

    candidates = _candidates(config.engine, read_deepspeed_config(config), dtype, hardware)
    # One rank has nobody to share with.
    return next((layout for layout in candidates if hardware.ranks == 1 or fits(layout)), candidates[-1])


def _launchers_backend() -> str:
    # Only DeepSpeed's launcher sets the first. The others are options of `accelerate launch`.
    if "CROSS_RANK" in os.environ or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        return "deepspeed"
    return "fsdp" if os.environ.get("ACCELERATE_USE_FSDP") == "true" else "auto"


def _candidates(
    engine: EngineConfig, json: dict[str, Any], dtype: torch.dtype, hardware: Hardware
) -> list[EngineLayout]:
    """From the fastest to the smallest."""
    backend = _launchers_backend() if engine.implied_backend == "auto" else engine.implied_backend
    if backend == "deepspeed":
        offload = engine.offload or json.get(ZERO + "offload_optimizer.device") == "cpu"
        launchers = os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "")
        asked = [engine.zero_stage, json.get(ZERO + "stage"), int(launchers) if launchers.isdecimal() else None]
        stages = [stage for stage in asked if stage in (1, 2, 3)][:1] or [1, 2, 3]
        return [EngineLayout("deepspeed", dtype, stage, offload=offload, deepspeed=json) for stage in stages]

    ranks, ddp = hardware.ranks, EngineLayout("ddp", dtype)
    # A run that resumes on fewer ranks than one group had is one group.
    group = min(engine.shard_group_size or ranks, ranks)
    if ranks % group:
        raise UserError(f"engine.shard_group_size: {group} does not divide the {ranks} ranks. Set it to a divisor.")
    fsdp = EngineLayout("fsdp", dtype, shard_group_size=group, offload=engine.offload)
    if backend == "fsdp" or engine.offload:
        return [fsdp]
    # Gathering within a few nodes is much faster than across all of them.
    sizes = [size for size in range(hardware.ranks_per_node, ranks, hardware.ranks_per_node) if ranks % size == 0]
    return [ddp] if backend == "ddp" else [ddp, *(replace(fsdp, shard_group_size=size) for size in sizes), fsdp]
