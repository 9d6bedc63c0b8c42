"""This module picks the reader for a pretrained model's layout, to take the whole InternVL or only a ViT from it.

Every function gives configs and tensor names as transformers' InternVL has them in memory.
"""

import math
import re

import torch
import torch.nn.functional as F
from transformers import InternVLConfig, InternVLVisionConfig

from internvl_train.errors import UserError
from internvl_train.model.formats import original_layout, original_reader, plain_vits, timm_vits
from internvl_train.model.formats.portable import MEMORY_TO_FILE_NAMES
from internvl_train.model.formats.pretrained import PretrainedFiles, Tensors
from internvl_train.model.formats.tensor_names import (
    LLM,
    VISION,
    RenameRules,
    add_prefix,
    invert_rules,
    rename_tensors,
    take_prefixed,
)

# These are values of `model_type` in a config.
TRANSFORMERS_WHOLE_TYPE = "internvl"
TRANSFORMERS_VIT_TYPE = "internvl_vision"

_FILE_TO_MEMORY_NAMES: RenameRules = {**invert_rules(MEMORY_TO_FILE_NAMES), "^language_model.": "^" + LLM}
_VIT_LAYER_NAME = re.compile(re.escape(VISION) + r"encoder\.layer\.(?P<number>\d+)")


def whole_config(files: PretrainedFiles) -> InternVLConfig:
    """Return the config of a whole InternVL in either layout."""
    if files.model_type == original_layout.WHOLE_MODEL_TYPE:
        config = original_reader.whole_config(files)
    elif files.model_type == TRANSFORMERS_WHOLE_TYPE:
        config = InternVLConfig.from_dict(files.config)
    else:
        raise UserError(
            f"{files.name}: a `{files.model_type}` model, not a whole InternVL, Qwen2.5-VL or Qwen3-VL. "
            "To assemble one from parts, use model.vision and model.llm."
        )
    # This ViT ends with the layer that the projector reads.
    config.vision_config = vision_config(files)
    config.vision_feature_layer = original_layout.LAST_LAYER
    return config


def whole_tensors(files: PretrainedFiles) -> Tensors:
    """Return the tensors of a whole InternVL in either layout."""
    if files.model_type == original_layout.WHOLE_MODEL_TYPE:
        tensors = original_reader.whole_tensors(files)
    else:
        tensors = rename_tensors(files.tensors(), _FILE_TO_MEMORY_NAMES)
    return _without_unused_vit_layers(files, tensors)


def vision_config(files: PretrainedFiles) -> InternVLVisionConfig:
    """Return the config of a stand-alone ViT, or of the one inside a whole InternVL."""
    if files.model_type == TRANSFORMERS_VIT_TYPE:
        return InternVLVisionConfig.from_dict(files.config)
    if files.model_type == original_layout.VIT_MODEL_TYPE:
        return original_reader.vision_config(files.config)
    if files.model_type in plain_vits.MODEL_TYPES:
        return plain_vits.vision_config(files)
    if timm_vits.is_timm(files):
        return timm_vits.vision_config(files)

    if files.model_type == original_layout.WHOLE_MODEL_TYPE:
        config = original_reader.vision_config_of_whole(files)
    elif files.model_type == TRANSFORMERS_WHOLE_TYPE:
        config = InternVLConfig.from_dict(files.config).vision_config
    else:
        raise UserError(
            f"{files.name}: a `{files.model_type}` model cannot be the ViT. "
            "Name an InternViT, a DINOv2, a plain ViT or a whole InternVL."
        )
    if config.model_type != TRANSFORMERS_VIT_TYPE:
        raise UserError(
            f"{files.name}: its ViT is a `{config.model_type}`, and only `{TRANSFORMERS_VIT_TYPE}` reloads."
        )
    used_layers = _used_vit_layers(files)
    if used_layers:
        config.num_hidden_layers = used_layers
        config.use_mean_pooling = True  # This is transformers' way to say that there is no final norm.
    return config


def vision_tensors(files: PretrainedFiles) -> Tensors:
    """Return the tensors of a stand-alone ViT, or of the one inside a whole InternVL."""
    if files.model_type == TRANSFORMERS_VIT_TYPE:
        return add_prefix(VISION, files.tensors())
    if files.model_type == original_layout.VIT_MODEL_TYPE:
        return original_reader.vision_tensors(files.tensors())
    if files.model_type in plain_vits.MODEL_TYPES:
        return plain_vits.vision_tensors(files)
    if timm_vits.is_timm(files):
        return timm_vits.vision_tensors(files)
    if files.model_type == original_layout.WHOLE_MODEL_TYPE:
        # Only the ViT is converted, as the LLM may be one that we cannot read.
        stored = take_prefixed(original_layout.VISION_PREFIX, files.tensors())
        return _without_unused_vit_layers(files, original_reader.vision_tensors(stored))
    return {name: tensor for name, tensor in whole_tensors(files).items() if name.startswith(VISION)}


def with_resized_positions(tensors: Tensors, vit: InternVLVisionConfig) -> Tensors:
    """Return the tensors with the ViT's position embeddings resized to the config's number of patches.

    This is bicubic, as InternViT and DINOv2 do it on the fly for an input of another size.
    """
    name = VISION + "embeddings.position_embeddings"
    side = vit.image_size[0] // vit.patch_size[0]
    if name not in tensors or tensors[name].shape[1] == 1 + side**2:
        return tensors
    class_position = tensors[name][:, :1]  # [1, 1, width]
    patch_positions = tensors[name][:, 1:]  # [1, patches, width]
    stored_side = math.isqrt(patch_positions.shape[1])
    grid = patch_positions.unflatten(1, (stored_side, stored_side)).permute(0, 3, 1, 2)  # [1, width, side, side]
    grid = F.interpolate(grid.float(), size=(side, side), mode="bicubic").to(class_position.dtype)
    return tensors | {name: torch.cat([class_position, grid.flatten(2).transpose(1, 2)], dim=1)}


def _used_vit_layers(files: PretrainedFiles) -> int | None:
    """Return how many ViT layers of a whole model lead to the projector, or None if it reads the ViT's output."""
    key = "select_layer" if files.model_type == original_layout.WHOLE_MODEL_TYPE else "vision_feature_layer"
    selected = files.config.get(key, original_layout.LAST_LAYER)
    if selected == original_layout.LAST_LAYER:
        return None
    layers = files.config["vision_config"]["num_hidden_layers"]
    if not isinstance(selected, int) or not 0 < abs(selected) <= layers:
        raise UserError(f"{files.name}: config.json has {key}={selected!r}, which is not one of its {layers} layers.")
    # It is an index, possibly negative, into the hidden states: the embeddings, and then each layer's output.
    return int(selected % (layers + 1))


def _without_unused_vit_layers(files: PretrainedFiles, tensors: Tensors) -> Tensors:
    """Leave out the ViT's layers after the one that the projector reads, and with them the final norm."""
    used_layers = _used_vit_layers(files)
    if used_layers is None:
        return tensors

    def is_used(name: str) -> bool:
        layer = _VIT_LAYER_NAME.match(name)
        if layer:
            return int(layer["number"]) < used_layers
        return not name.startswith(VISION + "layernorm.")

    return {name: tensor for name, tensor in tensors.items() if is_used(name)}
