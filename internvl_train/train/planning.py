"""From a stage's config to its plan and its resolved settings, without touching any weights."""

from dataclasses import asdict
from itertools import pairwise

from internvl_train.config import Config, TrainConfig
from internvl_train.config.recipe import TrainedParts, optimization, recipe_packs_per_step
from internvl_train.data.index.entry_table import EntryTable, build_entry_tables
from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.loader.reader import PackReader
from internvl_train.data.media.tile_grids import TileShape
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.data.plan.plan import Plan
from internvl_train.distributed.ranks import SINGLE_RANK, RankGroup
from internvl_train.errors import UserError
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.estimates.flops import training_cost
from internvl_train.model.layers import has_dynamic_rope, has_our_blocks

# Keeps the two kinds of sources apart in skipped.jsonl and in messages.
VALIDATION_PREFIX = "validation/"


def chat_format(blueprint: Blueprint) -> ChatFormat:
    return ChatFormat.of(blueprint.tokenizer, blueprint.system_prompt)


def tile_shape(blueprint: Blueprint) -> TileShape:
    return TileShape(blueprint.tile_size, blueprint.tokens_per_tile)


def cost_of(config: Config, blueprint: Blueprint, drop_path: float = 0) -> FlopCost:
    return training_cost(blueprint.sizes, TrainedParts.of(config), drop_path)


def measure_sources(config: Config, blueprint: Blueprint, distributed: RankGroup = SINGLE_RANK) -> list[EntryTable]:
    return build_entry_tables(config.data, chat_format(blueprint), tile_shape(blueprint), distributed)


def validation_config(config: Config) -> Config:
    """A run of one step over every validation sample, unaugmented, and the same whatever the seed."""
    sources = {
        VALIDATION_PREFIX + name: source.model_copy(update={"repeat_time": 1.0, "data_augment": False})
        for name, source in (config.data.validation or {}).items()
    }
    data = config.data.model_copy(update={"sources": sources, "balance": "none", "curriculum": []})
    train = TrainConfig(packs_per_step=2**40, loss_average=config.train.loss_average)
    return config.model_copy(update={"seed": 0, "data": data, "train": train})


def measure_validation(config: Config, blueprint: Blueprint, distributed: RankGroup = SINGLE_RANK) -> list[EntryTable]:
    return measure_sources(validation_config(config), blueprint, distributed) if config.data.validation else []


def pack_reader(plan: Plan, sources: list[EntryTable], config: Config, blueprint: Blueprint) -> PackReader:
    indexes = {source.name: source.index for source in sources}
    return PackReader(plan, indexes, config, chat_format(blueprint), tile_shape(blueprint))


def resolve(config: Config, blueprint: Blueprint, plan: Plan) -> Config:
    """The config with the recipe's and the model's choices written in."""
    train = config.train
    chosen = asdict(optimization(train, plan.steps, blueprint.sizes.count(), blueprint.sizes.parameters["vision"]))
    chosen["packs_per_step"] = train.packs_per_step or plan.packs_per_step
    model = {"tile_size": blueprint.tile_size, "system_prompt": blueprint.system_prompt}
    return config.model_copy(
        update={"train": train.model_copy(update=chosen), "model": config.model.model_copy(update=model)}
    )


def refuse_overlong(plan: Plan, config: Config, blueprint: Blueprint) -> None:
    """Past that length, a sample's positions would depend on the others in its pack, and on the packs before."""
    llm = blueprint.config.text_config
    if has_dynamic_rope(llm) and config.data.pack_tokens > (limit := llm.max_position_embeddings):
        longest = int(plan.entries["tokens"].max())
        if longest > limit:
            raise UserError(
                f"data.pack_tokens: a sample has {longest:,} tokens, and the LLM rescales positions past {limit:,}. "
                f"Set data.pack_tokens={limit}."
            )


def remarks(config: Config, blueprint: Blueprint, plan: Plan, world_size: int) -> list[str]:
    """What would surprise the author of `config` if nobody said it."""
    train, found = config.train, []
    recipe = recipe_packs_per_step(train.stage)
    if train.packs_per_step is None and plan.packs_per_step != recipe:
        found.append(
            f"The data is small for the recipe's {recipe} packs a step, so a step has {plan.packs_per_step}. "
            "Set train.packs_per_step to choose."
        )
    if idle := -plan.packs_per_step % world_size:
        found.append(
            f"{idle} of {world_size} ranks wait for the others in every step. "
            f"Set train.packs_per_step to a multiple of {world_size}."
        )
    if config.model.new_tokens and "embeddings" not in TrainedParts.of(config).whole:
        found.append(
            "The embeddings are frozen here, so new tokens learn nothing. train.unfreeze=embeddings trains them."
        )
    if config.engine.precision == "fp8" and not has_our_blocks(blueprint.config.text_config):
        found.append("This LLM runs on transformers' layers, which stay in bf16. Only the ViT can use FP8.")
    length = train.max_steps or len(plan.entries)
    starts = [*(phase.start for phase in config.data.curriculum), 1]
    for start, end in pairwise(starts):
        if round(start * length) == round(end * length):
            found.append(f"The run is too short for the curriculum's entry from {start:g}, which gets no step.")
    if train.warmup_steps is not None and train.warmup_steps > plan.steps:
        found.append(f"The run ends before its {train.warmup_steps} warm-up steps do.")
    return found
