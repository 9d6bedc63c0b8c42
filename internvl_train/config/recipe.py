"""The InternVL 2.5 recipe: what each stage trains, and the defaults that suit a run's size."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

from internvl_train.config.schema import TrainConfig

TRAINED_PARTS = {1: ("projector",), 1.5: ("vision", "projector"), 2: ("vision", "projector", "llm")}
MIN_STEPS_PER_EPOCH = 50
ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-8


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
        "drop_path": 0.0 if train.stage == 1 else 0.1 if vision_parameters < 2e9 else 0.4,
    }
    return Optimization(**(defaults | train.model_dump(include=set(defaults), exclude_none=True)))
