"""This saves a finished stage: `model/`, and before it `adapter/` if the stage trained by LoRA."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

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
from internvl_train.model.formats.trained_weights import StartRecord
from internvl_train.model.weight_map import Shapes, WeightMap
from internvl_train.train.engines import Engine


def start_record(config: Config, blueprint: Blueprint, plan: Plan, dtype: torch.dtype) -> StartRecord:
    """Return what an adapter or a checkpoint needs beside its weights to be a model."""
    # A run's folder and `best` stand for other weights later on, so the folder that they lead to now is recorded.
    names = {"path" if config.model.path else "vision": blueprint.base.name}
    if blueprint.llm:
        names["llm"] = blueprint.llm.name
    folders = {key: str(local_path(name).resolve()) for key, name in names.items() if local_path(name).is_dir()}
    # A processor has only one tile limit. It gets that of the source that most tiles came from.
    main_source = plan.sources[np.argmax(plan.totals["tiles"])]
    return StartRecord(
        model=config.model.model_copy(update=folders),
        seed=config.seed,
        weights_fingerprint=blueprint.weights_fingerprint(),
        max_tiles=config.data.max_tiles_of(main_source),
        scales=lora.adapter_scales(config.train),
        dtype="float32" if dtype == torch.float32 else "bfloat16",
        stage_folder=config.output_dir.resolve(),
        own_preprocessing=blueprint.preprocessing.own,
    )


@dataclass(frozen=True)
class FinalModel:
    """This gathers the trained model from the engine one tensor at a time, while rank 0 writes it."""

    config: Config
    blueprint: Blueprint
    record: StartRecord
    # Only its settings are used. The engine has the weights.
    vlm: PreTrainedModel
    weight_map: WeightMap
    engine: Engine
    dtype: torch.dtype
    distributed: DistributedContext

    def save(self, shapes_without_adapters: Shapes) -> None:
        """Save any adapters, and then the model with those merged into it. Every rank must call this."""
        gather_tensor = self._whole_tensor
        if self.config.train.lora_ranks:
            names_in_adapter = lora.adapter_names(self.weight_map, self.vlm.config, TrainedParts.of(self.config))
            adapter_tensors = (gather_tensor(name) for name in names_in_adapter.values())
            self._write_on_main(adapter_tensors, self._write_adapter)
            if not self.config.train.merge_lora:
                return

        def write_model(tensors: Iterator[Tensor]) -> None:
            folder = self.config.output_dir / "model"
            save_model(
                self.vlm, shapes_without_adapters, tensors, self.dtype, self.blueprint, self.record.max_tiles, folder
            )

        names = list(shapes_without_adapters)
        merged_tensors = lora.merged_weights(names, self.weight_map.shapes, gather_tensor, self.config.train)
        self._write_on_main(merged_tensors, write_model)

    def _whole_tensor(self, name: str) -> Tensor:
        left_out = self.weight_map.left_out
        return left_out[name] if name in left_out else self.engine.gather_tensor(name)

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
        record = self.record.model_dump(mode="json")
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
