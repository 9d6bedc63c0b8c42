"""Moves tensors from one layout's names to another's, and back."""

from collections.abc import Mapping

from internvl_train.model.formats.pretrained import Tensors

# The parts of `InternVLForConditionalGeneration`, as it names them in memory.
VISION = "model.vision_tower."
PROJECTOR = "model.multi_modal_projector."
LLM = "model.language_model."
EMBEDDINGS = LLM + "embed_tokens.weight"
HEAD = "lm_head.weight"

# Pieces of names and what replaces them, in order. `^` stands for a name's start.
Names = Mapping[str, str]


def renamed(name: str, names: Names) -> str:
    name = "^" + name
    for old, new in names.items():
        name = name.replace(old, new)
    return name[1:]


def rename(tensors: Tensors, names: Names) -> Tensors:
    """A name that no rule knows is kept, for the loader to refuse."""
    return {renamed(name, names): tensor for name, tensor in tensors.items()}


def backwards(names: Names) -> Names:
    return {new: old for old, new in reversed(list(names.items()))}


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def inside(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def in_thirds(tensors: Tensors) -> Tensors:
    """Splits each `qkv` that holds all queries, then all keys, then all values."""
    split: Tensors = {}
    for name, tensor in tensors.items():
        thirds = zip("qkv", tensor.tensor_split(3), strict=True) if ".qkv." in name else ()
        split |= {name.replace(".qkv.", f".{kind}_proj."): third for kind, third in thirds} or {name: tensor}
    return split


def part_of(name: str) -> str:
    """`embeddings` are the LLM's input and output matrices, and `llm` is the rest of it."""
    prefixes = {VISION: "vision", PROJECTOR: "projector", EMBEDDINGS: "embeddings", HEAD: "embeddings", LLM: "llm"}
    return next(part for prefix, part in prefixes.items() if name.startswith(prefix))
