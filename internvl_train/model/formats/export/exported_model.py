"""The model to export is mapped from its files, and what a run trained goes into each tensor as it is read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from internvl_train.config import ModelConfig
from internvl_train.config.documents import read_mapping
from internvl_train.errors import UserError
from internvl_train.io.paths import local_path
from internvl_train.model.blueprint import Blueprint, read_blueprint
from internvl_train.model.formats import internlm2
from internvl_train.model.formats.loading import memory_map_model, stored_tensors
from internvl_train.model.formats.pretrained import Tensors
from internvl_train.model.formats.remote_code import find_origin
from internvl_train.model.formats.run_states import find_state
from internvl_train.model.formats.trained_files import read_starting_blueprint
from internvl_train.model.formats.trained_weights import TrainedWeights

# A converter gets its tensors by transformers' names, through `ExportedModel.read` or `ExportedModel.read_meta`.
ReadTensor = Callable[[str], Tensor]
# It yields them, one at a time, with the names that they are written under.
NamedTensors = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class ExportedModel:
    """This is the model that an export reads: a saved model, or an adapter or a checkpoint with its base model."""

    # This is the name that the user gave, for messages.
    name: str
    blueprint: Blueprint
    vlm: Any
    # These lack what `trained` holds, and have the names that transformers gives them in memory.
    base_tensors: Tensors
    trained: TrainedWeights | None
    # This is the precision to write. None keeps each tensor's.
    dtype: torch.dtype | None

    @classmethod
    def open(cls, name: str, base: str | None, dtype: torch.dtype | None) -> Self:
        """Map the model or the saved state called `name`. `base` says where its starting model has moved to."""
        name = find_state(name)
        trained = TrainedWeights.open(local_path(name))
        if trained:
            if base and not trained.record.model.path:
                raise UserError(f"--base: {name} started from a ViT and an LLM, and no whole model. Remove the option.")
            blueprint = read_starting_blueprint(name, trained, moved_to=base)
            dtype = dtype or trained.dtype
        else:
            blueprint = read_blueprint(ModelConfig(path=name))
        if base and not trained:
            raise UserError(f"--base: {name} is no adapter or checkpoint. Remove the option.")
        vlm = memory_map_model(blueprint, seed=trained.record.seed if trained else 0)
        return cls(
            name=name, blueprint=blueprint, vlm=vlm, base_tensors=stored_tensors(vlm), trained=trained, dtype=dtype
        )

    @property
    def max_tiles(self) -> int:
        return self.trained.record.max_tiles if self.trained else self.blueprint.preprocessing.max_tiles

    def read(self, name: str) -> Tensor:
        """Return a tensor, as training left it."""
        tensor = self.base_tensors[name]
        return self.trained.apply_to(name, tensor) if self.trained else tensor

    def read_meta(self, name: str) -> Tensor:
        """Return a tensor without data that has the shape and the precision to write."""
        return torch.empty_like(self.base_tensors[name], dtype=self.dtype, device="meta")

    def origin_config(self) -> dict[str, Any]:
        """Return what the model's origin (see `remote_code.py`) has of a whole model's config, which may be nothing."""
        origin = find_origin(self.blueprint)
        if not origin:
            return {}
        config = read_mapping(origin / "config.json")
        if config.get("model_type") == internlm2.MODEL_TYPE:
            return {"llm_config": config}
        return config

    def original_llm_type(self) -> str:
        """Return the LLM's `model_type` in the original layout. Only its origin tells an InternLM2 from a Llama."""
        llm_config = self.origin_config().get("llm_config", {})
        return str(llm_config.get("model_type", self.vlm.config.text_config.model_type))
