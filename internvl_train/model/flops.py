"""The matrix products that training needs: no recomputation, and no gradient of a frozen weight."""

from collections import Counter
from collections.abc import Collection

from internvl_train.data.cost import Cost
from internvl_train.model.sizes import Sizes


def vision_layer_flops(sizes: Sizes) -> float:
    """Of one tile's forward pass."""
    positions, vision = sizes.positions_per_tile, sizes.vision
    return positions * (2 * vision.multiplied + 4 * positions * vision.query_width)


def training_cost(sizes: Sizes, trained: Collection[str]) -> Cost:
    """A product's backward pass is one product for its input's gradient, and one for its weight's if that trains."""
    llm, passes = sizes.llm, 3 if "llm" in trained else 2
    layers, patches = (
        sizes.vision.layers * vision_layer_flops(sizes),
        2 * sizes.per_patch * (sizes.positions_per_tile - 1),
    )
    # Pixels need no gradient, and a frozen ViT has no backward pass.
    vision = 3 * layers + 2 * patches if "vision" in trained else layers + patches
    return Cost(
        per_tile=float(vision + 3 * 2 * sizes.per_image_token * sizes.tokens_per_tile),
        per_token=float(passes * 2 * (llm.layers * llm.multiplied - sizes.skipped_in_last_layer)),
        per_target=float(passes * 2 * (sizes.vocabulary * llm.width + sizes.skipped_in_last_layer)),
        per_pair={window: 3.0 * 4 * llm.query_width * count for window, count in Counter(sizes.windows).items()},
    )
