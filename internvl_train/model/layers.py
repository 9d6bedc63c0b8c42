"""This module answers questions about the repeated layers of transformers' ViTs and LLMs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

# `blocks/decoder.py` computes these families. Any other runs on transformers' layers, and needs no entry anywhere.
_LLAMA_LIKE_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen2_5_vl_text", "qwen3_vl_text")


def has_our_blocks(config: Any) -> bool:
    """Say whether `blocks.decoder` computes what the LLM with this config does."""
    is_like_llama = config.model_type in _LLAMA_LIKE_MODEL_TYPES
    return is_like_llama and config.hidden_act == "silu" and not config.attention_dropout


def has_dynamic_rope(config: Any) -> bool:
    """Say whether the LLM rescales its rotary positions for an input longer than `max_position_embeddings`."""
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    return rope_parameters.get("rope_type") == "dynamic"


def unscaled_positions(config: Any) -> int | None:
    """Return the input length past which the LLM rescales all its rotary positions, or None if it never does."""
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    if rope_parameters.get("rope_type") == "longrope":
        return int(rope_parameters["original_max_position_embeddings"])
    return int(config.max_position_embeddings) if has_dynamic_rope(config) else None


def attention_head_size(config: Any) -> int:
    """Return the width of one attention head of a ViT or an LLM."""
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def attention_windows(llm_config: Any) -> list[int | None]:
    """Return each layer's sliding window in tokens, or None for a layer with full attention.

    Qwen says in `layer_types` which layers have the window. Mistral has it in all layers, and Llama in none,
    whatever else their configs hold.
    """
    window: int | None = getattr(llm_config, "sliding_window", None) or None
    if llm_config.model_type == "llama":
        window = None
    layer_types = getattr(llm_config, "layer_types", None)
    if not layer_types or llm_config.model_type == "mistral":
        return [window] * int(llm_config.num_hidden_layers)
    return [window if layer_type == "sliding_attention" else None for layer_type in layer_types]


def layers_of(part: nn.Module) -> list[Any]:
    """Return the transformer layers of transformers' ViT or LLM, in order."""
    return [module for module in part.modules() if isinstance(module, GradientCheckpointingLayer)]


@contextmanager
def one_layer_of_each_kind(llm: nn.Module) -> Iterator[None]:
    """Shorten the LLM for a while, so that a check of its architecture does not read 70B weights.

    Two layers are of one kind if their tensors have the same names.
    """
    stacks = {name: child for name, child in llm.named_children() if isinstance(child, nn.ModuleList)}
    for name, stack in stacks.items():
        first_of_kind: dict[tuple[str, ...], nn.Module] = {}
        for layer in stack:
            tensor_names = tuple(layer.state_dict())
            first_of_kind.setdefault(tensor_names, layer)
        setattr(llm, name, nn.ModuleList(first_of_kind.values()))
    try:
        yield
    finally:
        for name, stack in stacks.items():
            setattr(llm, name, stack)
