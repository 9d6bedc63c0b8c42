"""This module names the parts of transformers' models, and translates tensors' names between layouts."""

from collections.abc import Mapping

from internvl_train.model.formats.pretrained import Tensors

# `InternVLForConditionalGeneration` gives its tensors these prefixes and names in memory.
VISION = "model.vision_tower."
PROJECTOR = "model.multi_modal_projector."
LLM = "model.language_model."
EMBEDDINGS = LLM + "embed_tokens.weight"
HEAD = "lm_head.weight"
# The models of native resolution have the same names for the LLM. Their projectors lie inside the ViT's module.
NATIVE_VISION = "model.visual."
NATIVE_PROJECTORS = (NATIVE_VISION + "merger.", NATIVE_VISION + "deepstack_merger_list.")
# Distillation trains this beside the ViT. Checkpoints hold it, and models do not.
FEATURE_MAP = "feature_map."
# A part that lies inside another comes before it.
_PARTS_BY_PREFIX = {
    VISION: "vision",
    FEATURE_MAP: "vision",
    PROJECTOR: "projector",
    **dict.fromkeys(NATIVE_PROJECTORS, "projector"),
    NATIVE_VISION: "vision",
    EMBEDDINGS: "embeddings",
    HEAD: "embeddings",
    LLM: "llm",
}

# Each rule replaces a piece of a name with another, in order. They are plain text, but `^` stands for a name's start.
RenameRules = Mapping[str, str]


def part_of(name: str) -> str:
    """Return the part that a tensor of transformers' model belongs to.

    The parts are `vision`, `projector`, `embeddings` (the LLM's input and output matrices) and `llm` (the rest of it).
    """
    return next(part for prefix, part in _PARTS_BY_PREFIX.items() if name.startswith(prefix))


def translate_name(name: str, rules: RenameRules) -> str:
    anchored = "^" + name
    for old, new in rules.items():
        anchored = anchored.replace(old, new)
    return anchored[1:]


def rename_tensors(tensors: Tensors, rules: RenameRules) -> Tensors:
    """Return the tensors under their new names. A name that no rule knows is kept, for the loader to refuse."""
    return {translate_name(name, rules): tensor for name, tensor in tensors.items()}


def invert_rules(rules: RenameRules) -> RenameRules:
    """Return the rules that undo these."""
    return {new: old for old, new in reversed(list(rules.items()))}


def add_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def take_prefixed(prefix: str, tensors: Tensors) -> Tensors:
    """Return only the tensors whose names start with the prefix, under their names without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def projection_names(qkv_name: str) -> list[str]:
    """Return the names of the query, key and value projections that a fused `qkv` tensor stands for."""
    return [qkv_name.replace(".qkv.", projection) for projection in (".q_proj.", ".k_proj.", ".v_proj.")]


def split_qkv(tensors: Tensors) -> Tensors:
    """Split each `qkv` tensor, which holds all queries, then all keys, then all values, into its three projections."""
    split: Tensors = {}
    for name, tensor in tensors.items():
        if ".qkv." in name:
            split.update(zip(projection_names(name), tensor.tensor_split(3), strict=True))
        else:
            split[name] = tensor
    return split
