"""Works out the figures of `plan`: each stage's steps, mix and memory, and the samples of one step."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any

from internvl_train.config import Stage
from internvl_train.data.plan.planner import Planner
from internvl_train.data.plan.stretches import AdaptedPlan, Decision, open_plan
from internvl_train.data.sources.skipped import MAX_SKIPPED_EXAMPLES
from internvl_train.errors import UserError
from internvl_train.report.memory_advice import memory_advice
from internvl_train.report.plan_result import (
    MixTotals,
    PlanResult,
    SourceTotals,
    StagePlan,
    StageSummary,
    StepListing,
    StepSample,
)
from internvl_train.report.planned_stage import PlannedStage, temporary_plan
from internvl_train.train.planning import flop_cost_of, resolve_config
from internvl_train.train.remarks import remarks

# The fields of `MixTotals` that add up. The others are shares.
_SUMMED_FIELDS = ("samples", "tokens", "tiles", "supervised", "weight", "skipped", "shrunk", "cut")
_NO_CATEGORY = "(none)"


def summarise_run(stages: Sequence[Stage], world_size: int, gpu_gibibytes: float = 80) -> PlanResult:
    """Plan each stage for `world_size` GPUs of that size, and add the stages up."""
    plans = [_plan_stage(stage, world_size, gpu_gibibytes) for stage in stages]
    source_counts = ((name, asdict(totals)) for plan in plans for name, totals in plan.sources.items())
    return PlanResult(
        steps=sum(plan.steps for plan in plans),
        packs=sum(plan.packs for plan in plans),
        samples=sum(plan.samples for plan in plans),
        tokens=sum(plan.tokens for plan in plans),
        tiles=sum(plan.tiles for plan in plans),
        skipped=sum(plan.skipped for plan in plans),
        sources=_totals_by_name(source_counts),
        stages=plans,
    )


def _plan_stage(stage: Stage, world_size: int, gpu_gibibytes: float) -> StagePlan:
    with temporary_plan(stage) as planned:
        largest_pack = planned.plan.largest(stage.config.data, planned.blueprint.tile_shape.per_unit)
        largest_sample = planned.plan.largest_sample(stage.config.data)
        model_config = planned.blueprint.config
        teacher = planned.blueprint.teacher_config
        memory = memory_advice(
            stage.config, model_config, largest_pack, largest_sample, world_size, gpu_gibibytes, teacher
        )
        return StagePlan(**vars(summarise_stage(planned, world_size)), memory=memory)


def summarise_stage(planned: PlannedStage, world_size: int) -> StageSummary:
    """Return the figures of a stage that both `plan` and `report` show."""
    plan = planned.plan
    config = planned.stage.config
    packs_at_once = config.engine.packs_at_once(world_size)
    tile = planned.blueprint.tile_shape
    sources = _source_totals(planned)
    tokens = sum(source.tokens for source in sources.values())
    tiles = sum(source.tiles for source in sources.values())
    return StageSummary(
        name=planned.stage.name,
        steps=plan.steps,
        packs=plan.packs,
        samples=sum(source.samples for source in sources.values()),
        tokens=tokens,
        tiles=tiles,
        skipped=sum(source.skipped for source in sources.values()),
        token_fill=tokens / (plan.packs * config.data.pack_tokens),
        tile_fill=tiles / (plan.packs * config.data.pack_tiles * tile.per_unit),
        tile_noun=tile.noun,
        world_size=world_size,
        idle_share=plan.idle_share(packs_at_once),
        busy_share=plan.busy_share(packs_at_once, flop_cost_of(config, planned.blueprint)),
        sources=sources,
        categories=_category_totals(sources),
        validation_samples=sum(source.counts["entries"] for source in planned.validation_sources),
        train=resolve_config(config, planned.blueprint, plan).train.model_dump(),
        remarks=remarks(config, planned.blueprint, plan, planned.sources + planned.validation_sources, world_size),
        skipped_examples=[
            str(row) for source in planned.sources for row in islice(source.skipped(), MAX_SKIPPED_EXAMPLES)
        ],
    )


def _source_totals(planned: PlannedStage) -> dict[str, SourceTotals]:
    """Join what the plan takes of each source with what the index skipped, shrank and cut."""
    counts = {}
    for source_number, source in enumerate(planned.sources):
        in_plan = {field: by_source[source_number] for field, by_source in planned.plan.totals.items()}
        counts[source.name] = source.counts | in_plan
    mix = _totals_by_name(counts.items())

    sources = {}
    for source in planned.sources:
        totals = mix[source.name]
        passes = totals.samples / source.counts["entries"]
        sources[source.name] = SourceTotals(**vars(totals), category=source.index.source.category, passes=passes)
    return sources


def _category_totals(sources: Mapping[str, SourceTotals]) -> dict[str, MixTotals]:
    if not any(source.category for source in sources.values()):
        return {}
    return _totals_by_name((source.category or _NO_CATEGORY, asdict(source)) for source in sources.values())


def _totals_by_name(named_counts: Iterable[tuple[str, Mapping[str, Any]]]) -> dict[str, MixTotals]:
    """Add up the counts that have the same name, and give each name its shares of the whole."""
    sums_by_name: dict[str, dict[str, Any]] = {}
    for name, counts in named_counts:
        sums = sums_by_name.setdefault(name, dict.fromkeys(_SUMMED_FIELDS, 0))
        for field in _SUMMED_FIELDS:
            sums[field] += counts[field]
    whole = {field: sum(sums[field] for sums in sums_by_name.values()) for field in _SUMMED_FIELDS}
    return {
        name: MixTotals(
            **sums,
            sample_share=sums["samples"] / whole["samples"],
            token_share=sums["tokens"] / whole["tokens"],
            loss_share=sums["weight"] / whole["weight"],
        )
        for name, sums in sums_by_name.items()
    }


def list_step(stages: Sequence[Stage], step: int, world_size: int) -> StepListing:
    """Return the samples of that step in each stage that is long enough to have it."""
    samples: list[StepSample] = []
    last_step = 0
    for stage in stages:
        with temporary_plan(stage) as planned:
            last_step = max(last_step, planned.plan.steps)
            if step <= planned.plan.steps:
                samples += _step_samples(planned, step, world_size)
    if not samples:
        raise UserError(f"--step: there is no step {step:,}. The last one is {last_step:,}.")
    return StepListing(step, samples)


def _step_samples(planned: PlannedStage, step: int, world_size: int) -> Iterator[StepSample]:
    config = planned.stage.config
    plan = open_plan(planned.plan.folder)
    if isinstance(plan, AdaptedPlan):
        if step > plan.steps_per_stretch:
            raise UserError(
                f"--step: {planned.stage.name} has an adaptive mix, which decides the steps after "
                f"{plan.steps_per_stretch:,} as it trains. Name an earlier step, or another --stage."
            )
        planner = Planner(planned.sources, config, flop_cost_of(config, planned.blueprint))
        plan.add_stretch(1, Decision(factors={}, scores={}), planner, config.data)
    for slot in range(plan.packs_in(step)):
        for entry in plan.pack_entries(step, slot):
            index = planned.sources[entry["source"]].index
            file, row = index.locate(int(entry["row"]))
            yield StepSample(
                stage=planned.stage.name,
                pack=slot + 1,
                rank=slot % config.engine.packs_at_once(world_size) * config.engine.sequence_parallel,
                source=index.name,
                file=file,
                row=row,
                tokens=int(entry["tokens"]),
                tiles=int(entry["tiles"]),
                supervised=int(entry["supervised"]),
                frames=int(entry["videos"]) * int(entry["frames"]),
            )
