"""This module spells a model's files so that transformers 4, vLLM, LMDeploy and llama.cpp read them as we do.

transformers 5 writes several things in ways of its own. Some of those the others refuse, and some they silently skip.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from internvl_train.model.formats.tensor_names import HEAD, LLM, PROJECTOR, VISION, RenameRules, translate_name

# transformers gives the parts other names in the files that it writes than in memory.
MEMORY_TO_FILE_NAMES: RenameRules = {
    "^" + VISION: "^vision_tower.",
    "^" + PROJECTOR: "^multi_modal_projector.",
    "^" + LLM: "^language_model.model.",
    "^" + HEAD: "^language_model.lm_head.weight",
}
# In memory, all experts of a layer are two tensors. A file has these matrices for each expert.
_EXPERT_MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_LLM_WITH_EXPERTS = "qwen3_moe"
_IMAGE_TOKEN_ROLES = ("start_image_token", "end_image_token", "context_image_token", "video_token")
_PROCESSOR_PARTS = {
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}


def as_in_a_file(name: str, tensor: Tensor, llm_config: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield one tensor of the model as the transformers layout stores it."""
    for part_name, part in split_experts(name, tensor, llm_config):
        yield translate_name(part_name, MEMORY_TO_FILE_NAMES), part


def split_experts(name: str, tensor: Tensor, llm_config: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield each expert's matrices if the tensor holds those of a whole layer, and else the tensor itself."""
    prefix, _, last_word = name.rpartition(".")
    if llm_config.model_type != _LLM_WITH_EXPERTS or last_word not in _EXPERT_MATRICES:
        yield name, tensor
        return
    matrix_names = _EXPERT_MATRICES[last_word]
    for number, expert in enumerate(tensor):
        for matrix_name, matrix in zip(matrix_names, expert.chunk(len(matrix_names)), strict=True):
            yield f"{prefix}.{number}.{matrix_name}.weight", matrix


def llm_keys_for_others(llm_config: Any) -> dict[str, Any]:
    """Return what the LLM's stored config needs beside the keys that transformers 5 writes."""
    keys: dict[str, Any] = {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING[type(llm_config)].__name__]}
    if llm_config.model_type == _LLM_WITH_EXPERTS:
        keys["num_experts"] = llm_config.num_experts

    scaling = dict(getattr(llm_config, "rope_parameters", None) or {})
    if "rope_theta" in scaling:  # An LLM with settings for each kind of layer has none at the top.
        keys["rope_theta"] = scaling.pop("rope_theta")
        if scaling["rope_type"] in ("linear", "dynamic"):  # Upstream's transformers knows these two, under this key.
            scaling["type"] = scaling.pop("rope_type")
        keys["rope_scaling"] = None if scaling.get("rope_type") == "default" else scaling
    return keys


def make_portable(folder: Path, llm_config: Any) -> None:
    """Rewrite the config, tokenizer and processor that transformers 5 has saved into the folder."""
    config = read_json(folder / "config.json")
    config["text_config"] |= llm_keys_for_others(llm_config)
    write_json(folder / "config.json", config)

    tokenizer = read_json(folder / "tokenizer_config.json")
    tokenizer["tokenizer_class"] = "PreTrainedTokenizerFast"
    tokenizer["extra_special_tokens"] = {role: tokenizer[role] for role in _IMAGE_TOKEN_ROLES}
    write_json(folder / "tokenizer_config.json", tokenizer)

    processor = read_json(folder / "processor_config.json")
    for part, file_name in _PROCESSOR_PARTS.items():
        write_json(folder / file_name, processor.pop(part) | {"processor_class": processor["processor_class"]})
    write_json(folder / "processor_config.json", processor)


def read_json(path: Path) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(path.read_bytes())
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding="utf-8")
