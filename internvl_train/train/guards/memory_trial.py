"""The memory trial runs the plan's heaviest pack before the first step, so that a run that cannot fit fails at once."""

import math

from internvl_train.data.loader.pack import Pack
from internvl_train.data.plan.plan import PackSize, Plan, entry_sizes
from internvl_train.data.tables import Table
from internvl_train.model.blueprint import Blueprint
from internvl_train.train.engines import Engine
from internvl_train.train.memory_plan import MemoryPlan
from internvl_train.train.optimizer import set_learning_rate, set_update_count
from internvl_train.train.step import accumulate_gradient


def heaviest_pack(plan: Plan, blueprint: Blueprint, vit_trains: bool) -> int:
    """Return the number of the pack with the most activations, which grow with positions, width and layers."""
    sizes = blueprint.sizes
    vit_layers_kept = sizes.vision.layers if vit_trains else 1
    per_tile = sizes.vit_shape.patches_per_tile * sizes.vision.width * vit_layers_kept
    per_token = sizes.llm.width * sizes.llm.layers
    return plan.costliest_pack(per_token, per_tile)


def full_pass_size(memory_plan: MemoryPlan, ranks: int = 1) -> PackSize:
    """Return the largest pack's size, scaled down to what one pass may keep, and divided among so many ranks."""
    pack = memory_plan.largest_pack
    kept_bytes = memory_plan.activations.kept(pack, memory_plan.recomputed)
    share = min(1, max(0, memory_plan.room_bytes) / kept_bytes) / ranks
    return PackSize(
        tokens=math.floor(share * pack.tokens),
        tiles=math.floor(share * pack.tiles),
        supervised=math.floor(share * pack.supervised),
    )


def trial_passes(entries: Table, memory_plan: MemoryPlan) -> list[list[PackSize]]:
    """Return the sizes of the samples in each pass of the heaviest pack."""
    if memory_plan.splitter is None:
        return [entry_sizes(entries)]
    passes = [entry_sizes(entries[group]) for group in memory_plan.splitter.split(entries)]
    # A lighter pack, in fewer passes, may fill them further.
    return [*passes, [full_pass_size(memory_plan)]]


def try_passes(engine: Engine, passes: list[Pack], blank_pack: Pack | None) -> None:
    """Take a whole step that changes nothing: its gradient and rate are zero. The optimizer must not have stepped yet.

    With a `blank_pack`, earlier packs' gradients are in memory too, where a first step has put them.
    """
    set_learning_rate(engine.optimizer, 0)
    if blank_pack:
        accumulate_gradient(engine, blank_pack, scale=0, sync=True)
        engine.step(rescale=1)
        accumulate_gradient(engine, blank_pack, scale=0, sync=False)
    for pack in passes:
        accumulate_gradient(engine, pack, scale=0, sync=pack is passes[-1])
    engine.step(rescale=1)
    set_update_count(engine.optimizer, 0)
