"""Saves a finished stage: `model/`, and before it `adapter/` if the stage trained by LoRA."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from internvl_train.config import Config
from internvl_train.config.recipe import TrainedParts
from internvl_train.data.plan.plan import Plan
from internvl_train.distributed.context import DistributedContext
from internvl_train.io.atomic import remove_folder
from internvl_train.model import lora
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.formats.saving import save_model
from internvl_train.model.weight_map import Shapes, WeightMap
from internvl_train.train.engines import Engine


@dataclass(frozen=True)
class FinalModel:
    config: Config
    blueprint: Blueprint
    plan: Plan
    # For its settings. The engine has the weights.
    vlm: Any
    weights: WeightMap
    engine: Engine
    dtype: torch.dtype
    distributed: DistributedContext

    @property
    def _max_tiles(self) -> int:
        """A processor has one tile limit: that of the source that most tiles came from."""
        return self.config.data.max_tiles_of(self.plan.sources[np.argmax(self.plan.totals["tiles"])])

    def save(self, plain_shapes: Shapes) -> None:
        """`plain_shapes` are those from before any adapters were added."""
        folder, whole = self.config.output_dir, self.engine.whole
        if self.config.train.lora_ranks:
            trained = map(whole, lora.adapter_names(self.weights).values())
            self._together(trained, lambda: self._save_adapter(trained, folder / "adapter"))
        tensors = lora.merged_weights(list(plain_shapes), self.weights.shapes, whole, self.config.train)
        settings = self.dtype, self.blueprint, self._max_tiles, folder / "model"
        self._together(tensors, lambda: save_model(self.vlm, plain_shapes, tensors, *settings))

    def _together(self, tensors: Iterator[Tensor], write: Callable[[], None]) -> None:
        with torch.no_grad():
            if self.distributed.is_main:
                write()
            else:
                deque(tensors, maxlen=0)  # Every rank takes part in gathering.
        self.distributed.wait_for_all()

    def _save_adapter(self, tensors: Iterator[Tensor], folder: Path) -> None:
        model = self.config.model.model_dump(mode="json")
        for key in ("path", "vision", "llm"):
            if model[key] and (local := Path(model[key]).expanduser()).is_dir():
                model[key] = str(local.absolute())
        record = {"model": model, "seed": self.config.seed, "weights_fingerprint": self.blueprint.weights_fingerprint()}
        record |= {"max_tiles": self._max_tiles, "scales": lora.scales_of(self.config.train)}
        if folder.exists():  # The stage was stopped between its two saves.
            remove_folder(folder)
        lora.save_adapter(self.vlm, self.weights, tensors, record, TrainedParts.of(self.config), folder)
