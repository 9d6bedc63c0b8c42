"""This module reads transformers' DINOv2 and ViT as an `InternVLVisionModel`, which expresses them exactly.

Any other vision class would train, and then not reload.
"""

from typing import Any

import torch
from transformers import AutoConfig, InternVLVisionConfig

from internvl_train.errors import UserError
from internvl_train.model.formats.pretrained import PretrainedFiles, Tensors
from internvl_train.model.formats.tensor_names import VISION, RenameRules, add_prefix, rename_tensors

MODEL_TYPES = ("dinov2", "vit")
# These ViTs get InternViT's tile size by default, whatever size they were trained at.
DEFAULT_TILE_SIZE = 448

_NAMES: RenameRules = {
    "^dinov2.": "^",
    "^vit.": "^",
    "^layers.": "^encoder.layer.",
    ".attention.attention.query.": ".attention.q_proj.",
    ".attention.attention.key.": ".attention.k_proj.",
    ".attention.attention.value.": ".attention.v_proj.",
    ".attention.output.dense.": ".attention.projection_layer.",
    ".attention.o_proj.": ".attention.projection_layer.",
    ".intermediate.dense.": ".mlp.fc1.",
    ".output.dense.": ".mlp.fc2.",
    ".layer_scale1.lambda1": ".lambda_1",
    ".layer_scale2.lambda1": ".lambda_2",
    ".norm1.": ".layernorm_before.",
    ".norm2.": ".layernorm_after.",
}
_UNUSED_PREFIXES = ("embeddings.mask_token", "classifier.", "pooler.")
# A layer scale has the shape of the norm at the start of its branch.
_LAYER_SCALES_BY_NORM = {"layernorm_before.weight": "lambda_1", "layernorm_after.weight": "lambda_2"}


def vision_config(files: PretrainedFiles) -> InternVLVisionConfig:
    config_class: Any = type(AutoConfig.for_model(files.model_type))
    stored = config_class.from_dict(files.config)
    is_dinov2 = files.model_type == "dinov2"
    if is_dinov2 and stored.use_swiglu_ffn:
        raise UserError(f"{files.name}: InternVL's ViT has no SwiGLU layers. Use DINOv2 small, base or large.")
    return InternVLVisionConfig(
        hidden_size=stored.hidden_size,
        num_hidden_layers=stored.num_hidden_layers,
        num_attention_heads=stored.num_attention_heads,
        intermediate_size=int(stored.hidden_size * stored.mlp_ratio) if is_dinov2 else stored.intermediate_size,
        hidden_act=stored.hidden_act,
        layer_norm_eps=stored.layer_norm_eps,
        image_size=DEFAULT_TILE_SIZE,
        patch_size=stored.patch_size,
        attention_bias=stored.qkv_bias,
        use_mean_pooling=False,  # This is transformers' way to say that there is a final norm.
    )


def vision_tensors(files: PretrainedFiles) -> Tensors:
    tensors = rename_tensors(files.tensors(), _NAMES)
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_UNUSED_PREFIXES)}
    if files.model_type != "dinov2":
        tensors = with_layer_scales(tensors)
    return add_prefix(VISION, tensors)


def with_layer_scales(tensors: Tensors) -> Tensors:
    """Add layer scales of 1 to a ViT that has none, as InternVL's ViT always has them."""
    layer_scales = {}
    for name, tensor in tensors.items():
        for norm_name, scale_name in _LAYER_SCALES_BY_NORM.items():
            if name.endswith(norm_name):
                layer_scales[name.replace(norm_name, scale_name)] = torch.ones_like(tensor)
    return tensors | layer_scales
