"""Estimates a GPU's memory under the config's engine, and finds other settings with which a stage fits."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import torch
from transformers import InternVLVisionConfig, PreTrainedConfig

from internvl_train.config import Config, EngineConfig
from internvl_train.config.recipe import GPUS_PER_NODE, TrainedParts
from internvl_train.data.plan.plan import PackSize
from internvl_train.model.estimates.activation_memory import ActivationMemory, trace_activations
from internvl_train.model.estimates.sizes import ModelSizes
from internvl_train.report.plan_result import FittingSettings, MemoryAdvice, MemoryEstimate
from internvl_train.train.engines import EngineLayout
from internvl_train.train.engines.layout_choice import Hardware, choose_layout
from internvl_train.train.memory_plan import MemoryPlan

# Values by their key in the config's `engine` section.
EngineSettings = dict[str, Any]

# Advice sets these back to their defaults, so that a line of it works when it is pasted after any config.
_CONFLICTING_KEYS = (
    "activation_checkpointing",
    "recompute_vision_layers",
    "recompute_llm_layers",
    "offload",
    "shard_group_size",
    "deepspeed_config",
)
# Packs are tried at their full size, then at a half and at a quarter.
_PACK_DIVISORS = (1, 2, 4)
_MIN_PACK_LIMIT = 2
_GROUP_SIZES = (2, 3, 4, 6, 8, 16, 32)


def memory_advice(
    config: Config,
    model_config: PreTrainedConfig,
    largest_pack: PackSize,
    largest_sample: PackSize,
    world_size: int,
    gpu_gibibytes: float,
    teacher: InternVLVisionConfig | None = None,
) -> MemoryAdvice:
    """Return what one of `world_size` GPUs would hold under `config`, and the settings that fit such a GPU."""
    sizes = ModelSizes.of(model_config, teacher)
    hardware = Hardware(world_size, min(world_size, GPUS_PER_NODE), round(gpu_gibibytes * 2**30))
    dtype = torch.float32 if config.engine.precision == "fp32" else torch.bfloat16
    layout = choose_layout(config, dtype, sizes.count(), sizes.count_trained(TrainedParts.of(config)), hardware)

    @cache
    def trace(pack: PackSize, sequence_parallel: int) -> ActivationMemory:
        traced_config = _with_engine(config, {"sequence_parallel": sequence_parallel})
        return trace_activations(model_config, traced_config, pack, dtype, dtype == torch.bfloat16, teacher)

    activations = trace(largest_pack, config.engine.sequence_parallel)
    memory_plan = MemoryPlan(config, sizes, activations, largest_pack, largest_sample, layout, hardware)
    return MemoryAdvice(
        **vars(_estimate(memory_plan)),
        gpu_bytes=hardware.bytes_per_rank,
        usable_bytes=round(memory_plan.usable_bytes),
        settings_that_fit=_settings_that_fit(memory_plan, trace),
    )


def _estimate(memory_plan: MemoryPlan) -> MemoryEstimate:
    recomputed = memory_plan.recomputed_for(memory_plan.largest_sample)
    return MemoryEstimate(
        engine=str(memory_plan.layout),
        bytes=round(memory_plan.total_bytes),
        state_bytes=round(memory_plan.state_bytes),
        fits=memory_plan.fits_every_sample,
        runs=memory_plan.summary(),
        passes=memory_plan.passes(memory_plan.recomputed) if memory_plan.room_bytes > 0 else None,
        recomputes=memory_plan.describe(recomputed),
        recompute_vision_layers=recomputed.vision,
        recompute_llm_layers=recomputed.llm,
    )


def _settings_that_fit(
    memory_plan: MemoryPlan, trace: Callable[[PackSize, int], ActivationMemory]
) -> list[FittingSettings]:
    """Return every engine that fits. If none does, try sharing packs among ranks, offloading, and smaller packs."""
    engine = memory_plan.config.engine
    resets = _resets_to_defaults(engine)
    config = _with_engine(memory_plan.config, resets)
    hardware = memory_plan.hardware
    larger_groups = [size for size in _GROUP_SIZES if size > engine.sequence_parallel and hardware.ranks % size == 0]
    for divisor, offload, group_size in product(
        _PACK_DIVISORS, (False, True), (engine.sequence_parallel, *larger_groups)
    ):
        pack = memory_plan.largest_pack
        other_overrides = "" if group_size == engine.sequence_parallel else f" engine.sequence_parallel={group_size}"
        if divisor > 1:
            pack = PackSize._make(max(_MIN_PACK_LIMIT, size // divisor) for size in pack)
            per_unit = memory_plan.sizes.tile.per_unit
            pack_tiles = max(1, pack.tiles // per_unit)
            pack = pack._replace(tiles=pack_tiles * per_unit)
            other_overrides += f" data.pack_tokens={pack.tokens} data.pack_tiles={pack_tiles}"
        sample = PackSize._make(map(min, pack, memory_plan.largest_sample))
        resized = replace(memory_plan, config=config, largest_pack=pack, largest_sample=sample)

        fitting = []
        for settings, layout in _candidate_engines(memory_plan.layout.dtype, hardware, offload):
            candidate = replace(resized, layout=layout)
            # A trace takes a while, and cannot help where the weights alone are too much.
            if candidate.state_bytes >= candidate.usable_bytes:
                continue
            estimate = _estimate(replace(candidate, activations=trace(pack, group_size)))
            if estimate.fits:
                overrides = _engine_overrides(settings, resets) + other_overrides
                fitting.append(FittingSettings(**vars(estimate), settings=overrides))
        if fitting:
            return fitting
    return []


def _with_engine(config: Config, settings: EngineSettings) -> Config:
    return config.model_copy(update={"engine": config.engine.model_copy(update=settings)})


def _resets_to_defaults(engine: EngineConfig) -> EngineSettings:
    """Return the default of each conflicting key that the config has changed."""
    defaults = EngineConfig()
    return {key: getattr(defaults, key) for key in _CONFLICTING_KEYS if getattr(engine, key) != getattr(defaults, key)}


def _engine_overrides(settings: EngineSettings, resets: EngineSettings) -> str:
    """Write the settings as command-line overrides, followed by the resets of the keys that they do not set."""
    values = settings | {key: value for key, value in resets.items() if key not in settings}
    return " ".join(f"engine.{key}={'null' if value is None else str(value).lower()}" for key, value in values.items())


def _candidate_engines(
    dtype: torch.dtype, hardware: Hardware, offload: bool
) -> Iterator[tuple[EngineSettings, EngineLayout]]:
    """Yield each engine that is worth trying, as its settings and as the layout that they give."""
    if not offload:
        yield {"backend": "ddp"}, EngineLayout("ddp", dtype)
        if hardware.ranks == 1:  # One rank has no other to shard with.
            return

    offload_setting: EngineSettings = {"offload": True} if offload else {}
    for zero_stage in (1, 2, 3):
        settings: EngineSettings = {"backend": "deepspeed", "zero_stage": zero_stage} | offload_setting
        yield settings, EngineLayout("deepspeed", dtype, zero_stage, offload=offload)

    group_sizes = [hardware.ranks]
    if hardware.ranks > hardware.ranks_per_node and hardware.ranks % hardware.ranks_per_node == 0:
        group_sizes = [hardware.ranks_per_node, hardware.ranks]
    for group_size in group_sizes:
        settings = {"backend": "fsdp", "shard_group_size": group_size} | offload_setting
        yield settings, EngineLayout("fsdp", dtype, shard_group_size=group_size, offload=offload)
