"""This settles the defaults that depend on the starting weights, or on what a run has begun with.

A started run and its branches go on with what they have, also where a later release would choose otherwise.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from internvl_train.config import Config, Stage
from internvl_train.config.recipe import TrainedParts, recipe_learning_rate
from internvl_train.distributed.ranks import SINGLE_RANK, RankGroup
from internvl_train.errors import DamagedFile
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.formats.checkpoints import read_manifest
from internvl_train.train.identity import Identity
from internvl_train.train.run_folder import started_identity

_GROUNDING_TOKENS = ["<ref>", "</ref>", "<box>", "</box>"]
_SAMPLES_PER_STEP_KEY = "train.samples_per_step"


def settle_defaults(stage: Stage, blueprint: Blueprint, distributed: RankGroup = SINGLE_RANK) -> Stage:
    """Return the stage with those defaults written into its config."""
    choices = distributed.on_main(lambda: _choose(stage.config, blueprint))
    train = stage.config.train.model_copy(update=choices)
    return replace(stage, config=stage.config.model_copy(update={"train": train}))


def _choose(config: Config, blueprint: Blueprint) -> dict[str, Any]:
    train = config.train
    own_identity = started_identity(config)
    started = own_identity or _identity_of_origin(config)
    choices: dict[str, Any] = {}

    began_with_frozen_embeddings = started and "embeddings" not in (started.get("train.unfreeze") or ())
    if not began_with_frozen_embeddings and _lora_needs_the_embeddings(config, blueprint):
        choices["unfreeze"] = [*(train.unfreeze or ()), "embeddings"]
    if not started:
        return choices

    # A branch has a plan of its own, and may size its steps anew, unless its origin is from before that setting.
    began_with_full_packs = (
        not started.get(_SAMPLES_PER_STEP_KEY) if own_identity else _SAMPLES_PER_STEP_KEY not in started
    )
    if train.samples_per_step == "auto" and began_with_full_packs:
        choices["samples_per_step"] = None
    recipe_rate = recipe_learning_rate(train.stage, blueprint.sizes.count())
    if train.learning_rate is None and started.get("train.learning_rate") == recipe_rate:
        choices["learning_rate"] = recipe_rate
    return choices


def _identity_of_origin(config: Config) -> Identity:
    if config.branch.checkpoint and config.branch.checkpoint.is_dir():
        with suppress(DamagedFile):  # Opening the run reports it.
            return read_manifest(config.branch.checkpoint).identity
    return {}


def _lora_needs_the_embeddings(config: Config, blueprint: Blueprint) -> bool:
    """Return whether the LLM trains by LoRA, and its grounding tokens still have the equal rows that they began with.

    No adapter could teach the model to tell those apart.
    """
    trained = TrainedParts.of(config)
    if "llm" not in trained.ranks or "embeddings" in (*trained.whole, *(config.train.freeze or ())):
        return False
    if not set(_GROUNDING_TOKENS) <= set(blueprint.family.own_tokens):
        return False
    token_ids = blueprint.tokenizer.convert_tokens_to_ids(_GROUNDING_TOKENS)
    if set(token_ids) & set(blueprint.new_token_ids):
        return True
    embeddings = (blueprint.llm or blueprint.base).embeddings_if_downloaded()
    return embeddings is not None and len(embeddings[token_ids].unique(dim=0)) < len(token_ids)
