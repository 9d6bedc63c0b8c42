"""This module reads timm's plain ViTs as an `InternVLVisionModel`.

Such a config only names the architecture, so timm builds the model without weights, and we inspect that.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import InternVLVisionConfig

from internvl_train.errors import UserError
from internvl_train.extras import require_extra
from internvl_train.model.formats.plain_vits import DEFAULT_TILE_SIZE, with_layer_scales
from internvl_train.model.formats.pretrained import PretrainedFiles, Tensors
from internvl_train.model.formats.tensor_names import VISION, RenameRules, add_prefix, rename_tensors, split_qkv

_POSITIONS = "embeddings.position_embeddings"
_NAMES: RenameRules = {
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
_UNUSED_PREFIXES = ("head.", "fc_norm.", "attn_pool.")
# This gives transformers' name for each of timm's activation classes that it has too.
_ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_pytorch_tanh", "QuickGELU": "quick_gelu"}


def is_timm(files: PretrainedFiles) -> bool:
    return "architecture" in files.config and "pretrained_cfg" in files.config


def vision_config(files: PretrainedFiles) -> InternVLVisionConfig:
    vit = _build_without_weights(files)
    unsupported = _unsupported_features(vit)
    if unsupported:
        raise UserError(
            f"{files.name}: has {' and '.join(unsupported)}, which InternVL's ViT cannot express. Use a plain ViT."
        )
    layer = vit.blocks[0]
    return InternVLVisionConfig(
        hidden_size=vit.embed_dim,
        num_hidden_layers=len(vit.blocks),
        num_attention_heads=layer.attn.num_heads,
        intermediate_size=layer.mlp.fc1.out_features,
        hidden_act=_ACTIVATIONS[_class_name(layer.mlp.act)],
        layer_norm_eps=layer.norm1.eps,
        image_size=DEFAULT_TILE_SIZE,
        patch_size=vit.patch_embed.patch_size[0],
        attention_bias=layer.attn.qkv.bias is not None,
        use_mean_pooling=isinstance(vit.norm, nn.Identity),  # To transformers, this means that there is no final norm.
    )


def vision_tensors(files: PretrainedFiles) -> Tensors:
    vit = _build_without_weights(files)
    stored = {name: tensor for name, tensor in files.tensors().items() if not name.startswith(_UNUSED_PREFIXES)}
    tensors = split_qkv(rename_tensors(stored, _NAMES))
    if vit.no_embed_class and _POSITIONS in tensors:
        # This ViT adds no position to its class token, which is the same as adding zeros.
        tensors[_POSITIONS] = F.pad(tensors[_POSITIONS], (0, 0, 1, 0))  # [1, 1 + patches, width]
    if isinstance(vit.blocks[0].ls1, nn.Identity):
        tensors = with_layer_scales(tensors)
    return add_prefix(VISION, tensors)


def _build_without_weights(files: PretrainedFiles) -> Any:
    require_extra("timm", "A ViT from timm")
    import timm

    architecture = str(files.config["architecture"])
    arguments = {}
    if "global_pool" in files.config:
        arguments["global_pool"] = files.config["global_pool"]
    try:
        # `timm.create_model` is avoided, as its arguments can name a pickle to load.
        build = timm.models.model_entrypoint(architecture)
        arguments = arguments | files.config.get("model_args", {})
        with torch.device("meta"):
            return build(pretrained=False, **arguments)
    except (KeyError, TypeError, ValueError, AssertionError, RuntimeError) as error:
        raise UserError(
            f"{files.name}: timm {timm.__version__} cannot build `{architecture}` ({error}). Use another ViT."
        ) from None


def _class_name(module: Any) -> str:
    return type(module).__name__


def _unsupported_features(vit: Any) -> list[str]:
    """Return what this model has that InternVL's ViT cannot express, in words for the user."""
    if _class_name(vit) != "VisionTransformer":
        return [f"the class {_class_name(vit)}"]
    layer = vit.blocks[0]
    is_plain_layer = (
        _class_name(layer) == "Block"
        and _class_name(getattr(layer, "attn", None)) == "Attention"
        and _class_name(layer.mlp) == "Mlp"
    )
    if not is_plain_layer:
        return ["other layers than attention and a two-layer MLP"]

    inner_norms = [layer.attn.q_norm, getattr(layer.attn, "norm", nn.Identity()), layer.mlp.norm]
    activation = _class_name(layer.mlp.act)
    features = {
        "no class token": vit.cls_token is None,
        "register tokens": vit.reg_token is not None,
        "no learned positions": vit.pos_embed is None,
        "a convolutional stem": _class_name(vit.patch_embed) != "PatchEmbed",
        "a norm before its first layer": _class_name(vit.norm_pre) != "Identity",
        "more norms in a layer": any(_class_name(norm) != "Identity" for norm in inner_norms),
        "other norms than LayerNorm": not isinstance(layer.norm1, nn.LayerNorm),
        f"the activation {activation}": activation not in _ACTIVATIONS,
    }
    return [feature for feature, is_present in features.items() if is_present]
