"""transformers' DINOv2 and ViT as an `InternVLVisionModel`, which expresses them exactly.

Any other vision class would train, and then not reload.
"""

from typing import Any

import torch
from transformers import AutoConfig, InternVLVisionConfig

from internvl_train.errors import UserError
from internvl_train.model.formats.pretrained import PretrainedFiles, Tensors
from internvl_train.model.formats.renaming import VISION, Names, rename, under

MODEL_TYPES = ("dinov2", "vit")
TILE_SIZE = 448

_NAMES: Names = {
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
_UNUSED = ("embeddings.mask_token", "classifier.", "pooler.")


def vision_config(model: PretrainedFiles) -> InternVLVisionConfig:
    stored: Any = type(AutoConfig.for_model(model.model_type)).from_dict(model.config)
    is_dinov2 = model.model_type == "dinov2"
    if is_dinov2 and stored.use_swiglu_ffn:
        raise UserError(f"{model.name}: InternVL's ViT has no SwiGLU layers. Use DINOv2 small, base or large.")
    return InternVLVisionConfig(
        hidden_size=stored.hidden_size,
        num_hidden_layers=stored.num_hidden_layers,
        num_attention_heads=stored.num_attention_heads,
        intermediate_size=int(stored.hidden_size * stored.mlp_ratio) if is_dinov2 else stored.intermediate_size,
        hidden_act=stored.hidden_act,
        layer_norm_eps=stored.layer_norm_eps,
        image_size=TILE_SIZE,
        patch_size=stored.patch_size,
        attention_bias=stored.qkv_bias,
        use_mean_pooling=False,  # transformers' way to say that there is a final norm
    )


def vision_tensors(model: PretrainedFiles) -> Tensors:
    tensors = {name: tensor for name, tensor in rename(model.tensors(), _NAMES).items() if not name.startswith(_UNUSED)}
    return under(VISION, tensors if model.model_type == "dinov2" else with_layer_scales(tensors))


def with_layer_scales(tensors: Tensors) -> Tensors:
    """For a ViT that has none, they start at 1."""
    norms = {"layernorm_before.weight": "lambda_1", "layernorm_after.weight": "lambda_2"}
    return tensors | {
        name.replace(norm, scale): torch.ones_like(tensor)
        for name, tensor in tensors.items()
        for norm, scale in norms.items()
        if name.endswith(norm)
    }
