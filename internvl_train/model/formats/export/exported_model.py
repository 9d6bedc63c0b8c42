"""The model to export is mapped from its files, and an adapter is merged into each tensor as that is read."""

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
from internvl_train.model.formats.loading import memory_map_model
from internvl_train.model.formats.pretrained import Tensors
from internvl_train.model.formats.remote_code import find_origin
from internvl_train.model.lora import RECORD_FILE, SavedAdapter
from internvl_train.model.weight_map import stored_shapes

# A converter gets its tensors by transformers' names, through `ExportedModel.read` or `ExportedModel.read_meta`.
ReadTensor = Callable[[str], Tensor]
# It yields them, one at a time, with the names that they are written under.
NamedTensors = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class ExportedModel:
    """This is the model that an export reads: a saved model, or a saved adapter with its base model."""

    # This is the name that the user gave, for messages.
    name: str
    blueprint: Blueprint
    vlm: Any
    # These lack the adapter, and have the names that transformers gives them in memory.
    base_tensors: Tensors
    adapter: SavedAdapter | None
    # This is the precision to write. None keeps each tensor's.
    dtype: torch.dtype | None

    @classmethod
    def open(cls, name: str, base: str | None, dtype: torch.dtype | None) -> Self:
        """Map the model or adapter called `name`. `base` says where an adapter's base model has moved to."""
        folder = local_path(name)
        adapter = SavedAdapter.read(folder) if (folder / RECORD_FILE).is_file() else None
        if base and not (adapter and adapter.model.path):
            raise UserError(f"--base: {name} is not the `adapter` folder of a run on a whole model. Remove the option.")
        blueprint = _read_base_blueprint(name, adapter, base) if adapter else read_blueprint(ModelConfig(path=name))

        vlm = memory_map_model(blueprint, seed=adapter.seed if adapter else 0)
        state = vlm.state_dict()
        base_tensors = {tensor_name: state[tensor_name] for tensor_name in stored_shapes(vlm)}
        return cls(name=name, blueprint=blueprint, vlm=vlm, base_tensors=base_tensors, adapter=adapter, dtype=dtype)

    @property
    def max_tiles(self) -> int:
        return self.adapter.max_tiles if self.adapter else self.blueprint.preprocessing.max_tiles

    def read(self, name: str) -> Tensor:
        """Return a tensor, with the adapter merged into it."""
        tensor = self.base_tensors[name]
        return self.adapter.apply_to(name, tensor) if self.adapter else tensor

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


def _read_base_blueprint(adapter_name: str, adapter: SavedAdapter, base: str | None) -> Blueprint:
    """Return the blueprint of the model that the adapter was trained on, and refuse any other weights."""
    if base:
        blueprint = read_blueprint(adapter.model.model_copy(update={"path": base}))
    else:
        try:
            blueprint = read_blueprint(adapter.model)
        except UserError as error:
            raise UserError(
                f"{error}\n{adapter_name} was trained on that model. If it has moved, name it with --base."
            ) from None
    if blueprint.weights_fingerprint() != adapter.weights_fingerprint:
        raise UserError(
            f"{adapter_name}: was trained on other weights than {blueprint.base.name} has. "
            "Name its own model with --base."
        )
    return blueprint
