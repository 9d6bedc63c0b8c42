"""What the trainers are compared on: a model with random weights, a stage, and the packs of one step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from transformers import InternVLConfig

from benchmarks.real_shapes import model_config, sample_sizes
from internvl_train.config.recipe import TrainedParts
from internvl_train.data import plan_packs
from internvl_train.data.loader.pack import LoadedSample
from internvl_train.data.loader.random_packs import random_samples
from internvl_train.data.plan.loss_weights import total_weight
from internvl_train.data.plan.plan import entry_sizes
from internvl_train.data.tables import Table
from internvl_train.model.estimates.flops import training_cost
from internvl_train.model.estimates.sizes import ModelSizes
from internvl_train.model.shallow import random_model, random_pack_format

# Takes one training step, and returns its loss.
Step = Callable[[], float]

LEARNING_RATE = 1e-6
# The models and stages that the goals for an H100 are about.
H100_RUNS = [("1B", 2), ("2B", 2), ("8B", 1)]


@dataclass
class Task:
    model: str
    stage: float
    entries: list[Table]
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(
        cls, model: str, stage: float, pack_tokens: int, packs: int, device: torch.device, dtype: torch.dtype
    ) -> Self:
        """Pack the `sft` mix at 48 tiles a pack. Below 16,384 tokens a pack, its texts shrink in proportion."""
        config = model_config(model)
        entries = sample_sizes("sft", 2000, config.image_seq_length, pack_tokens / 16384)
        cost = training_cost(ModelSizes.of(config), TrainedParts.in_stage(stage)).of(entries)
        planned = plan_packs(entries["tokens"], entries["tiles"], max_tokens=pack_tokens, max_tiles=48, cost=cost)
        return cls(model, stage, [entries[pack] for pack in planned][50 : 50 + packs], device, dtype)

    @property
    def title(self) -> str:
        return f"{self.model}, stage {self.stage:g}"

    @cached_property
    def packs(self) -> list[list[LoadedSample]]:
        pack_format = random_pack_format(self.config)
        vocabulary = self.config.text_config.vocab_size
        return [
            random_samples(entry_sizes(pack), pack_format, vocabulary, seed) for seed, pack in enumerate(self.entries)
        ]

    @property
    def config(self) -> InternVLConfig:
        return model_config(self.model)

    @cached_property
    def sizes(self) -> ModelSizes:
        return ModelSizes.of(self.config)

    def new_model(self, device: torch.device | None = None) -> Any:
        """Return transformers' model, with the same weights in each call."""
        torch.manual_seed(0)
        return random_model(self.config, device or self.device, self.dtype)

    def total(self, key: str) -> int:
        return int(np.concatenate(self.entries)[key].sum())

    @property
    def flops(self) -> float:
        return float(
            training_cost(self.sizes, TrainedParts.in_stage(self.stage)).of(np.concatenate(self.entries)).sum()
        )

    @cached_property
    def denominator(self) -> float:
        return total_weight(np.concatenate(self.entries), "square")
