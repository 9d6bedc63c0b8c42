"""This writes the lines that a stage prints before it trains."""

from internvl_kernels.fp8 import NARROWEST_ON_A_GPU
from internvl_train.config import Stage
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.plan.plan import Plan
from internvl_train.data.sources.skipped import SKIPPED_FILE
from internvl_train.distributed.context import DistributedContext
from internvl_train.model.blueprint import Blueprint
from internvl_train.train.memory_plan import MemoryPlan
from internvl_train.train.remarks import remarks
from internvl_train.wording import counted

_GIB = 2**30


def describe_stage(
    stage: Stage,
    blueprint: Blueprint,
    plan: Plan,
    memory_plan: MemoryPlan,
    sources: list[EntryTable],
    distributed: DistributedContext,
) -> str:
    """Say what trains, on what, for how long and in how much memory, and what may surprise the user."""
    engine_config = memory_plan.config.engine
    layout = memory_plan.layout
    num_parameters = memory_plan.sizes.count()
    num_trained = memory_plan.sizes.count_trained(memory_plan.trained)
    needed = memory_plan.total_bytes / _GIB
    available = memory_plan.hardware.bytes_per_rank / _GIB
    lines = [
        f"{stage.name}: training {memory_plan.trained}{_method_of(stage)} ({num_trained / 1e6:,.1f}M "
        f"of {num_parameters / 1e6:,.1f}M parameters) "
        f"on {distributed.world_size} x {distributed.device.type} with {layout}",
        f"{counted(plan.steps, 'step')}, {counted(plan.packs, 'pack')}, {counted(len(plan.entries), 'sample')}",
        f"A full pack runs {memory_plan.summary()}. A rank should need {needed:,.1f} of its {available:,.1f} GiB.",
    ]
    if engine_config.compile is True and layout.zero_stage == 3:
        lines.append("engine.compile has no effect under ZeRO-3. FSDP2 shards as much, and compiles.")
    if engine_config.precision == "fp8":
        if distributed.device.type == "cuda":
            lines.append(
                f"Only matrices at least {NARROWEST_ON_A_GPU:,} wide run in FP8, as narrower ones gain nothing."
            )
        else:
            lines.append("The large products run in FP8, which a CPU emulates, more slowly than bf16.")
        if layout.shards_weights and num_parameters > num_trained:
            lines.append("Frozen weights are sharded in bf16, so they are quantized each time they are gathered.")
    if stage.config.data.held_out_share:
        held_out = sum(source.counts["entries"] for source in sources if source.name not in plan.sources)
        lines.append(f"Held out for validation: {counted(held_out, 'sample')}")
    unusable_rows = sum(source.counts["skipped"] for source in sources)
    if unusable_rows:
        lines.append(f"Unusable rows: {unusable_rows:,}, listed in {stage.config.output_dir / SKIPPED_FILE}")
    lines += remarks(stage.config, blueprint, plan, sources, distributed.world_size)
    return "\n  ".join(lines)


def _method_of(stage: Stage) -> str:
    train = stage.config.train
    if train.learns_from_pairs:
        return f" with {train.objective.upper()}"
    return f" after {train.teacher}" if train.teacher else ""
