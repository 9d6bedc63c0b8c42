"""A model's sizes, counted without its weights."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from transformers import InternVLConfig, InternVLForConditionalGeneration

from internvl_train.config.recipe import TrainedParts
from internvl_train.model.formats.renaming import part_of
from internvl_train.model.layers import has_our_blocks, layers_of
from internvl_train.model.lora import adaptable


@dataclass(frozen=True)
class Stack:
    """The layers of the ViT or of the LLM."""

    layers: int
    width: int
    # Of all heads together.
    query_width: int
    # Matrix elements that one position is multiplied with, in the mean layer.
    multiplied: float
    # In the largest layer.
    layer_parameters: int
    # Of the adapters of all layers, at a LoRA rank of 1.
    adapter_parameters: int


@dataclass(frozen=True)
class Sizes:
    vision: Stack
    llm: Stack
    # By part.
    parameters: dict[str, int]
    # With the class token.
    positions_per_tile: int
    tokens_per_tile: int
    vocabulary: int
    # Matrix elements that a patch, an image token and only a supervised token are multiplied with, outside `Stack`.
    per_patch: int
    per_image_token: int
    skipped_in_last_layer: int
    # How many tokens a query sees, in each of the LLM's layers.
    windows: list[float]

    @classmethod
    def of(cls, config: InternVLConfig) -> Self:
        with torch.device("meta"):
            vlm = InternVLForConditionalGeneration(config)
        tower, projector, llm = vlm.model.vision_tower, vlm.model.multi_modal_projector, vlm.model.language_model
        parameters = Counter[str]()
        for name, parameter in vlm.named_parameters():
            parameters[part_of(name)] += parameter.numel()
        return cls(
            vision=_stack(tower, config.vision_config),
            llm=_stack(llm, config.text_config),
            parameters=parameters,
            positions_per_tile=tower.embeddings.patch_embeddings.num_patches + 1,
            tokens_per_tile=config.image_seq_length,
            vocabulary=vlm.lm_head.out_features,
            per_patch=tower.embeddings.patch_embeddings.projection.weight.numel(),
            per_image_token=round(_multiplied(projector)),
            skipped_in_last_layer=round(sum(map(_multiplied, _needed_only_at_targets(llm)))),
            windows=_windows(config.text_config),
        )

    def count(self) -> int:
        return sum(self.parameters.values())

    def count_trained(self, trained: TrainedParts) -> int:
        adapters = sum(rank * getattr(self, part).adapter_parameters for part, rank in trained.ranks.items())
        return int(adapters + sum(self.parameters[part] for part in trained.whole))


def _needed_only_at_targets(llm: Any) -> list[nn.Module]:
    """The loss reads the last layer at supervised positions alone. Elsewhere only its keys and values matter."""
    last = layers_of(llm)[-1]
    return [last.self_attn.q_proj, last.self_attn.o_proj, last.mlp] if has_our_blocks(llm.config) else []


def _elements(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _multiplied(module: nn.Module, experts_used: int = 0) -> float:
    """Experts' matrices are stacked along a third dimension."""
    return sum(
        matrix.numel() if matrix.ndim == 2 else matrix[0].numel() * experts_used
        for matrix in module.parameters()
        if matrix.ndim > 1
    )


def _stack(part: nn.Module, config: Any) -> Stack:
    layers, heads, experts = layers_of(part), config.num_attention_heads, getattr(config, "num_experts_per_tok", 0)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return Stack(
        layers=len(layers),
        width=config.hidden_size,
        query_width=heads * head_size,
        multiplied=sum(_multiplied(layer, experts) for layer in layers) / len(layers),
        adapter_parameters=sum(linear.in_features + linear.out_features for linear in adaptable(part)),
        layer_parameters=max(map(_elements, layers)),
    )


def _windows(config: Any) -> list[float]:
    window = getattr(config, "sliding_window", None) or math.inf
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else math.inf for kind in kinds]
