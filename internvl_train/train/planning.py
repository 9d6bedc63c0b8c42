"""This leads from a stage's config to its plan and its resolved settings, without touching any weights.

`train`, `plan` and `report` all go through these functions, so they agree on what a run will do.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

from internvl_train.config import Config, TrainConfig
from internvl_train.config.recipe import TrainedParts, resolve_optimization
from internvl_train.data.index.entry_table import EntryTable, build_entry_tables
from internvl_train.data.index.holding_out import hold_out
from internvl_train.data.loader.reader import PackReader
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.data.plan.plan import Plan
from internvl_train.data.plan.planner import write_plan
from internvl_train.data.sources.skipped import VALIDATION_PREFIX
from internvl_train.distributed.ranks import SINGLE_RANK, RankGroup
from internvl_train.errors import UserError
from internvl_train.io.atomic import DRAFT_PATTERN, atomic_folder, draft_folder, remove_folder
from internvl_train.io.cache import cache_folder
from internvl_train.io.owned_files import first_unexpected, not_ours_error
from internvl_train.io.seals import SEAL_SUFFIX, seal_folder
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.estimates.flops import training_cost
from internvl_train.model.layers import unscaled_positions

_MORE_PACKS_THAN_ANY_DATA_HAS = 2**40
_FILES_OF_A_PLAN = (
    "entries.bin",
    "packs.bin",
    "steps.bin",
    "plan.json",
    "media-*.bin",
    "compared.json",
    SEAL_SUFFIX,
    DRAFT_PATTERN,
)


def flop_cost_of(config: Config, blueprint: Blueprint, drop_path: float = 0) -> FlopCost:
    """Return the FLOPs that each token and tile costs when this stage trains this model."""
    return training_cost(blueprint.sizes, TrainedParts.of(config), drop_path)


def measure_sources(config: Config, blueprint: Blueprint, distributed: RankGroup = SINGLE_RANK) -> list[EntryTable]:
    """Return each training source's entries, which count every sample's tokens and tiles. The index is cached."""
    data = config.data
    if config.train.objective == "distill":
        sources = {name: source.for_pictures_alone() for name, source in data.sources.items()}
        data = data.model_copy(update={"sources": sources})
    needs_pairs = config.train.learns_from_pairs
    return build_entry_tables(data, blueprint.chat_format, blueprint.tile_shape, distributed, needs_pairs)


def validation_config(config: Config) -> Config:
    """Return the config of one step over every validation sample, unaugmented, and the same whatever the seed."""
    if isinstance(config.data.validation, dict):
        held_out = {name: source.for_held_out_data() for name, source in config.data.validation.items()}
    else:
        held_out = config.data.sources
    sources = {VALIDATION_PREFIX + name: source.as_validation() for name, source in held_out.items()}
    data = config.data.model_copy(
        update={"sources": sources, "balance": "none", "curriculum": [], "adaptive_mix": None}
    )
    train = TrainConfig(
        packs_per_step=_MORE_PACKS_THAN_ANY_DATA_HAS,
        objective=config.train.objective,
        loss_average=config.train.loss_average,
    )
    return config.model_copy(update={"seed": 0, "data": data, "train": train})


def measure_data(
    config: Config, blueprint: Blueprint, distributed: RankGroup = SINGLE_RANK
) -> tuple[list[EntryTable], list[EntryTable]]:
    """Return the entries of each source to train on, and of each source to validate on."""
    sources = measure_sources(config, blueprint, distributed)
    if config.data.held_out_share:
        return distributed.on_main(partial(hold_out, sources, config.data.held_out_share))
    if config.data.validation:
        return sources, measure_sources(validation_config(config), blueprint, distributed)
    return sources, []


def replace_plan(folder: Path, sources: list[EntryTable], config: Config, flop_cost: FlopCost) -> None:
    """Write a new plan into the folder, in place of any that is there."""
    if foreign_file := first_unexpected(folder, _FILES_OF_A_PLAN):
        raise not_ours_error(foreign_file)
    if folder.exists():
        remove_folder(folder)
    with atomic_folder(folder) as draft:
        write_plan(draft, sources, config, flop_cost)
        seal_folder(draft)


@contextmanager
def trial_plan(sources: list[EntryTable], config: Config, blueprint: Blueprint) -> Iterator[Plan]:
    """Yield the plan that a new run would have, from a folder that is deleted on exit."""
    # The plan goes into the cache, since the system's temporary folder may be in memory.
    with draft_folder(cache_folder(config.data.cache_dir) / "plan") as folder:
        write_plan(folder, sources, config, flop_cost_of(config, blueprint))
        yield Plan(folder)


def pack_reader(plan: Plan, sources: list[EntryTable], config: Config, blueprint: Blueprint) -> PackReader:
    """Return a reader of the plan's packs, each in one pass."""
    indexes = {source.name: source.index for source in sources}
    return PackReader(plan, indexes, config, blueprint.chat_format, blueprint.tile_shape)


def resolve_config(config: Config, blueprint: Blueprint, plan: Plan) -> Config:
    """Return the config with the recipe's and the model's choices written in."""
    sizes = blueprint.sizes
    train_choices = asdict(resolve_optimization(config, plan.steps, sizes.count(), sizes.parameters["vision"]))
    if not blueprint.family.has_separate_tiles:
        train_choices["drop_path"] = 0.0
    # Only the setting that sized the steps is kept, so that the resolved config gives the same plan.
    if config.train.packs_per_step or not config.train.samples_per_step:
        train_choices["packs_per_step"] = config.train.packs_per_step or plan.packs_per_step
        train_choices["samples_per_step"] = None
    for name in ("save_steps", "validate_steps"):
        interval = getattr(config.train, name)
        if isinstance(interval, float):
            train_choices[name] = math.ceil(round(interval * plan.steps, 6))
    model_choices = {"tile_size": blueprint.tile_size, "system_prompt": blueprint.system_prompt}
    train = config.train.model_copy(update=train_choices)
    model = config.model.model_copy(update=model_choices)
    return config.model_copy(update={"train": train, "model": model})


def _longest_sample_allowed(config: Config, blueprint: Blueprint) -> int:
    """Return how many tokens the LLM takes without rescaling, which only one with dynamic RoPE or LongRoPE does.

    Past that length, a sample's positions would depend on the others in its pack, and on the packs before.
    """
    limit = None if blueprint.teacher else unscaled_positions(blueprint.config.text_config)
    return limit or config.data.pack_tokens


def refuse_overlong_sources(sources: list[EntryTable], config: Config, blueprint: Blueprint) -> None:
    """Refuse a stage that has no plan yet, if that would hold a sample that is too long for the LLM."""
    limit = _longest_sample_allowed(config, blueprint)
    if config.data.pack_tokens > limit and any(source.entries["tokens"].max() > limit for source in sources):
        with trial_plan(sources, config, blueprint) as plan:  # A short run may never get to that sample.
            refuse_overlong(plan, config, blueprint)


def refuse_overlong(plan: Plan, config: Config, blueprint: Blueprint) -> None:
    """Refuse a plan with a sample that is too long for the LLM."""
    limit = _longest_sample_allowed(config, blueprint)
    if config.data.pack_tokens <= limit:
        return
    longest = plan.largest_sample(config.data).tokens
    if longest > limit:
        raise UserError(
            f"data.pack_tokens: a sample of {config.output_dir} has {longest:,} tokens, and the LLM rescales positions "
            f"past {limit:,}. Set data.pack_tokens={limit}."
        )
