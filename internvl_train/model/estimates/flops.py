"""This module counts the FLOPs of the matrix products that training needs.

Recomputation is not counted, and neither is the gradient of a frozen weight.
"""

from collections import Counter

from internvl_train.config.recipe import TrainedParts
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.model.estimates.sizes import LayerStack, ModelSizes
from internvl_train.model.families import VitShape

_FLOPS_PER_MULTIPLY_ADD = 2.0
# The forward pass is one product. The backward pass has one for the input's gradient, and one for the weight's.
_PRODUCTS_IF_TRAINED = 3
_PRODUCTS_IF_FROZEN = 2
# Attention multiplies queries with keys, and scores with values. Both factors of each always need a gradient.
_ATTENTION_MATMULS = 2
_ATTENTION_PRODUCTS = _PRODUCTS_IF_TRAINED * _ATTENTION_MATMULS


def vision_layer_flops(sizes: ModelSizes) -> float:
    """Return the FLOPs of one tile's forward pass through one layer of the ViT."""
    return _FLOPS_PER_MULTIPLY_ADD * _layer_multiply_adds(sizes.vision, sizes.vit_shape)


def _layer_multiply_adds(vit: LayerStack, shape: VitShape) -> float:
    attention = _ATTENTION_MATMULS * shape.keys_per_position * vit.query_width
    return shape.positions_per_tile * (vit.layer_matmul_parameters + attention)


def vision_flops(sizes: ModelSizes) -> float:
    """Return the FLOPs of one tile's forward pass through all layers of the ViT."""
    return sizes.vision.layers * vision_layer_flops(sizes)


def training_cost(sizes: ModelSizes, trained: TrainedParts, drop_path: float = 0) -> FlopCost:
    """Return the FLOPs of a forward and a backward pass for a tile, a token, a target and a query-key pair."""
    llm = sizes.llm
    llm_products = _products(trained, "llm")
    every_token_parameters = llm.layers * llm.layer_matmul_parameters - sizes.target_only_parameters
    per_token = llm_products * every_token_parameters + _adapter_multiply_adds(trained, "llm", llm)

    head = _products(trained, "embeddings") * sizes.vocabulary * llm.width
    per_target = head + llm_products * sizes.target_only_parameters

    flops_per_pair_and_layer = _FLOPS_PER_MULTIPLY_ADD * _ATTENTION_PRODUCTS * llm.query_width
    layers_by_window = Counter(sizes.windows)
    return FlopCost(
        per_tile=_FLOPS_PER_MULTIPLY_ADD * _tile_multiply_adds(sizes, trained, drop_path),
        per_token=_FLOPS_PER_MULTIPLY_ADD * per_token,
        per_target=_FLOPS_PER_MULTIPLY_ADD * per_target,
        per_stored_tile=vision_flops(sizes),
        per_tile_pair=_FLOPS_PER_MULTIPLY_ADD * _tile_pair_multiply_adds(sizes, trained),
        tiles_per_unit=sizes.tile.per_unit,
        per_pair={window: flops_per_pair_and_layer * layers for window, layers in layers_by_window.items()},
    )


def _tile_multiply_adds(sizes: ModelSizes, trained: TrainedParts, drop_path: float) -> float:
    """Return a tile's cost in the ViT, the projector and any teacher. A frozen start has no backward pass."""
    vision = sizes.vision
    shape = sizes.vit_shape
    vision_products = _products(trained, "vision")

    patch_products = vision_products - 1  # Pixels need no gradient.
    patch_embedding = patch_products * shape.patch_embedding_parameters * shape.patches_per_tile

    if trained.touches("vision"):
        per_layer = (
            vision_products * vision.layer_matmul_parameters
            + _ATTENTION_PRODUCTS * shape.keys_per_position * vision.query_width
        )
        layers = shape.positions_per_tile * (
            vision.layers * per_layer + _adapter_multiply_adds(trained, "vision", vision)
        )
        layers *= 1 - drop_path / 2  # This is the mean, as the rate rises from 0 in the first layer.
    else:
        layers = vision_flops(sizes) / _FLOPS_PER_MULTIPLY_ADD

    projector_runs_backward = trained.touches("vision") or trained.touches("projector")
    projector_products = _products(trained, "projector") if projector_runs_backward else 1
    projector = projector_products * sizes.projector_matmul_parameters * sizes.tile.tokens
    teacher = sizes.teacher.layers * _layer_multiply_adds(sizes.teacher, shape)
    return patch_embedding + layers + projector + teacher


def _tile_pair_multiply_adds(sizes: ModelSizes, trained: TrainedParts) -> float:
    """Return what one tile's attention to another costs, in the layers of a ViT that see a whole frame."""
    products = _ATTENTION_PRODUCTS if trained.touches("vision") else _ATTENTION_MATMULS
    shape = sizes.vit_shape
    return products * shape.whole_frame_layers * shape.positions_per_tile**2 * sizes.vision.query_width


def _products(trained: TrainedParts, part: str) -> int:
    """Return how many products each matrix of the part costs, if the backward pass goes through it."""
    return _PRODUCTS_IF_TRAINED if part in trained.whole else _PRODUCTS_IF_FROZEN


def _adapter_multiply_adds(trained: TrainedParts, part: str, stack: LayerStack) -> int:
    """Return what all of the part's LoRA adapters cost for one position."""
    rank = trained.ranks.get(part, 0)
    return _PRODUCTS_IF_TRAINED * rank * stack.adapter_parameters_per_rank
