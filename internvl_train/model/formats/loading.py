"""Builds the model that a blueprint describes. Every weight is accounted for: none is random by accident."""

import copy
import math
from collections import Counter
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationConfig, InternVLForConditionalGeneration, LlamaForCausalLM
from transformers.models.internvl.modeling_internvl import InternVLMultiModalProjector

from internvl_train.errors import UserError
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.formats import internlm2, layouts, original
from internvl_train.model.formats.pretrained import PretrainedFiles, Tensors
from internvl_train.model.formats.renaming import EMBEDDINGS, HEAD, LLM, PROJECTOR, under
from internvl_train.model.layers import one_layer_of_each_kind

_STRICT = {"output_loading_info": True, "ignore_mismatched_sizes": True, "attn_implementation": "sdpa"}


def load_model(blueprint: Blueprint, dtype: torch.dtype, seed: int = 0) -> InternVLForConditionalGeneration:
    """On the CPU, in evaluation mode. `seed` draws a new projector."""
    model = map_model(blueprint, seed)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def map_model(blueprint: Blueprint, seed: int) -> InternVLForConditionalGeneration:
    """The weights are views of their files, each in its stored precision, and take no memory until they are read."""
    config = copy.deepcopy(blueprint.config)
    if blueprint.llm:
        tensors = layouts.vision_tensors(blueprint.base) | _new_projector(config, seed)
        tensors |= _llm_tensors(blueprint.llm, blueprint)
    else:
        tensors = layouts.whole_tensors(blueprint.base)
    _resize_positions(tensors, blueprint.tile_size // config.vision_config.patch_size[0])
    _settle_tying(config, tensors)
    if blueprint.new_token_ids and not blueprint.llm:
        tensors |= {name: _with_new_rows(tensors[name], blueprint) for name in (EMBEDDINGS, HEAD) if name in tensors}

    model, report = InternVLForConditionalGeneration.from_pretrained(
        None, config=config, state_dict=dict(tensors), dtype=commonest_dtype(tensors), **_STRICT
    )
    _refuse_mismatch(blueprint.base, report)
    _undo_casts(model, tensors)
    tokenizer = blueprint.tokenizer
    model.generation_config = GenerationConfig(eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id)
    return model


def commonest_dtype(tensors: Tensors) -> torch.dtype:
    """transformers loads in one precision, and copies every tensor that is stored in another."""
    elements: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        elements[tensor.dtype] += tensor.numel()
    return elements.most_common(1)[0][0]


def _undo_casts(model: nn.Module, stored: Tensors) -> None:
    for name, parameter in model.named_parameters():
        if name in stored and stored[name].dtype != parameter.dtype:
            parameter.data = stored[name]


def _refuse_mismatch(source: PretrainedFiles, report: dict[str, Any]) -> None:
    findings = {
        "missing": sorted(report["missing_keys"]),
        "unexpected": sorted(report["unexpected_keys"]),
        "of the wrong shape": sorted(name for name, *_ in report["mismatched_keys"]),
    }
    lines = [f"\n  {len(names)} {kind}: {', '.join(names[:3])}" for kind, names in findings.items() if names]
    if lines:
        raise UserError(
            f"{source.name}: its weights do not match its config.json:{''.join(lines)}\n"
            "Download the model again, or merge its adapters first."
        )


def _new_projector(config: Any, seed: int) -> Tensors:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return under(PROJECTOR, InternVLMultiModalProjector(config).state_dict())


@torch.no_grad()
def _llm_tensors(source: PretrainedFiles, blueprint: Blueprint) -> Tensors:
    if (source.folder / "adapter_config.json").exists():  # transformers would load it on top.
        raise UserError(f"{source.name}: also holds a LoRA adapter. Merge it, or move adapter_config.json away.")
    stored = source.tensors()  # Downloads the weights, and refuses missing or damaged files in our words.
    if source.model_type == internlm2.MODEL_TYPE:
        config = original.llm_config(source, source.config)
        stored = internlm2.llama_tensors(stored, config)
        load = partial(LlamaForCausalLM.from_pretrained, None, config=config, state_dict=dict(stored))
    else:
        folder = source.weight_files[0].parent
        load = partial(AutoModelForCausalLM.from_pretrained, folder, use_safetensors=True, trust_remote_code=False)
    llm, report = load(dtype=commonest_dtype(stored), **_STRICT)
    _refuse_mismatch(source, report)
    with one_layer_of_each_kind(llm.base_model):
        _refuse_special_head(source, llm)
    _undo_casts(llm, stored)
    embeddings, head = llm.get_input_embeddings().weight, llm.get_output_embeddings().weight
    tensors = under(LLM, llm.base_model.state_dict())
    if EMBEDDINGS not in tensors:
        raise UserError(f"{source.name}: has no `embed_tokens`, which InternVL in transformers needs. Use another LLM.")
    tensors[EMBEDDINGS] = _with_new_rows(embeddings, blueprint)
    if head is not embeddings:
        tensors[HEAD] = _with_new_rows(head, blueprint)
    return tensors


def _refuse_special_head(source: PretrainedFiles, llm: Any) -> None:
    """InternVL puts a plain matrix on the LLM's body, which would silently drop a bias, a scale or a soft cap."""
    ids = torch.arange(2)[None]
    plain = F.linear(llm.base_model(ids, use_cache=False).last_hidden_state, llm.get_output_embeddings().weight)
    if not torch.allclose(llm(ids, use_cache=False).logits.float(), plain.float(), rtol=1e-5, atol=1e-6):
        raise UserError(
            f"{source.name}: it biases, scales or caps its logits, which InternVL in transformers cannot express. "
            "Use another LLM."
        )


def _with_new_rows(matrix: Tensor, blueprint: Blueprint) -> Tensor:
    """A new token's row starts as the mean of the old tokens' rows."""
    new = blueprint.new_token_ids
    grown = F.pad(matrix, (0, 0, 0, blueprint.config.text_config.vocab_size - len(matrix)))
    if new:
        grown[new] = matrix[: min(new)].mean(dim=0, dtype=torch.float32).to(matrix.dtype)
    return grown


def _resize_positions(tensors: Tensors, side: int) -> None:
    """Bicubic, as InternViT and DINOv2 do on the fly for an input of another size."""
    for name, positions in tensors.items():  # [1, 1 + patches, width]
        if name.endswith("vision_tower.embeddings.position_embeddings") and positions.shape[1] != 1 + side**2:
            stored_side = math.isqrt(positions.shape[1] - 1)
            grid = positions[:, 1:].unflatten(1, (stored_side, stored_side)).permute(0, 3, 1, 2)
            grid = F.interpolate(grid.float(), size=(side, side), mode="bicubic").to(positions.dtype)
            tensors[name] = torch.cat([positions[:, :1], grid.flatten(2).transpose(1, 2)], dim=1)


def _settle_tying(config: Any, tensors: Tensors) -> None:
    """`InternVLConfig` says tied unless told otherwise, so a stored head that differs overrules it."""
    head = next((name for name in tensors if name.endswith(HEAD)), None)
    embeddings = next((tensor for name, tensor in tensors.items() if name.endswith("embed_tokens.weight")), None)
    if head and config.tie_word_embeddings:
        config.tie_word_embeddings = embeddings is not None and torch.equal(tensors[head], embeddings)
        if config.tie_word_embeddings:
            del tensors[head]
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
