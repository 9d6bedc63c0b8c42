"""This finds what would surprise the author of a stage's config. `train`, `plan` and `report` all say it."""

import re
from itertools import pairwise

from internvl_train.config import Config
from internvl_train.config.recipe import TrainedParts, recipe_packs_per_step
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.plan.plan import Plan
from internvl_train.data.sources.rows.fields import name_of
from internvl_train.data.sources.skipped import VALIDATION_PREFIX
from internvl_train.io.paths import local_path
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.formats.checkpoints import MANIFEST
from internvl_train.model.layers import has_our_blocks
from internvl_train.wording import counted, some_of

# Practitioners keep OCR data within these shares of a mix.
_LEAST_OCR_SHARE = 0.15
_MOST_OCR_SHARE = 0.4


def remarks(config: Config, blueprint: Blueprint, plan: Plan, sources: list[EntryTable], world_size: int) -> list[str]:
    """Return a line for each thing that would surprise the author of `config` if nobody said it."""
    train = config.train
    lines = [note for source in sources for note in source.index.notes]
    recipe_packs = recipe_packs_per_step(train.stage)
    if train.packs_per_step is None and train.samples_per_step:
        packs = min(plan.packs_per_step, plan.packs)
        samples = round(len(plan.entries) * packs / plan.packs)
        lines.append(
            f"A step has about {counted(samples, 'sample')} in {counted(packs, 'pack')}. "
            "Set train.samples_per_step to choose."
        )
    elif train.packs_per_step is None and plan.packs_per_step != recipe_packs:
        lines.append(
            f"The data is small for the recipe's {recipe_packs} packs a step, so a step has {plan.packs_per_step}. "
            "Set train.packs_per_step to choose."
        )
    packs_at_once = config.engine.packs_at_once(world_size)
    ranks_with_one_more_pack = plan.packs_per_step % packs_at_once * config.engine.sequence_parallel
    if ranks_with_one_more_pack:
        lines.append(
            f"{world_size - ranks_with_one_more_pack} of {world_size} ranks wait for the others in every step. "
            f"Set train.packs_per_step to a multiple of {packs_at_once}."
        )
    positions = getattr(blueprint.config.text_config, "max_position_embeddings", config.data.pack_tokens)
    if config.data.pack_tokens > positions and not blueprint.teacher:
        longest = plan.largest_sample(config.data).tokens
        if longest > positions:
            lines.append(
                f"A sample has {longest:,} tokens, and the LLM was made for {positions:,} positions "
                "(max_position_embeddings). It has to learn the later ones here, and servers refuse them by default."
            )
    lines += _remarks_on_preprocessing(config, blueprint, sources)
    if config.model.new_tokens and "embeddings" not in TrainedParts.of(config).whole:
        lines.append(
            "The embeddings are frozen here, so new tokens learn nothing. train.unfreeze=embeddings trains them."
        )
    if (local_path(blueprint.base.name) / MANIFEST).is_file():
        lines.append(
            f"This run's checkpoints will need {blueprint.base.name}, which its own run may prune. "
            "To be safe from that, `export` it, and start from the export."
        )
    source_prompts = {source.system_prompt for source in config.data.sources.values()}
    if None not in source_prompts and blueprint.system_prompt not in source_prompts:
        lines.append("The saved model will not know the sources' `system_prompt`. It keeps model.system_prompt.")
    if config.engine.precision == "fp8" and not has_our_blocks(blueprint.config.text_config):
        lines.append("This LLM runs on transformers' layers, which stay in bf16. Only the ViT can use FP8.")
    # A curriculum's phases start at shares of the run, which counts in steps if it has a limit, and else in samples.
    run_length = train.max_steps or len(plan.entries)
    phase_bounds = [*(phase.start for phase in config.data.curriculum), 1]
    for start, end in pairwise(phase_bounds):
        if round(start * run_length) == round(end * run_length):
            lines.append(f"The run is too short for the curriculum's entry from {start:g}, which gets no step.")
    if train.warmup_steps is not None and train.warmup_steps > plan.steps:
        lines.append(f"The run ends before its {train.warmup_steps} warm-up steps do.")
    return lines + _remarks_on_the_mix(config, plan, sources)


def _remarks_on_preprocessing(config: Config, blueprint: Blueprint, sources: list[EntryTable]) -> list[str]:
    earlier = blueprint.earlier_preprocessing
    lines = []
    if not blueprint.family.has_separate_tiles:
        tile = blueprint.tile_shape
        lines.append(
            f"{blueprint.family.name} keeps pictures whole. A sample's images get up to "
            f"{config.data.max_tiles * tile.per_unit:,} {tile.noun}s (data.max_tiles x {tile.per_unit}), and a pack "
            f"{config.data.pack_tiles * tile.per_unit:,} (data.pack_tiles x {tile.per_unit})."
        )
        settings = {"data.tile_overlap": config.data.tile_overlap, "train.drop_path": config.train.drop_path}
        lines += [f"{key} is for separate tiles, and is not used." for key, value in settings.items() if value]
    if earlier and earlier.tile_overlap and earlier.tile_overlap != config.data.tile_overlap:
        lines.append(
            f"The model has learned from other tiles. To keep them, set data.tile_overlap={earlier.tile_overlap}."
        )
    if earlier and earlier.frames_by_motion and not any(source.frame_limits.by_motion for source in sources):
        lines.append("The model has learned from frames by motion. To keep those, set data.frame_sampling=motion.")
    return lines


def _remarks_on_the_mix(config: Config, plan: Plan, sources: list[EntryTable]) -> list[str]:
    data = config.data
    lines = []
    if left_out := [name for name in data.sources if name not in plan.sources]:
        lines.append(f"These sources have no picture, and are left out: {some_of(left_out)}.")
    samples_by_source = dict(zip(plan.sources, plan.totals["samples"], strict=True))
    ocr_samples = [samples for name, samples in samples_by_source.items() if _is_ocr(data.sources[name].category)]
    ocr_share = sum(ocr_samples) / len(plan.entries)
    if ocr_samples and not _LEAST_OCR_SHARE <= ocr_share <= _MOST_OCR_SHARE:
        lines.append(
            f"OCR data is {ocr_share:.1%} of the samples, where {_LEAST_OCR_SHARE:.0%} to {_MOST_OCR_SHARE:.0%} is "
            "usual in a general mix. A source's `repeat_time` changes its share."
        )
    if data.adaptive_mix is None:
        return lines

    every = data.adaptive_mix.every
    if every >= plan.steps:
        return [*lines, f"The run ends within {every:,} steps, so its mix never adapts. Lower data.adaptive_mix.every."]
    lines.append(f"The mix adapts every {counted(every, 'step')}, so the counts of samples and packs are a forecast.")
    categories = data.validation_categories()
    validated = [source.name.removeprefix(VALIDATION_PREFIX) for source in sources if source.name not in plan.sources]
    if unscored := set(map(data.category_of, plan.sources)) - {categories[name] for name in validated}:
        lines.append(f"These categories have no validation samples, and keep their share: {some_of(sorted(unscored))}.")
    return lines


def _is_ocr(category: str | None) -> bool:
    """Return whether a category has OCR as a word of its own, as `ocr` and `Document-OCR` do."""
    return "ocr" in re.findall("[a-z]+", name_of(category or ""))
