"""The matrix products that training needs: no recomputation, and no gradient of a frozen weight."""

from collections import Counter

from internvl_train.config.recipe import TrainedParts
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.model.estimates.sizes import Sizes


def vision_layer_flops(sizes: Sizes) -> float:
    """Of one tile's forward pass."""
    positions, vision = sizes.positions_per_tile, sizes.vision
    return positions * (2 * vision.multiplied + 4 * positions * vision.query_width)


def training_cost(sizes: Sizes, trained: TrainedParts, drop_path: float = 0) -> FlopCost:
    """A product's backward pass is one product for its input's gradient, and one for its weight's if that trains."""
    vision, llm, positions, in_vision = sizes.vision, sizes.llm, sizes.positions_per_tile, trained.touches("vision")
    passes = {part: 2 + (part in trained.whole) for part in ("vision", "projector", "llm", "embeddings")}
    adapters = {
        part: 3 * trained.ranks.get(part, 0) * own.adapter_parameters
        for part, own in (("vision", vision), ("llm", llm))
    }

    # Pixels need no gradient, and nothing before the first trained weight has a backward pass.
    patches = (passes["vision"] - 1) * sizes.per_patch * (positions - 1)
    layer = passes["vision"] * vision.multiplied + 3 * 2 * positions * vision.query_width
    layers = (
        positions * (vision.layers * layer + adapters["vision"])
        if in_vision
        else vision.layers * vision_layer_flops(sizes) / 2
    )
    if in_vision:
        layers *= 1 - drop_path / 2  # On average, as the rate rises from 0 in the first layer.
    projector = passes["projector"] if in_vision or trained.touches("projector") else 1
    return FlopCost(
        per_tile=2.0 * (patches + layers + projector * sizes.per_image_token * sizes.tokens_per_tile),
        per_token=2.0 * (passes["llm"] * (llm.layers * llm.multiplied - sizes.skipped_in_last_layer) + adapters["llm"]),
        per_target=2.0
        * (passes["embeddings"] * sizes.vocabulary * llm.width + passes["llm"] * sizes.skipped_in_last_layer),
        per_pair={window: 3.0 * 4 * llm.query_width * count for window, count in Counter(sizes.windows).items()},
    )
