"""This module converts a model's tensors to the original layout, one at a time, for an export to write."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from internvl_train.model.formats import internlm2, original_layout
from internvl_train.model.formats.export.exported_model import ExportedModel, NamedTensors, ReadTensor
from internvl_train.model.formats.portable import split_experts
from internvl_train.model.formats.tensor_names import (
    EMBEDDINGS,
    HEAD,
    PROJECTOR,
    VISION,
    invert_rules,
    part_of,
    projection_names,
    translate_name,
)

_VIT_NAMES = invert_rules(original_layout.VIT_NAMES)
_PROJECTOR_NAMES = invert_rules(original_layout.PROJECTOR_NAMES)
_LLM_NAMES = invert_rules(original_layout.LLM_NAMES)
_INTERNLM2_NAMES = invert_rules(internlm2.TO_LLAMA_NAMES)


def whole_tensors(model: ExportedModel, read: ReadTensor) -> NamedTensors:
    """Yield the tensors of an `InternVLChatModel`."""
    for name, tensor in vision_tensors(model, read):
        yield original_layout.VISION_PREFIX + name, tensor
    for name, tensor in projector_tensors(model, read):
        yield original_layout.PROJECTOR_PREFIX + name, tensor
    for name, tensor in _llm_tensors(model, read):
        yield original_layout.LLM_PREFIX + name, tensor


def vision_tensors(model: ExportedModel, read: ReadTensor) -> NamedTensors:
    """Yield the tensors of an `InternVisionModel`."""
    for name, tensors in _group_qkv(_names_in_parts(model, "vision"), read):
        yield translate_name(name.removeprefix(VISION), _VIT_NAMES), torch.cat(tensors)


def projector_tensors(model: ExportedModel, read: ReadTensor) -> NamedTensors:
    """Yield the tensors of upstream's `mlp1`."""
    for name in _names_in_parts(model, "projector"):
        yield translate_name(name.removeprefix(PROJECTOR), _PROJECTOR_NAMES), read(name)


def _llm_tensors(model: ExportedModel, read: ReadTensor) -> NamedTensors:
    names = _names_in_parts(model, "llm", "embeddings")
    is_tied = HEAD not in names
    if is_tied:  # A tied head is written too, as upstream's class does not tie it when it loads.
        names.append(HEAD)

    def read_untied(name: str) -> Tensor:
        return read(EMBEDDINGS if is_tied and name == HEAD else name)

    if model.original_llm_type() != internlm2.MODEL_TYPE:
        for name in names:
            yield from split_experts(translate_name(name, _LLM_NAMES), read_untied(name), model.vlm.config.text_config)
        return
    for name, tensors in _group_qkv(names, read_untied):
        tensor = internlm2.fuse_qkv(tensors, model.vlm.config.text_config) if len(tensors) > 1 else tensors[0]
        llama_name = translate_name(name, _LLM_NAMES)
        yield translate_name(llama_name, _INTERNLM2_NAMES), tensor


def _names_in_parts(model: ExportedModel, *parts: str) -> list[str]:
    return [name for name in model.base_tensors if part_of(name) in parts]


def _group_qkv(names: Iterable[str], read: ReadTensor) -> Iterator[tuple[str, list[Tensor]]]:
    """Yield a layer's query, key and value projections together under a `qkv` name, and any other tensor alone."""
    for name in names:
        if ".q_proj." in name:
            qkv_name = name.replace(".q_proj.", ".qkv.")
            yield qkv_name, [read(projection) for projection in projection_names(qkv_name)]
        elif ".k_proj." not in name and ".v_proj." not in name:
            yield name, [read(name)]
