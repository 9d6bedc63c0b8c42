"""The repeated layers of a ViT or an LLM."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def has_our_blocks(config: Any) -> bool:
    """Say whether `blocks.decoder` computes what this LLM does. Any other runs on transformers' layers."""
    is_like_llama = config.model_type in ("llama", "mistral", "qwen2", "qwen3")
    return is_like_llama and config.hidden_act == "silu" and not config.attention_dropout


def has_dynamic_rope(config: Any) -> bool:
    return (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "dynamic"


def layers_of(part: nn.Module) -> list[Any]:
    return [module for module in part.modules() if isinstance(module, GradientCheckpointingLayer)]


@contextmanager
def one_layer_of_each_kind(llm: nn.Module) -> Iterator[None]:
    """For checks of an architecture, which should not read 70B weights."""
    stacks = {name: child for name, child in llm.named_children() if isinstance(child, nn.ModuleList)}
    for name, stack in stacks.items():
        kinds: dict[tuple[str, ...], nn.Module] = {}
        for layer in stack:
            kinds.setdefault(tuple(layer.state_dict()), layer)
        setattr(llm, name, nn.ModuleList(kinds.values()))
    try:
        yield
    finally:
        for name, stack in stacks.items():
            setattr(llm, name, stack)
