"""LoRA through peft: adding adapters, saving them as peft does, and merging them one weight at a time."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from internvl_train.config import ModelConfig, TrainConfig
from internvl_train.config.documents import read_mapping
from internvl_train.config.recipe import TrainedParts
from internvl_train.errors import UserError
from internvl_train.io.atomic import atomic_folder
from internvl_train.model.formats.pretrained import read_tensors
from internvl_train.model.formats.renaming import EMBEDDINGS, HEAD, LLM, PROJECTOR, VISION, part_of
from internvl_train.model.formats.weight_files import write_file
from internvl_train.model.layers import layers_of
from internvl_train.model.weight_map import WeightMap

# Covers the record, which names the model that an adapter belongs to. The other two files are peft's.
ADAPTER_FORMAT = 1
RECORD, _WEIGHTS = "internvl_train.json", "adapter_model.safetensors"
_STORED_PREFIX = "base_model.model."
_MODULES = {"vision": [VISION], "projector": [PROJECTOR], "llm": [LLM], "embeddings": [EMBEDDINGS, HEAD]}

TensorOf = Callable[[str], Tensor]


def adaptable(part: nn.Module) -> list[nn.Linear]:
    return [module for layer in layers_of(part) for module in layer.modules() if isinstance(module, nn.Linear)]


def scales_of(train: TrainConfig) -> dict[str, float]:
    """By part, what its adapters' product is multiplied with."""
    return {part: (train.lora_alpha or 2 * rank) / rank for part, rank in train.lora_ranks.items()}


def _peft_config(vlm: Any, train: TrainConfig) -> Any:
    from peft import LoraConfig

    parts, scales = {"vision": vlm.model.vision_tower, "llm": vlm.model.language_model}, scales_of(train)
    targets = {module for part in scales for module in adaptable(parts[part])}
    names = [name for name, module in vlm.named_modules() if module in targets]
    # One pattern for each part, where peft's own lists would match the ViT's `q_proj` and the LLM's alike.
    endings = {part: sorted({name.rpartition(".")[2] for name in names if part_of(name) == part}) for part in scales}
    patterns = {part: _MODULES[part][0].replace(".", r"\.") + rf".*\.({'|'.join(endings[part])})" for part in scales}
    ranks = {patterns[part]: rank for part, rank in train.lora_ranks.items()}
    alphas = {patterns[part]: scales[part] * rank for part, rank in train.lora_ranks.items()}
    first = next(iter(ranks))
    return LoraConfig(
        target_modules="|".join(ranks),
        r=ranks.pop(first),
        lora_alpha=alphas.pop(first),
        rank_pattern=ranks,
        alpha_pattern=alphas,
        lora_dropout=train.lora_dropout or 0.0,
    )


def add_adapters(vlm: Any, train: TrainConfig, seed: int) -> None:
    """To every linear layer in the layers of the parts that have a rank. They start as no change."""
    from peft import inject_adapter_in_model

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        inject_adapter_in_model(_peft_config(vlm, train), vlm)


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def _merged(name: str, weight: Tensor, down: Tensor, up: Tensor, scales: Mapping[str, float]) -> Tensor:
    return torch.addmm(weight.float(), up.float(), down.float(), alpha=scales[part_of(name)])


def merged_weights(
    names: list[str], shapes: Mapping[str, Any], whole: TensorOf, train: TrainConfig
) -> Iterator[Tensor]:
    """`names` are those from before the adapters were added, and `shapes` has those from after."""
    for name in names:
        module, _, kind = name.rpartition(".")
        if name in shapes:
            yield whole(name)
        elif kind == "weight":
            tensors = (whole(f"{module}.{own}.weight") for own in ("base_layer", "lora_A.default", "lora_B.default"))
            yield _merged(name, next(tensors), next(tensors), next(tensors), scales_of(train))
        else:
            yield whole(f"{module}.base_layer.{kind}")


def adapter_names(weights: WeightMap) -> dict[str, str]:
    """Return every trained tensor's name in the model, by its name in peft's file."""
    trained = list(weights.trained_names)
    if any(part_of(name) == "llm" and not is_adapter(name) for name in trained):
        trained.append(EMBEDDINGS)  # Even if frozen, as peft loads the whole module that holds them.
    return {_STORED_PREFIX + name.replace(".default.", "."): name for name in trained}


def save_adapter(
    vlm: Any,
    weights: WeightMap,
    tensors: Iterator[Tensor],
    record: dict[str, Any],
    trained: TrainedParts,
    folder: Path,
) -> None:
    """`tensors` follows `adapter_names`. Parts that trained whole are saved with the adapters."""
    config = vlm.peft_config["default"]
    modules = [prefix.removesuffix(".weight").rstrip(".") for part in trained.whole for prefix in _MODULES[part]]
    config.modules_to_save = [
        name for name in modules if "llm" not in trained.whole or name + ".weight" != EMBEDDINGS
    ] or None
    config.base_model_name_or_path, config.inference_mode = record["model"]["path"], True
    with atomic_folder(folder) as draft:
        names = adapter_names(weights).items()
        shapes = weights.shapes
        specs = {stored: (shapes.get(name) or shapes[EMBEDDINGS], torch.float32) for stored, name in names}
        write_file(draft / _WEIGHTS, specs, tensors)
        config.save_pretrained(str(draft))
        (draft / RECORD).write_text(json.dumps({"format": ADAPTER_FORMAT, **record}, indent=2))


@dataclass(frozen=True)
class Adapter:
    """A run's `adapter/`."""

    model: ModelConfig
    seed: int
    weights_fingerprint: str
    max_tiles: int
    scales: dict[str, float]
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, folder: Path) -> Self:
        record = read_mapping(folder / RECORD)
        if record.get("format") != ADAPTER_FORMAT:
            raise UserError(f"{folder / RECORD}: has format {record.get('format')}. Upgrade internvl-train.")
        tensors = {name.removeprefix(_STORED_PREFIX): own for name, own in read_tensors(folder / _WEIGHTS).items()}
        others = (record[key] for key in ("seed", "weights_fingerprint", "max_tiles", "scales"))
        return cls(ModelConfig(**record["model"]), next(others), next(others), next(others), next(others), tensors)

    def applied(self, name: str, stored: Tensor) -> Tensor:
        down, up = (self.tensors.get(name.removesuffix("weight") + f"lora_{side}.weight") for side in "AB")
        if down is None or up is None:
            return self.tensors.get(name, stored)
        return _merged(name, stored, down, up, self.scales)
