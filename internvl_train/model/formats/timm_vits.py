"""timm's plain ViTs as an `InternVLVisionModel`. A config only names the architecture, so timm builds it, empty."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import InternVLVisionConfig

from internvl_train.errors import UserError
from internvl_train.extras import require_extra
from internvl_train.model.formats.plain_vits import TILE_SIZE, with_layer_scales
from internvl_train.model.formats.pretrained import PretrainedFiles, Tensors
from internvl_train.model.formats.renaming import VISION, Names, in_thirds, rename, under

_POSITIONS = "embeddings.position_embeddings"
_NAMES: Names = {
    "^cls_token": "^embeddings.cls_token",
    "^pos_embed": "^" + _POSITIONS,
    "^patch_embed.proj.": "^embeddings.patch_embeddings.projection.",
    "^blocks.": "^encoder.layer.",
    "^norm.": "^layernorm.",
    ".attn.proj.": ".attn.projection_layer.",
    ".attn.": ".attention.",
    ".norm1.": ".layernorm_before.",
    ".norm2.": ".layernorm_after.",
    ".ls1.gamma": ".lambda_1",
    ".ls2.gamma": ".lambda_2",
}
_UNUSED = ("head.", "fc_norm.", "attn_pool.")
_ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_pytorch_tanh", "QuickGELU": "quick_gelu"}


def is_timm(model: PretrainedFiles) -> bool:
    return "architecture" in model.config and "pretrained_cfg" in model.config


def _empty(model: PretrainedFiles) -> Any:
    require_extra("timm", "A ViT from timm")
    import timm

    name, settings = str(model.config["architecture"]), model.config.get("model_args", {})
    try:
        # Not `create_model`, whose arguments can name a pickle to load.
        build = timm.models.model_entrypoint(name)
        with torch.device("meta"):
            return build(
                pretrained=False, **{key: model.config[key] for key in {"global_pool"} & set(model.config)} | settings
            )
    except (KeyError, TypeError, ValueError, AssertionError, RuntimeError) as error:
        raise UserError(
            f"{model.name}: timm {timm.__version__} cannot build `{name}` ({error}). Use another ViT."
        ) from None


def _differences(vit: Any) -> list[str]:
    def kind(module: Any) -> str:
        return type(module).__name__

    if kind(vit) != "VisionTransformer":
        return [f"the class {kind(vit)}"]
    layer = vit.blocks[0]
    if (kind(layer), kind(getattr(layer, "attn", None)), kind(layer.mlp)) != ("Block", "Attention", "Mlp"):
        return ["other layers than attention and a two-layer MLP"]
    inner = [layer.attn.q_norm, getattr(layer.attn, "norm", nn.Identity()), layer.mlp.norm]
    checks = {
        "no class token": vit.cls_token is None,
        "register tokens": vit.reg_token is not None,
        "no learned positions": vit.pos_embed is None,
        "a convolutional stem": kind(vit.patch_embed) != "PatchEmbed",
        "a norm before its first layer": kind(vit.norm_pre) != "Identity",
        "more norms in a layer": any(kind(norm) != "Identity" for norm in inner),
        "other norms than LayerNorm": not isinstance(layer.norm1, nn.LayerNorm),
        f"the activation {kind(layer.mlp.act)}": kind(layer.mlp.act) not in _ACTIVATIONS,
    }
    return list(filter(checks.get, checks))


def vision_config(model: PretrainedFiles) -> InternVLVisionConfig:
    vit = _empty(model)
    if differences := _differences(vit):
        raise UserError(
            f"{model.name}: has {' and '.join(differences)}, which InternVL's ViT cannot express. Use a plain ViT."
        )
    layer = vit.blocks[0]
    return InternVLVisionConfig(
        hidden_size=vit.embed_dim,
        num_hidden_layers=len(vit.blocks),
        num_attention_heads=layer.attn.num_heads,
        intermediate_size=layer.mlp.fc1.out_features,
        hidden_act=_ACTIVATIONS[type(layer.mlp.act).__name__],
        layer_norm_eps=layer.norm1.eps,
        image_size=TILE_SIZE,
        patch_size=vit.patch_embed.patch_size[0],
        attention_bias=layer.attn.qkv.bias is not None,
        use_mean_pooling=isinstance(vit.norm, nn.Identity),
    )


def vision_tensors(model: PretrainedFiles) -> Tensors:
    vit, stored = _empty(model), model.tensors()
    tensors = in_thirds(rename({name: stored[name] for name in stored if not name.startswith(_UNUSED)}, _NAMES))
    if vit.no_embed_class and _POSITIONS in tensors:
        tensors[_POSITIONS] = F.pad(tensors[_POSITIONS], (0, 0, 1, 0))
    return under(VISION, with_layer_scales(tensors) if isinstance(vit.blocks[0].ls1, nn.Identity) else tensors)
