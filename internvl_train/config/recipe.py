"""The InternVL 2.5 recipe: what each stage trains, and the defaults that suit a run's size."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, fields
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from internvl_train.config.schema import Config, TrainConfig

PARTS = ("vision", "projector", "llm", "embeddings")
_TRAINED_PARTS = {1: {"projector"}, 1.5: {"vision", "projector"}, 2: set(PARTS)}
MIN_STEPS_PER_EPOCH = 50
ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-8


class TrainedParts(NamedTuple):
    """The parts whose own weights train, and the LoRA rank of those that train by adapters."""

    whole: tuple[str, ...]
    ranks: Mapping[str, int] = MappingProxyType({})

    @classmethod
    def in_stage(cls, stage: float) -> "TrainedParts":
        return cls(tuple(part for part in PARTS if part in _TRAINED_PARTS[stage]))

    @classmethod
    def of(cls, config: Config) -> "TrainedParts":
        train, ranks = config.train, config.train.lora_ranks
        frozen, unfrozen = set(train.freeze or ()), set(train.unfreeze or ())
        parts = _TRAINED_PARTS[train.stage] - _with_embeddings(set(ranks))
        if "llm" in ranks and config.model.new_tokens:  # No adapter reaches their rows.
            parts.add("embeddings")
        parts = (parts - _with_embeddings(frozen - set(ranks)) | _with_embeddings(unfrozen)) - frozen
        return cls(tuple(part for part in PARTS if part in parts), ranks)

    def touches(self, part: str) -> bool:
        return part in self.whole or part in self.ranks

    def __str__(self) -> str:
        whole = [part for part in self.whole if part != "embeddings" or "llm" not in self.whole]
        whole = [
            f"{part} without embeddings" if part == "llm" and "embeddings" not in self.whole else part for part in whole
        ]
        return ", ".join([*whole, *(f"{part} by LoRA of rank {rank}" for part, rank in self.ranks.items())])


def _with_embeddings(parts: Set[str]) -> set[str]:
    return {*parts, *["embeddings"] * ("llm" in parts)}


@dataclass(frozen=True)
class Optimization:
    """The settings that the recipe supplies when the config does not."""

    learning_rate: float
    warmup_steps: int
    weight_decay: float
    drop_path: float

    @classmethod
    def of(cls, resolved: TrainConfig) -> Self:
        return cls(**resolved.model_dump(include={field.name for field in fields(cls)}))


def recipe_packs_per_step(stage: float) -> int:
    return 1024 if stage == 1.5 else 512


def default_packs_per_step(stage: float, packs_per_epoch: float) -> int:
    """The recipe's batch, halved until an epoch has enough steps to learn from."""
    packs = recipe_packs_per_step(stage)
    while packs > 1 and packs * MIN_STEPS_PER_EPOCH > packs_per_epoch:
        packs //= 2
    return packs


def optimization(train: TrainConfig, steps: int, parameters: int, vision_parameters: int) -> Optimization:
    # The thresholds lie between the released sizes: 4B and 8B, 8B and 26B, InternViT-300M and 6B.
    defaults: dict[str, Any] = {
        "learning_rate": {1: 2e-4, 1.5: 1e-5, 2: 4e-5 if parameters < 12e9 else 2e-5}[train.stage],
        "warmup_steps": math.ceil(steps * 3 / 100) if train.stage == 2 else min(100, steps // 10),
        "weight_decay": 0.01 if parameters < 6e9 else 0.05,
        "drop_path": 0.0
        if train.stage == 1 and "vision" not in (train.unfreeze or ())
        else 0.1
        if vision_parameters < 2e9
        else 0.4,
    }
    return Optimization(**(defaults | train.model_dump(include=set(defaults), exclude_none=True)))
