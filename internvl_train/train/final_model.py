"""This saves a finished stage: `model/`, and before it `adapter/` if the stage trained by LoRA."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import InternVLForConditionalGeneration

from internvl_train.config import Config
from internvl_train.config.recipe import TrainedParts
from internvl_train.data.plan.plan import Plan
from internvl_train.distributed.context import DistributedContext
from internvl_train.io.atomic import draft_folder, remove_folder
from internvl_train.io.owned_files import OwnedFiles, files_under
from internvl_train.io.paths import local_path
from internvl_train.model import lora
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.formats.saving import save_model
from internvl_train.model.weight_map import Shapes, WeightMap
from internvl_train.train.engines import Engine


@dataclass(frozen=True)
class FinalModel:
    """This gathers the trained model from the engine one tensor at a time, while rank 0 writes it."""

    config: Config
    blueprint: Blueprint
    plan: Plan
    # Only its settings are used. The engine has the weights.
    vlm: InternVLForConditionalGeneration
    weight_map: WeightMap
    engine: Engine
    dtype: torch.dtype
    distributed: DistributedContext

    def save(self, shapes_without_adapters: Shapes) -> None:
        """Save any adapters, and then the model with those merged into it. Every rank must call this."""
        gather_tensor = self.engine.gather_tensor
        if self.config.train.lora_ranks:
            adapter_tensors = (gather_tensor(name) for name in lora.adapter_names(self.weight_map).values())
            self._write_on_main(adapter_tensors, self._write_adapter)

        def write_model(tensors: Iterator[Tensor]) -> None:
            folder = self.config.output_dir / "model"
            save_model(self.vlm, shapes_without_adapters, tensors, self.dtype, self.blueprint, self._max_tiles, folder)

        names = list(shapes_without_adapters)
        merged_tensors = lora.merged_weights(names, self.weight_map.shapes, gather_tensor, self.config.train)
        self._write_on_main(merged_tensors, write_model)

    @property
    def _max_tiles(self) -> int:
        """Return the tile limit of the source that most tiles came from, as a processor has only one limit."""
        source_name = self.plan.sources[np.argmax(self.plan.totals["tiles"])]
        return self.config.data.max_tiles_of(source_name)

    def _write_on_main(self, tensors: Iterator[Tensor], write: Callable[[Iterator[Tensor]], None]) -> None:
        """Let rank 0 write the tensors. Each is gathered as it is drawn, so the other ranks must draw them too."""
        with torch.no_grad():
            if self.distributed.is_main:
                write(tensors)
            else:
                for tensor in tensors:
                    del tensor  # It is freed before the next one is gathered.
        self.distributed.barrier()

    def _write_adapter(self, tensors: Iterator[Tensor]) -> None:
        base_model = self.config.model.model_dump(mode="json")
        for key in ("path", "vision", "llm"):
            if base_model[key]:
                local_folder = local_path(base_model[key])
                if local_folder.is_dir():
                    base_model[key] = str(local_folder.absolute())
        record = {
            "model": base_model,
            "seed": self.config.seed,
            "weights_fingerprint": self.blueprint.weights_fingerprint(),
            "max_tiles": self._max_tiles,
            "scales": lora.adapter_scales(self.config.train),
        }
        folder = self.config.output_dir / "adapter"
        owned_files = OwnedFiles(folder.parent)
        with draft_folder(folder) as draft:
            trained = TrainedParts.of(self.config)
            lora.save_adapter(self.vlm, self.weight_map, tensors, record, trained, draft / folder.name)
            owned_files.refuse_foreign([folder.name])
            owned_files.add(draft, files_under(draft, [folder.name]))
            if folder.exists():  # The stage was stopped between its two saves.
                remove_folder(folder)
            (draft / folder.name).rename(folder)
