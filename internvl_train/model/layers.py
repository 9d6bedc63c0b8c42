"""The repeated layers of a ViT or an LLM."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def has_plain_layers(llm: Any) -> bool:
    """A norm and attention, then a norm and a dense MLP, under Llama's names."""
    return llm.config.model_type in ("llama", "mistral", "qwen2", "qwen3")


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
