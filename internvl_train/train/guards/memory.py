"""Running out of memory: at the start, and with advice."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from internvl_train.config import Config
from internvl_train.data.loader.pack import Pack
from internvl_train.data.plan.plan import PackSize, Plan, sizes_of
from internvl_train.data.tables import Table
from internvl_train.errors import UserError
from internvl_train.model.blueprint import Blueprint
from internvl_train.train.engines import Engine, EngineLayout
from internvl_train.train.memory_plan import MemoryPlan
from internvl_train.train.optimizer import set_learning_rate, set_update_count
from internvl_train.train.step import accumulate_gradient


def heaviest_pack(plan: Plan, blueprint: Blueprint, vit_trains: bool) -> int:
    """By its activations, which grow with positions, width and the layers that keep them."""
    llm, vit = blueprint.config.text_config, blueprint.config.vision_config
    patches = (blueprint.tile_size // vit.patch_size[0]) ** 2
    per_tile = patches * vit.hidden_size * (vit.num_hidden_layers if vit_trains else 1)
    return plan.costliest_pack(llm.hidden_size * llm.num_hidden_layers, per_tile)


def full_pass(memory_plan: MemoryPlan) -> PackSize:
    """Return the largest pack's size, scaled down to what one pass may keep."""
    kept = memory_plan.activations.kept(memory_plan.largest_pack, memory_plan.recomputed)
    share = min(1, max(0, memory_plan.room) / kept)
    return PackSize(*(math.floor(share * size) for size in memory_plan.largest_pack))


def trial_passes(entries: Table, memory_plan: MemoryPlan) -> list[list[PackSize]]:
    """Return the sizes of the samples in each pass of the heaviest pack."""
    if memory_plan.splitter is None:
        return [sizes_of(entries)]
    passes = [sizes_of(entries[group]) for group in memory_plan.splitter.split(entries)]
    # A lighter pack, in fewer passes, may fill them further.
    return [*passes, [full_pass(memory_plan)]]


def try_passes(engine: Engine, passes: list[Pack], blank: Pack | None) -> None:
    """Take a whole step that changes nothing, on an optimizer that has not stepped yet: its gradient and rate are zero.

    With a `blank` pack, earlier packs' gradients are in memory too, where a first step has put them.
    """
    set_learning_rate(engine.optimizer, 0)
    if blank:
        accumulate_gradient(engine, blank, scale=0, sync=True)
        engine.step(rescale=1)
        accumulate_gradient(engine, blank, scale=0, sync=False)
    for pack in passes:
        accumulate_gradient(engine, pack, scale=0, sync=pack is passes[-1])
    engine.step(rescale=1)
    set_update_count(engine.optimizer, 0)


@contextmanager
def advising(during: str, config: Config, layout: EngineLayout, started: bool) -> Iterator[None]:
    """`started` says that there is a checkpoint, after which the packs cannot change."""
    try:
        yield
    except RuntimeError as error:
        # On a CPU, torch has no class for it.
        if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        data, counts = config.data, (config.engine.recompute_vision_layers, config.engine.recompute_llm_layers)
        sharding = "engine.zero_stage=3" if layout.backend == "deepspeed" else "engine.backend=fsdp"
        fixes = {
            f"lower data.pack_tokens ({data.pack_tokens:,}) or data.pack_tiles ({data.pack_tiles:,})": not started,
            "set engine.activation_checkpointing=true": config.engine.activation_checkpointing is not True,
            "raise engine.recompute_vision_layers or engine.recompute_llm_layers": counts != (None, None),
            f"shard over more ranks ({sharding})": True,
            "set engine.offload=true": not layout.offload,
        }
        raise UserError(
            f"Out of memory {during}, with {layout}: {'. '.join(str(error).split('. ')[:2])}.\n"
            f"To make room, {', or '.join(filter(fixes.get, fixes))}."
        ) from None
