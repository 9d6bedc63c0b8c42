"""This module builds transformers' model from a blueprint, and lets no weight be random by accident."""

import copy
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    InternVLVisionModel,
    LlamaForCausalLM,
    PreTrainedModel,
)
from transformers.models.internvl.modeling_internvl import InternVLMultiModalProjector

from internvl_train.errors import UserError
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.formats import internlm2, original_reader, readers
from internvl_train.model.formats.pretrained import PretrainedFiles, Tensors
from internvl_train.model.formats.tensor_names import (
    EMBEDDINGS,
    HEAD,
    LLM,
    PROJECTOR,
    VISION,
    add_prefix,
    take_prefixed,
)
from internvl_train.model.layers import one_layer_of_each_kind
from internvl_train.model.teacher import Teacher
from internvl_train.model.weight_map import stored_shapes

# With these, `from_pretrained` reports every mismatch and raises for none, so that `_refuse_mismatch` can name them.
_LOAD_OPTIONS = {"output_loading_info": True, "ignore_mismatched_sizes": True, "attn_implementation": "sdpa"}
_MISMATCHES_SHOWN = 3


def load_model(blueprint: Blueprint, dtype: torch.dtype, seed: int = 0) -> PreTrainedModel:
    """Return the model in `dtype`, on the CPU and in evaluation mode. `seed` draws an assembled model's projector."""
    model = memory_map_model(blueprint, seed)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def memory_map_model(blueprint: Blueprint, seed: int) -> PreTrainedModel:
    """Return the model with memory-mapped weights. `seed` draws an assembled model's projector.

    Each weight has its stored precision, and takes no memory until it is read.
    """
    config = copy.deepcopy(blueprint.config)
    if blueprint.llm:
        tensors = readers.with_resized_positions(readers.vision_tensors(blueprint.base), config.vision_config)
        tensors |= _new_projector(config, seed)
        tensors |= _llm_tensors(blueprint.llm, blueprint)
    else:
        tensors = blueprint.family.read_tensors(blueprint.base, config)
    _resolve_tied_head(config, tensors)
    if blueprint.new_token_ids and not blueprint.llm:  # An assembled model's LLM has its new rows already.
        for name in (EMBEDDINGS, HEAD):
            if name in tensors:
                tensors[name] = _with_new_token_rows(tensors[name], blueprint)

    model, loading_info = blueprint.family.model_class.from_pretrained(
        None, config=config, state_dict=dict(tensors), dtype=commonest_dtype(tensors), **_LOAD_OPTIONS
    )
    _refuse_mismatch(blueprint.base, loading_info)
    _restore_stored_dtypes(model, tensors)
    tokenizer = blueprint.tokenizer
    model.generation_config = GenerationConfig(eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id)
    return model


def memory_map_teacher(teacher: Teacher) -> InternVLVisionModel:
    """Return the teacher's ViT with memory-mapped weights."""
    config = copy.deepcopy(teacher.config)
    tensors = readers.with_resized_positions(readers.vision_tensors(teacher.files), config)
    tensors = take_prefixed(VISION, tensors)
    vit, loading_info = InternVLVisionModel.from_pretrained(
        None, config=config, state_dict=dict(tensors), dtype=commonest_dtype(tensors), **_LOAD_OPTIONS
    )
    _refuse_mismatch(teacher.files, loading_info)
    _restore_stored_dtypes(vit, tensors)
    return vit


def stored_tensors(model: PreTrainedModel) -> Tensors:
    """Return the tensors that a saved model would hold, under their names in memory."""
    state = model.state_dict()
    return {name: state[name] for name in stored_shapes(model)}


def commonest_dtype(tensors: Tensors) -> torch.dtype:
    """Return the precision that most elements have.

    It is the cheapest to load in, as transformers takes one precision and copies every tensor that has another.
    """
    elements: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        elements[tensor.dtype] += tensor.numel()
    return max(elements, key=lambda dtype: elements[dtype])


def _restore_stored_dtypes(model: nn.Module, stored: Tensors) -> None:
    """Put the stored tensor back wherever transformers has cast it to another precision."""
    for name, parameter in model.named_parameters():
        if name in stored and stored[name].dtype != parameter.dtype:
            parameter.data = stored[name]


def _refuse_mismatch(files: PretrainedFiles, loading_info: dict[str, Any]) -> None:
    names_by_problem = {
        "missing": sorted(loading_info["missing_keys"]),
        "unexpected": sorted(loading_info["unexpected_keys"]),
        "of the wrong shape": sorted(name for name, *_ in loading_info["mismatched_keys"]),
    }
    lines = [
        f"\n  {len(names)} {problem}: {', '.join(names[:_MISMATCHES_SHOWN])}"
        for problem, names in names_by_problem.items()
        if names
    ]
    if lines:
        raise UserError(
            f"{files.name}: its weights do not match its config.json:{''.join(lines)}\n"
            "Download the model again, or merge its adapters first."
        )


def _new_projector(config: Any, seed: int) -> Tensors:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return add_prefix(PROJECTOR, InternVLMultiModalProjector(config).state_dict())


@torch.no_grad()
def _llm_tensors(files: PretrainedFiles, blueprint: Blueprint) -> Tensors:
    """Return a stand-alone LLM's tensors under their names in InternVL, with rows for the new tokens."""
    llm = _load_llm(files)
    embeddings = llm.get_input_embeddings().weight
    head = llm.get_output_embeddings().weight
    tensors = add_prefix(LLM, llm.base_model.state_dict())
    if EMBEDDINGS not in tensors:
        raise UserError(f"{files.name}: has no `embed_tokens`, which InternVL in transformers needs. Use another LLM.")
    tensors[EMBEDDINGS] = _with_new_token_rows(embeddings, blueprint)
    if head is not embeddings:
        tensors[HEAD] = _with_new_token_rows(head, blueprint)
    return tensors


def _load_llm(files: PretrainedFiles) -> Any:
    """Return a stand-alone LLM with memory-mapped weights, or refuse one that InternVL cannot hold."""
    if (files.folder / "adapter_config.json").exists():  # transformers would load it on top.
        raise UserError(f"{files.name}: also holds a LoRA adapter. Merge it, or move adapter_config.json away.")
    stored = files.tensors()  # This downloads the weights, and refuses missing or damaged files in our words.
    if files.model_type == internlm2.MODEL_TYPE:
        config = original_reader.llm_config(files, files.config)
        stored = internlm2.llama_tensors(stored, config)
        llm, loading_info = LlamaForCausalLM.from_pretrained(
            None, config=config, state_dict=dict(stored), dtype=commonest_dtype(stored), **_LOAD_OPTIONS
        )
    else:
        folder = files.weight_files[0].parent
        llm, loading_info = AutoModelForCausalLM.from_pretrained(
            folder, use_safetensors=True, trust_remote_code=False, dtype=commonest_dtype(stored), **_LOAD_OPTIONS
        )
    _refuse_mismatch(files, loading_info)
    with one_layer_of_each_kind(llm.base_model):
        _refuse_special_head(files, llm)
    _restore_stored_dtypes(llm, stored)
    return llm


def _refuse_special_head(files: PretrainedFiles, llm: Any) -> None:
    """Refuse an LLM whose head is more than a matrix, as InternVL would silently drop a bias, a scale or a soft cap."""
    input_ids = torch.arange(2)[None]  # [1, 2]
    hidden = llm.base_model(input_ids, use_cache=False).last_hidden_state
    plain_logits = F.linear(hidden, llm.get_output_embeddings().weight)
    logits = llm(input_ids, use_cache=False).logits
    if not torch.allclose(logits.float(), plain_logits.float(), rtol=1e-5, atol=1e-6):
        raise UserError(
            f"{files.name}: it biases, scales or caps its logits, which InternVL in transformers cannot express. "
            "Use another LLM."
        )


def _with_new_token_rows(matrix: Tensor, blueprint: Blueprint) -> Tensor:
    """Return the embeddings or the head, [vocabulary, width], with each new token's row as the old tokens' mean."""
    missing_rows = blueprint.config.text_config.vocab_size - len(matrix)
    grown = F.pad(matrix, (0, 0, 0, missing_rows))
    new_ids = blueprint.new_token_ids
    if new_ids:
        old_rows = matrix[: min(new_ids)]
        grown[new_ids] = old_rows.mean(dim=0, dtype=torch.float32).to(matrix.dtype)
    return grown


def _resolve_tied_head(config: Any, tensors: Tensors) -> None:
    """Make the config and the tensors agree on whether the head is tied to the embeddings.

    `InternVLConfig` says tied unless told otherwise, so a stored head that differs overrules it.
    """
    head_name = next((name for name in tensors if name.endswith(HEAD)), None)
    embeddings = next((tensor for name, tensor in tensors.items() if name.endswith("embed_tokens.weight")), None)
    if head_name and config.tie_word_embeddings:
        is_tied = embeddings is not None and torch.equal(tensors[head_name], embeddings)
        config.tie_word_embeddings = is_tied
        if is_tied:
            del tensors[head_name]
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
