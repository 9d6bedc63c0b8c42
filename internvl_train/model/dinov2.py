"""DINOv2 as an `InternVLVisionModel`, which expresses it exactly. Any other vision class would not reload."""

from transformers import Dinov2Config, InternVLVisionConfig

from internvl_train.errors import UserError
from internvl_train.model.pretrained import Pretrained, Tensors
from internvl_train.model.renaming import VISION, rename, under

MODEL_TYPE = "dinov2"

_NAMES = {
    r"^dinov2\.": "",
    r"\.attention\.attention\.(q|k|v)(uery|ey|alue)\.": r".attention.\1_proj.",
    r"\.attention\.(output\.dense|o_proj)\.": ".attention.projection_layer.",
    r"\.layer_scale([12])\.lambda1$": r".lambda_\1",
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
}
_UNUSED = ("embeddings.mask_token", "classifier.weight", "classifier.bias")


def vision_config(model: Pretrained) -> InternVLVisionConfig:
    stored = Dinov2Config.from_dict(model.config)
    if stored.use_swiglu_ffn:
        raise UserError(f"{model.name}: InternVL's ViT has no SwiGLU layers. Use DINOv2 small, base or large.")
    return InternVLVisionConfig(
        hidden_size=stored.hidden_size,
        num_hidden_layers=stored.num_hidden_layers,
        num_attention_heads=stored.num_attention_heads,
        intermediate_size=int(stored.hidden_size * stored.mlp_ratio),
        hidden_act=stored.hidden_act,
        layer_norm_eps=stored.layer_norm_eps,
        image_size=448,
        patch_size=stored.patch_size,
        attention_bias=stored.qkv_bias,
        use_mean_pooling=False,  # transformers' way to say that there is a final norm
    )


def vision_tensors(stored: Tensors) -> Tensors:
    return under(VISION, {name: tensor for name, tensor in rename(stored, _NAMES).items() if name not in _UNUSED})
