"""The InternVL 2.5 recipe: what each stage trains, and the defaults that suit a run's size."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, fields, replace
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from internvl_train.config.sections import Config, TrainConfig

PARTS = ("vision", "projector", "llm", "embeddings")
ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8
MIN_STEPS_PER_EPOCH = 50
# These two were chosen by the runs in docs/results.md.
FINE_TUNING_SAMPLES_PER_STEP = 96
LORA_LEARNING_RATE = 2e-4
# The first is the recipe's. It has none for LoRA, which usually takes ten times as much, nor for distillation.
_PREFERENCE_LEARNING_RATE = 1e-6
_PREFERENCE_LORA_LEARNING_RATE = 1e-5
_DISTILLATION_LEARNING_RATE = 2e-4
# A step that is sized in samples has a multiple of this many packs, so that each GPU of a node has work.
GPUS_PER_NODE = 8

_TRAINED_PARTS_BY_STAGE = {1: {"projector"}, 1.5: {"vision", "projector"}, 2: set(PARTS)}
# These parameter counts lie between the released sizes: 4B and 8B, 8B and 26B, InternViT-300M and InternViT-6B.
_MEDIUM_MODEL_PARAMETERS = 6e9
_LARGE_MODEL_PARAMETERS = 12e9
_LARGE_VIT_PARAMETERS = 2e9


class TrainedParts(NamedTuple):
    """Which parts of the model train, and how."""

    # The parts whose weights train in full.
    whole: tuple[str, ...]
    # The LoRA rank of each part that trains by adapters.
    ranks: Mapping[str, int] = MappingProxyType({})

    @classmethod
    def in_stage(cls, stage: float) -> "TrainedParts":
        """Return what the recipe trains in stage 1, 1.5 or 2."""
        return cls(_in_model_order(_TRAINED_PARTS_BY_STAGE[stage]))

    @classmethod
    def of(cls, config: Config) -> "TrainedParts":
        """Return what the config's stage trains, once LoRA, `freeze` and `unfreeze` are applied."""
        train = config.train
        adapted = set(train.lora_ranks)
        frozen = set(train.freeze or ())
        unfrozen = set(train.unfreeze or ())

        parts = {"vision"} if train.objective == "distill" else _TRAINED_PARTS_BY_STAGE[train.stage]
        parts = parts - _with_embeddings(adapted)
        if "llm" in adapted and config.model.new_tokens:
            # No adapter reaches the embeddings of new tokens.
            parts.add("embeddings")
        parts -= _with_embeddings(frozen - adapted)
        parts |= _with_embeddings(unfrozen)
        # Frozen embeddings stay frozen in an unfrozen LLM.
        parts -= frozen
        return cls(_in_model_order(parts), train.lora_ranks)

    @property
    def is_lora_alone(self) -> bool:
        """Return whether there are adapters, and no layers that train whole, which LoRA's rate would ruin."""
        return bool(self.ranks) and "vision" not in self.whole and "llm" not in self.whole

    def touches(self, part: str) -> bool:
        """Return whether the part trains at all, in full or by adapters."""
        return part in self.whole or part in self.ranks

    def __str__(self) -> str:
        descriptions = []
        for part in self.whole:
            if part == "embeddings" and "llm" in self.whole:
                continue
            if part == "llm" and "embeddings" not in self.whole:
                descriptions.append("llm without embeddings")
            else:
                descriptions.append(part)
        descriptions += [f"{part} by LoRA of rank {rank}" for part, rank in self.ranks.items()]
        return ", ".join(descriptions)


def _in_model_order(parts: Set[str]) -> tuple[str, ...]:
    return tuple(part for part in PARTS if part in parts)


def _with_embeddings(parts: Set[str]) -> set[str]:
    """Add `embeddings` to parts that have `llm`, which in a config stands for both."""
    return {*parts, "embeddings"} if "llm" in parts else set(parts)


@dataclass(frozen=True)
class Optimization:
    """The settings that the recipe supplies when the config does not."""

    learning_rate: float
    warmup_steps: int
    weight_decay: float
    drop_path: float

    @classmethod
    def of(cls, resolved: TrainConfig) -> Self:
        """Return these settings from a config in which the recipe's defaults are already filled in."""
        return cls(**_optimization_settings(resolved))


def _optimization_settings(train: TrainConfig) -> dict[str, Any]:
    return train.model_dump(include={field.name for field in fields(Optimization)})


def resolve_optimization(config: Config, steps: int, parameters: int, vision_parameters: int) -> Optimization:
    """Return the config's settings, and where it has none, the recipe's for a run and a model of that size."""
    train = config.train
    is_lora = TrainedParts.of(config).is_lora_alone
    defaults = Optimization(
        learning_rate=LORA_LEARNING_RATE if is_lora else recipe_learning_rate(train.stage, parameters),
        warmup_steps=_default_warmup_steps(train.stage, steps),
        weight_decay=0.01 if parameters < _MEDIUM_MODEL_PARAMETERS else 0.05,
        drop_path=_default_drop_path(train, vision_parameters),
    )
    if train.learns_from_pairs:
        learning_rate = _PREFERENCE_LORA_LEARNING_RATE if is_lora else _PREFERENCE_LEARNING_RATE
        defaults = replace(defaults, learning_rate=learning_rate, weight_decay=0.05, drop_path=0.1)
    elif train.objective == "distill":
        defaults = replace(defaults, learning_rate=_DISTILLATION_LEARNING_RATE, weight_decay=0.05, drop_path=0.0)
    configured = {name: value for name, value in _optimization_settings(train).items() if value is not None}
    return replace(defaults, **configured)


def recipe_learning_rate(stage: float, parameters: int) -> float:
    if stage == 1:
        return 2e-4
    if stage == 1.5:
        return 1e-5
    return 4e-5 if parameters < _LARGE_MODEL_PARAMETERS else 2e-5


def _default_warmup_steps(stage: float, steps: int) -> int:
    """Return 3% of the run in stage 2, and otherwise 100 steps but at most a tenth of the run."""
    if stage == 2:
        return math.ceil(steps * 3 / 100)
    return min(100, steps // 10)


def _default_drop_path(train: TrainConfig, vision_parameters: int) -> float:
    if train.stage == 1 and "vision" not in (train.unfreeze or ()):
        return 0.0
    return 0.1 if vision_parameters < _LARGE_VIT_PARAMETERS else 0.4


def recipe_packs_per_step(stage: float) -> int:
    return 1024 if stage == 1.5 else 512


def default_packs_per_step(stage: float, packs_per_epoch: float) -> int:
    """Return the recipe's batch size, halved until an epoch has enough steps to learn from."""
    packs = recipe_packs_per_step(stage)
    while packs > 1 and packs * MIN_STEPS_PER_EPOCH > packs_per_epoch:
        packs //= 2
    return packs


def auto_samples_per_step(samples_per_epoch: int) -> int:
    """Return a fine-tune's batch size. Small data gets less, so that an epoch has enough steps to learn from."""
    return min(FINE_TUNING_SAMPLES_PER_STEP, max(GPUS_PER_NODE, samples_per_epoch // MIN_STEPS_PER_EPOCH))
