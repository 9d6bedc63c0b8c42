"""Sets a model up for a stage: what trains, drop path, and what is recomputed."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import stochastic_depth
from transformers import InternVLForConditionalGeneration

from internvl_train.model.layers import layers_of


def train_only(vlm: InternVLForConditionalGeneration, trained: Collection[str]) -> None:
    """A frozen part also stays in evaluation mode. A frozen ViT builds no graph, as nothing before it trains."""
    parts = {
        "vision": [vlm.model.vision_tower],
        "projector": [vlm.model.multi_modal_projector],
        "llm": [vlm.model.language_model, vlm.lm_head],
    }
    for name, modules in parts.items():
        for module in modules:
            module.requires_grad_(name in trained).train(name in trained)


def add_drop_path(vlm: InternVLForConditionalGeneration, rate: float) -> None:
    """transformers' ViT has no slot for it. The rate rises from 0 in the first layer to `rate` in the last."""
    layers = vlm.model.vision_tower.encoder.layer
    for layer, layer_rate in zip(layers, torch.linspace(0, rate, len(layers)).tolist(), strict=True):
        if layer_rate > 0:
            # Layer scale follows these outputs, and commutes with dropping them.
            for branch in (layer.attention, layer.mlp):
                branch.register_forward_hook(partial(_drop_branch, rate=layer_rate))


def _drop_branch(branch: nn.Module, _: Any, output: Any, rate: float) -> Any:
    if isinstance(output, tuple):
        return (stochastic_depth(output[0], rate, "row", branch.training), *output[1:])
    return stochastic_depth(output, rate, "row", branch.training)


def checkpoint_activations(vlm: InternVLForConditionalGeneration) -> None:
    """Recomputes each layer that gradients pass through. transformers' own switch would skip a frozen LLM's."""
    vision = vlm.model.vision_tower
    for part in (vision, vlm.model.language_model) if vision.training else (vlm.model.language_model,):
        for layer in layers_of(part):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
