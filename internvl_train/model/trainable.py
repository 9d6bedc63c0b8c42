"""Sets a model up for a stage: what trains, and how its layers run."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torchvision.ops import stochastic_depth
from transformers import InternVLForConditionalGeneration

from internvl_train.config.recipe import Trained
from internvl_train.model.fusing import Fused
from internvl_train.model.layers import has_plain_layers, layers_of
from internvl_train.model.lora import is_adapter
from internvl_train.model.renaming import part_of


class Recomputed(NamedTuple):
    """How many of the first layers keep only their input for the backward pass."""

    vision: int = 0
    llm: int = 0


def train_only(vlm: InternVLForConditionalGeneration, trained: Trained) -> None:
    """A frozen part also stays in evaluation mode. A frozen ViT builds no graph, as nothing before it trains."""
    for name, parameter in vlm.named_parameters():
        parameter.requires_grad_(is_adapter(name) or part_of(name) in trained.whole)
    model = vlm.model
    parts = {"vision": model.vision_tower, "projector": model.multi_modal_projector, "llm": model.language_model}
    for part, module in parts.items():
        module.train(trained.touches(part))


def prepare_layers(
    vlm: InternVLForConditionalGeneration, drop_path: float, recomputed: Recomputed, fused: bool = False
) -> None:
    """Drop path rises from 0 in the ViT's first layer to `drop_path` in its last."""
    vision, llm = layers_of(vlm.model.vision_tower), layers_of(vlm.model.language_model)
    if is_plain := has_plain_layers(vlm.model.language_model):
        for norm in (own for layer in llm for own in (layer.input_layernorm, layer.post_attention_layernorm)):
            norm.register_forward_hook(_cast_output)
    branches: Callable[..., Tensor] = _add_branches
    if fused:
        branches = Fused(_add_branches, size_dimension=0)
        # A last layer that skips positions has two sizes that vary, and little work left to fuse.
        for layer in llm[:-1] if is_plain else llm:
            layer.forward = Fused(layer.forward, size_dimension=1)
    for layer, rate in zip(vision, torch.linspace(0, drop_path, len(vision)).tolist(), strict=True):
        layer.forward = partial(_vision_layer, layer, rate, branches)
    # transformers' own switch has no count, and would skip a frozen LLM's layers.
    for layer in vision[: recomputed.vision] + llm[: recomputed.llm]:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def _cast(normed: Tensor) -> Tensor:
    """Autocast would make and keep a copy for each product that reads it."""
    device = normed.device.type
    return normed.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else normed


def _cast_output(_: Any, __: Any, normed: Tensor) -> Tensor:
    return _cast(normed)


def _vision_layer(layer: Any, rate: float, branches: Callable[..., Tensor], hidden: Tensor) -> Tensor:
    """transformers' has no drop path. Drawn here, it is the same with and without fusing."""
    kept = (stochastic_depth(hidden.new_ones(len(hidden), 1, 1), rate, "row", layer.training) for _ in range(2))
    return branches(hidden, layer, *kept)


def _add_branches(hidden: Tensor, layer: Any, attention_kept: Tensor, mlp_kept: Tensor) -> Tensor:
    # As a factor of the layer scale, dropping takes no pass over the activations.
    hidden = hidden + layer.attention(_cast(layer.layernorm_before(hidden)))[0] * (layer.lambda_1 * attention_kept)
    output: Tensor = hidden + layer.dropout(layer.mlp(layer.layernorm_after(hidden))) * (layer.lambda_2 * mlp_kept)
    return output
