"""This module does LoRA through peft: it adds adapters, merges them one weight at a time, and saves them.

A "part" is `vision`, `projector`, `llm` or `embeddings`. The ViT and the LLM can each have a LoRA rank.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from internvl_train.config import TrainConfig
from internvl_train.config.recipe import TrainedParts
from internvl_train.io.atomic import atomic_folder
from internvl_train.model.families import family_of
from internvl_train.model.formats.checkpoints import RECORD_FILE
from internvl_train.model.formats.safetensors_writer import TensorSpec, write_file
from internvl_train.model.formats.tensor_names import EMBEDDINGS, FEATURE_MAP, HEAD, LLM, part_of
from internvl_train.model.layers import layers_of
from internvl_train.model.weight_map import WeightMap

ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
# The first two files of an adapter's folder are peft's.
ADAPTER_FILES = (ADAPTER_WEIGHTS_FILE, "adapter_config.json", RECORD_FILE)
# Every name in peft's weights file starts with this.
PEFT_PREFIX = "base_model.model."

_LLM_MODULE = LLM.removesuffix(".")
_LLM_MODULES_BY_PART = {
    "llm": [_LLM_MODULE],
    "embeddings": [name.removesuffix(".weight") for name in (EMBEDDINGS, HEAD)],
}
_DEFAULT_ALPHA_PER_RANK = 2


def adaptable_linears(part: nn.Module) -> list[nn.Linear]:
    """Return the linear layers that LoRA adapts in a ViT or an LLM: all that lie inside its transformer layers."""
    return [module for layer in layers_of(part) for module in layer.modules() if isinstance(module, nn.Linear)]


def adapter_scales(train: TrainConfig) -> dict[str, float]:
    """Return alpha / rank, which an adapter's output is multiplied with, for each part that has a rank."""
    scales = {}
    for part, rank in train.lora_ranks.items():
        alpha = train.lora_alpha or _DEFAULT_ALPHA_PER_RANK * rank
        scales[part] = alpha / rank
    return scales


def add_adapters(vlm: Any, train: TrainConfig, seed: int) -> None:
    """Add adapters to the parts of transformers' model that have a rank. At first they change no output."""
    from peft import inject_adapter_in_model

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        inject_adapter_in_model(_peft_config(vlm, train), vlm)


def _peft_config(vlm: Any, train: TrainConfig) -> Any:
    from peft import LoraConfig

    scales = adapter_scales(train)
    ranks: dict[str, int] = {}
    alphas: dict[str, float] = {}
    for part, rank in train.lora_ranks.items():
        pattern = _target_pattern(vlm, part)
        ranks[pattern] = rank
        alphas[pattern] = scales[part] * rank
    target_modules = "|".join(ranks)

    # peft takes one rank and alpha as the default, and the others as exceptions to it.
    default_pattern = next(iter(ranks))
    default_rank = ranks.pop(default_pattern)
    default_alpha = alphas.pop(default_pattern)
    return LoraConfig(
        target_modules=target_modules,
        r=default_rank,
        lora_alpha=default_alpha,
        rank_pattern=ranks,
        alpha_pattern=alphas,
        lora_dropout=train.lora_dropout or 0.0,
    )


def _target_pattern(vlm: Any, part: str) -> str:
    """Return a regex for the part's linear layers. A list of names would match the ViT's `q_proj` and the LLM's."""
    module_name = family_of(vlm.config.model_type).vit_layers if part == "vision" else _LLM_MODULE
    part_module = vlm.get_submodule(module_name)
    linears = set(adaptable_linears(part_module))
    short_names = {name.rpartition(".")[2] for name, module in part_module.named_modules() if module in linears}
    escaped_prefix = f"{module_name}.".replace(".", r"\.")
    return rf"{escaped_prefix}.*\.({'|'.join(sorted(short_names))})"


def is_adapter(name: str) -> bool:
    """Say whether the tensor with this name is one of an adapter's two matrices."""
    return ".lora_" in name


def merge(weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float) -> Tensor:
    """Return weight + scale * B @ A in fp32. The weight is [out, in], A is [rank, in] and B is [out, rank]."""
    return torch.addmm(weight.float(), lora_b.float(), lora_a.float(), alpha=scale)


def merged_weights(
    names: list[str], shapes: Mapping[str, Any], whole: Callable[[str], Tensor], train: TrainConfig
) -> Iterator[Tensor]:
    """Yield the tensor of each name, with its adapter merged into it if it has one.

    `names` are those from before the adapters were added, and `shapes` has those from after. `whole` gathers the
    unsharded tensor of a name in `shapes`.
    """
    scales = adapter_scales(train)
    for name in names:
        module_name, _, parameter_name = name.rpartition(".")
        if name in shapes:  # peft has not wrapped this module.
            yield whole(name)
        elif parameter_name == "weight":
            yield merge(
                weight=whole(f"{module_name}.base_layer.weight"),
                lora_a=whole(f"{module_name}.lora_A.default.weight"),
                lora_b=whole(f"{module_name}.lora_B.default.weight"),
                scale=scales[part_of(name)],
            )
        else:
            yield whole(f"{module_name}.base_layer.{parameter_name}")


def adapter_names(weights: WeightMap, config: Any, trained: TrainedParts) -> dict[str, str]:
    """Return every trained tensor's name in the model, by its name in peft's file."""
    names = [name for name in weights.trained_names if not name.startswith(FEATURE_MAP)]
    # peft loads whole modules, so a frozen part that lies inside a trained one is saved too.
    saved_modules = tuple(f"{module}." for module in _modules_to_save(config, trained))
    names += [name for name in weights.shapes if name.startswith(saved_modules)]
    return {PEFT_PREFIX + name.replace(".default.", "."): name for name in names}


def save_adapter(
    vlm: Any,
    weights: WeightMap,
    tensors: Iterator[Tensor],
    record: dict[str, Any],
    trained: TrainedParts,
    folder: Path,
) -> None:
    """Write a folder that peft loads. Parts whose own weights trained are saved with the adapters.

    `tensors` yields the tensors that `adapter_names` lists, in that order.
    """
    config = vlm.peft_config["default"]
    config.modules_to_save = _modules_to_save(vlm.config, trained) or None
    config.base_model_name_or_path = record["model"]["path"]
    config.inference_mode = True

    specs = {}
    for peft_name, name in adapter_names(weights, vlm.config, trained).items():
        # A tied head has no shape of its own.
        shape = weights.shapes.get(name) or weights.shapes[EMBEDDINGS]
        specs[peft_name] = TensorSpec(shape, torch.float32)

    with atomic_folder(folder) as draft:
        write_file(draft / ADAPTER_WEIGHTS_FILE, specs, tensors)
        config.save_pretrained(str(draft))
        (draft / RECORD_FILE).write_text(json.dumps(record, indent=2))


def _modules_to_save(config: Any, trained: TrainedParts) -> list[str]:
    """Return the names of the modules that peft is to load in full, without those that lie inside another."""
    modules_by_part = family_of(config.model_type).vision_modules(config) | _LLM_MODULES_BY_PART
    modules = [module for part in trained.whole for module in modules_by_part[part]]
    return [module for module in modules if not any(module.startswith(f"{outer}.") for outer in modules)]
