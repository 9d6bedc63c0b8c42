"""Moves tensors from one layout's names to another's."""

import re
from collections.abc import Mapping

from internvl_train.model.pretrained import Tensors

# The parts of `InternVLForConditionalGeneration`, as it names them in memory.
VISION = "model.vision_tower."
PROJECTOR = "model.multi_modal_projector."
LLM = "model.language_model."
HEAD = "lm_head.weight"


def rename(tensors: Tensors, rules: Mapping[str, str]) -> Tensors:
    """Applies every rule, in order, to every name. A name that no rule knows is kept, for the loader to refuse."""
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}
