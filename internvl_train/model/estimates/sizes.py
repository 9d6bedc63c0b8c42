"""This module counts a model's parameters and widths from its config, without its weights.

"Matmul parameters" are the matrix elements that one position is multiplied with, so each costs one multiply-add.
They leave out biases, norms, and the experts that a token is not routed to.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn
from transformers import InternVLVisionConfig, InternVLVisionModel, PreTrainedConfig

from internvl_train.config.recipe import TrainedParts
from internvl_train.data.media.tiling import Tiling
from internvl_train.model.families import VitShape, family_of
from internvl_train.model.formats.preprocessing import Preprocessing
from internvl_train.model.formats.tensor_names import part_of
from internvl_train.model.layers import attention_head_size, attention_windows, has_our_blocks, layers_of
from internvl_train.model.lora import adaptable_linears


@dataclass(frozen=True)
class LayerStack:
    """This holds the sizes of the transformer layers of the ViT or of the LLM."""

    layers: int
    width: int
    # This is the width of all query heads together.
    query_width: int
    # These are the matmul parameters of one layer, as a mean over the layers.
    layer_matmul_parameters: float
    # These are all parameters of the largest layer.
    layer_parameters: int
    # The LoRA adapters of all layers have this many parameters, times the rank.
    adapter_parameters_per_rank: int


_NO_LAYERS = LayerStack(0, 0, 0, 0, 0, 0)


@dataclass(frozen=True)
class ModelSizes:
    """This holds all that the estimates of FLOPs and of the weights' memory need to know of a model."""

    vision: LayerStack
    llm: LayerStack
    # The keys are the parts: `vision`, `projector`, `llm` and `embeddings`.
    parameters: dict[str, int]
    vit_shape: VitShape
    tile: Tiling
    vocabulary: int
    projector_matmul_parameters: int
    # Only supervised positions are multiplied with this many of the matmul parameters of the LLM's last layer.
    target_only_parameters: int
    # A query sees at most this many tokens, in each of the LLM's layers. Full attention has an infinite window.
    windows: list[float]
    # This is the frozen ViT of a stage that distils.
    teacher: LayerStack = _NO_LAYERS

    @classmethod
    def of(cls, config: PreTrainedConfig, teacher: InternVLVisionConfig | None = None) -> Self:
        """Return the sizes of what a stage holds. With a `teacher`, that is the two ViTs, and nothing else."""
        family = family_of(config.model_type)
        with torch.device("meta"):
            vlm = family.model_class(config)
        vit = vlm.get_submodule(family.vit_layers)
        llm = vlm.model.language_model
        projectors = map(vlm.get_submodule, family.vision_modules(config)["projector"])

        parameters = Counter[str]()
        for name, parameter in vlm.named_parameters():
            parameters[part_of(name)] += parameter.numel()
        sizes = cls(
            vision=_measure_layers(vit, config.vision_config),
            llm=_measure_layers(llm, config.text_config),
            parameters=parameters,
            vit_shape=family.vit_shape(vlm),
            tile=family.tiling(config, Preprocessing()),
            vocabulary=vlm.lm_head.out_features,
            projector_matmul_parameters=sum(map(_count_matmul_parameters, projectors)),
            target_only_parameters=_count_target_only_parameters(llm),
            windows=[window or math.inf for window in attention_windows(config.text_config)],
        )
        return sizes._with_teacher(teacher) if teacher else sizes

    def _with_teacher(self, config: InternVLVisionConfig) -> Self:
        with torch.device("meta"):
            teacher = InternVLVisionModel(config)
        feature_map = 0 if config.hidden_size == self.vision.width else config.hidden_size * self.vision.width
        return replace(
            self,
            teacher=_measure_layers(teacher, config),
            llm=_NO_LAYERS,
            parameters={"vision": self.parameters["vision"] + feature_map, "teacher": _count_parameters(teacher)},
            projector_matmul_parameters=0,
            target_only_parameters=0,
            windows=[],
        )

    def count(self) -> int:
        """Return the number of the model's parameters, without adapters."""
        return sum(self.parameters.values())

    def count_trained(self, trained: TrainedParts) -> int:
        """Return the number of parameters that train, with adapters."""
        stacks = {"vision": self.vision, "llm": self.llm}
        adapters = sum(rank * stacks[part].adapter_parameters_per_rank for part, rank in trained.ranks.items())
        return adapters + sum(self.parameters[part] for part in trained.whole)


def _measure_layers(part: nn.Module, config: Any) -> LayerStack:
    layers = layers_of(part)
    experts_per_token = getattr(config, "num_experts_per_tok", 0)
    return LayerStack(
        layers=len(layers),
        width=config.hidden_size,
        query_width=config.num_attention_heads * attention_head_size(config),
        layer_matmul_parameters=sum(_count_matmul_parameters(layer, experts_per_token) for layer in layers)
        / len(layers),
        layer_parameters=max(_count_parameters(layer) for layer in layers),
        adapter_parameters_per_rank=sum(linear.in_features + linear.out_features for linear in adaptable_linears(part)),
    )


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _count_matmul_parameters(module: nn.Module, experts_per_token: int = 0) -> int:
    count = 0
    for parameter in module.parameters():
        if parameter.ndim == 2:
            count += parameter.numel()
        elif parameter.ndim > 2:  # Experts' matrices are stacked: [experts, out, in].
            count += parameter[0].numel() * experts_per_token
    return count


def _count_target_only_parameters(llm: Any) -> int:
    """Count the matmul parameters of the last layer that only supervised positions need.

    The loss reads that layer at those positions alone. Elsewhere only its keys and values matter, and our blocks
    skip the rest.
    """
    if not has_our_blocks(llm.config):
        return 0
    last_layer = layers_of(llm)[-1]
    modules = [last_layer.self_attn.q_proj, last_layer.self_attn.o_proj, last_layer.mlp]
    return sum(_count_matmul_parameters(module) for module in modules)
