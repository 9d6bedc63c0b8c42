"""For `plan`: a GPU's memory under the config's engine, and other settings that fit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from transformers import InternVLConfig

from internvl_train.config import Config, EngineConfig
from internvl_train.config.recipe import TrainedParts
from internvl_train.data.plan.plan import PackSize
from internvl_train.model.estimates.activation_memory import ActivationMemory, trace_activations
from internvl_train.model.estimates.sizes import Sizes
from internvl_train.train.engines import EngineLayout
from internvl_train.train.engines.choice import Hardware, choose_layout
from internvl_train.train.memory_plan import SHARE_FOR_TENSORS, MemoryPlan

GPUS_PER_NODE = 8
_IN_THE_WAY = (
    "activation_checkpointing",
    "recompute_vision_layers",
    "recompute_llm_layers",
    "offload",
    "shard_group_size",
    "deepspeed_config",
)


def memory_advice(
    config: Config, model: InternVLConfig, pack: PackSize, sample: PackSize, gpus: int, gigabytes: float
) -> dict[str, Any]:
    """`pack` and `sample` are the largest ones."""
    sizes = Sizes.of(model)
    hardware = Hardware(gpus, min(gpus, GPUS_PER_NODE), round(gigabytes * 2**30))
    dtype = torch.float32 if config.engine.precision == "fp32" else torch.bfloat16
    layout = choose_layout(config, dtype, sizes.count(), sizes.count_trained(TrainedParts.of(config)), hardware)
    trace = cache(partial(trace_activations, model, config, dtype=dtype, native=dtype == torch.bfloat16))
    own = MemoryPlan(config, sizes, trace(pack), pack, sample, layout, hardware)
    return _figures(own) | {
        "gpu_bytes": hardware.bytes_per_rank,
        "usable_bytes": round(SHARE_FOR_TENSORS * hardware.bytes_per_rank),
        "settings_that_fit": _fitting(own, trace),
    }


def _figures(memory_plan: MemoryPlan) -> dict[str, Any]:
    recomputed = memory_plan.recomputed_for(memory_plan.largest_sample)
    return {
        "engine": str(memory_plan.layout),
        "bytes": round(memory_plan.total),
        "state_bytes": round(memory_plan.state),
        "fits": memory_plan.fits_every_sample,
        "runs": memory_plan.summary(),
        "passes": memory_plan.passes(memory_plan.recomputed) if memory_plan.room > 0 else None,
        "recomputes": memory_plan.describe(recomputed),
        "recompute_vision_layers": recomputed.vision,
        "recompute_llm_layers": recomputed.llm,
    }


def _fitting(own: MemoryPlan, trace: Callable[[PackSize], ActivationMemory]) -> list[dict[str, Any]]:
    """Every engine that fits. Failing that, those that do with offloading, and then with smaller packs."""
    engine, defaults = own.config.engine, EngineConfig()
    # What the config says of these is taken back, so that a line can be pasted as it is.
    reset = {key: getattr(defaults, key) for key in _IN_THE_WAY if getattr(engine, key) != getattr(defaults, key)}
    own = replace(own, config=own.config.model_copy(update={"engine": engine.model_copy(update=reset)}))
    for (pack, limits), offload in product(_smaller_packs(own.largest_pack), (False, True)):
        sample = PackSize(*map(min, pack, own.largest_sample))
        smaller = replace(own, activations=trace(pack), largest_pack=pack, largest_sample=sample)
        found = [
            _figures(replace(smaller, layout=layout)) | {"settings": _overrides(settings, reset) + limits}
            for settings, layout in _layouts(own.layout.dtype, own.hardware, offload)
        ]
        if fitting := [option for option in found if option["fits"]]:
            return fitting
    return []


def _overrides(settings: dict[str, Any], reset: dict[str, Any]) -> str:
    values = settings | reset | settings  # The engine comes first, and its settings win.
    return " ".join(f"engine.{key}={'null' if value is None else str(value).lower()}" for key, value in values.items())


def _smaller_packs(pack: PackSize) -> Iterator[tuple[PackSize, str]]:
    yield pack, ""
    for divisor in (2, 4):
        smaller = PackSize(*(max(2, size // divisor) for size in pack))
        yield smaller, f" data.pack_tokens={smaller.tokens} data.pack_tiles={smaller.tiles}"


def _layouts(dtype: torch.dtype, hardware: Hardware, offload: bool) -> Iterator[tuple[dict[str, Any], EngineLayout]]:
    ranks, node, more = hardware.ranks, hardware.ranks_per_node, {"offload": True} if offload else {}
    if not offload:
        yield {"backend": "ddp"}, EngineLayout("ddp", dtype)
    if ranks == 1 and not offload:  # One rank has nobody to share with.
        return
    for stage in (1, 2, 3):
        yield (
            {"backend": "deepspeed", "zero_stage": stage} | more,
            EngineLayout("deepspeed", dtype, stage, offload=offload),
        )
    for group in (node, ranks) if node < ranks and ranks % node == 0 else (ranks,):
        settings = {"backend": "fsdp", "shard_group_size": group} | more
        yield settings, EngineLayout("fsdp", dtype, shard_group_size=group, offload=offload)
