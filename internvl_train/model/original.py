"""Reads the original layout (`InternVLChatModel`, `InternVisionModel`) without its remote code."""

from typing import Any

from transformers import InternVLConfig, InternVLVisionConfig, Qwen2Config

from internvl_train.errors import UserError
from internvl_train.model.pretrained import Pretrained, Tensors
from internvl_train.model.renaming import HEAD, LLM, PROJECTOR, VISION, rename, under

WHOLE_MODEL_TYPE = "internvl_chat"
# Both InternViTs carry this type.
VIT_MODEL_TYPE = "intern_vit_6b"

_TEMPLATE = "internvl2_5"
_TEMPLATE_PROMPT = (
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)

# The stored config also holds dozens of generation defaults that transformers 5 refuses to save.
_QWEN2_KEYS = (
    "attention_dropout bos_token_id eos_token_id hidden_act hidden_size initializer_range intermediate_size "
    "max_position_embeddings max_window_layers num_attention_heads num_hidden_layers num_key_value_heads "
    "pad_token_id rms_norm_eps rope_scaling rope_theta sliding_window tie_word_embeddings use_sliding_window vocab_size"
)
_VIT_KEYS = (
    "attention_dropout hidden_act hidden_size image_size intermediate_size layer_norm_eps "
    "num_attention_heads num_hidden_layers patch_size"
)
_VIT_NAMES = {
    r"^embeddings\.class_embedding$": "embeddings.cls_token",
    r"^embeddings\.position_embedding$": "embeddings.position_embeddings",
    r"^embeddings\.patch_embedding\.": "embeddings.patch_embeddings.projection.",
    r"^encoder\.layers\.": "encoder.layer.",
    r"\.attn\.proj\.": ".attention.projection_layer.",
    r"\.attn\.": ".attention.",
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
    r"\.ls([12])$": r".lambda_\1",
}
_OTHER_NAMES = {
    r"^mlp1\.0\.": PROJECTOR + "layer_norm.",
    r"^mlp1\.1\.": PROJECTOR + "linear_1.",
    r"^mlp1\.3\.": PROJECTOR + "linear_2.",
    r"^language_model\.lm_head\.weight$": HEAD,
    r"^language_model\.model\.": LLM,
}


def vision_config(stored: dict[str, Any]) -> InternVLVisionConfig:
    return InternVLVisionConfig(
        **{key: stored[key] for key in _VIT_KEYS.split() if key in stored},
        attention_bias=stored.get("qkv_bias", False),
        use_qk_norm=stored.get("qk_normalization", True),
        norm_type=stored.get("norm_type", "rms_norm"),
        projection_dropout=stored.get("dropout", 0.0),
        use_mean_pooling=True,  # transformers' way to say that there is no final norm
    )


def vision_config_of_whole(model: Pretrained) -> InternVLVisionConfig:
    _require(model, "select_layer", -1)
    stored = model.config["vision_config"]
    return vision_config(stored | {"image_size": model.config.get("force_image_size") or stored["image_size"]})


def whole_config(model: Pretrained) -> InternVLConfig:
    llm = model.config["llm_config"]
    if llm.get("model_type") != "qwen2":
        raise UserError(
            f"{model.name}: its LLM is `{llm.get('model_type')}`, and only Qwen2 is read in the original layout. "
            "Use the model's transformers-layout release (named `...-hf`), or take its ViT with model.vision."
        )
    _require(model, "ps_version", "v2")
    _require(model, "template", _TEMPLATE)
    text_config = Qwen2Config(**{key: llm[key] for key in _QWEN2_KEYS.split() if key in llm})
    return InternVLConfig(
        vision_config=vision_config_of_whole(model),
        text_config=text_config,
        downsample_ratio=model.config.get("downsample_ratio", 0.5),
        tie_word_embeddings=text_config.tie_word_embeddings,
    )


def _require(model: Pretrained, key: str, supported: object) -> None:
    # Upstream's default for `select_layer` is the supported value; those for the other keys are not.
    found = model.config.get(key, -1 if key == "select_layer" else None)
    if found != supported:
        raise UserError(f"{model.name}: config.json has {key}={found!r}, and only {supported!r} is supported.")


def system_prompt(model: Pretrained) -> str:
    prompt = model.config.get("system_message")
    return _TEMPLATE_PROMPT if prompt is None else str(prompt)


def vision_tensors(stored: Tensors) -> Tensors:
    tensors = {}
    for name, tensor in rename(stored, _VIT_NAMES).items():
        if ".qkv." in name:
            for letter, third in zip("qkv", tensor.chunk(3), strict=True):
                tensors[name.replace(".qkv.", f".{letter}_proj.")] = third
        else:
            tensors[name] = tensor
    return under(VISION, tensors)


def whole_tensors(stored: Tensors) -> Tensors:
    prefix = "vision_model."
    vision = {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}
    others = {name: tensor for name, tensor in stored.items() if not name.startswith(prefix)}
    return vision_tensors(vision) | rename(others, _OTHER_NAMES)
