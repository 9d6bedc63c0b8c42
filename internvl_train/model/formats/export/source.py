"""The model that is exported: mapped from its files, with an adapter merged into each tensor as it is read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from internvl_train.config import ModelConfig
from internvl_train.errors import UserError
from internvl_train.model.blueprint import Blueprint, read_blueprint
from internvl_train.model.formats.loading import map_model
from internvl_train.model.formats.pretrained import Tensors
from internvl_train.model.lora import RECORD, Adapter
from internvl_train.model.weight_map import stored_shapes


@dataclass(frozen=True)
class Source:
    name: str
    blueprint: Blueprint
    vlm: Any
    # Under the names that transformers gives them in memory.
    stored: Tensors
    adapter: Adapter | None
    # None keeps each tensor's own.
    dtype: torch.dtype | None

    @classmethod
    def open(cls, name: str, base: str | None, dtype: torch.dtype | None) -> Self:
        folder = Path(name).expanduser()
        adapter = Adapter.read(folder) if (folder / RECORD).is_file() else None
        if base and not (adapter and adapter.model.path):
            raise UserError(f"--base: {name} is not the `adapter` folder of a run on a whole model. Remove the option.")
        settings = adapter.model if adapter else ModelConfig(path=name)
        try:
            blueprint = read_blueprint(settings.model_copy(update={"path": base}) if base else settings)
        except UserError as error:
            hint = f"\n{name} was trained on that model. If it has moved, name it with --base."
            raise UserError(f"{error}{hint * bool(adapter and not base)}") from None
        if adapter and blueprint.weights_fingerprint() != adapter.weights_fingerprint:
            raise UserError(
                f"{name}: was trained on other weights than {blueprint.base.name} has. Name its own model with --base."
            )
        vlm = map_model(blueprint, adapter.seed if adapter else 0)
        tensors = vlm.state_dict()
        return cls(name, blueprint, vlm, {own: tensors[own] for own in stored_shapes(vlm)}, adapter, dtype)

    @property
    def max_tiles(self) -> int:
        return self.adapter.max_tiles if self.adapter else self.blueprint.preprocessing.max_tiles

    def empty(self, name: str) -> Tensor:
        return torch.empty_like(self.stored[name], dtype=self.dtype, device="meta")

    def read(self, name: str) -> Tensor:
        return self.adapter.applied(name, self.stored[name]) if self.adapter else self.stored[name]
