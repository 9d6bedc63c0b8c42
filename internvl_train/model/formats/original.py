"""Reads the original layout (`InternVLChatModel`, `InternVisionModel`, InternLM2) without its remote code."""

from typing import Any

from transformers import AutoConfig, InternVLConfig, InternVLVisionConfig

from internvl_train.errors import UserError
from internvl_train.model.formats import internlm2
from internvl_train.model.formats.pretrained import PretrainedFiles, Tensors
from internvl_train.model.formats.renaming import HEAD, LLM, PROJECTOR, VISION, Names, in_thirds, inside, rename, under

WHOLE_MODEL_TYPE = "internvl_chat"
# Both InternViTs carry this type.
VIT_MODEL_TYPE = "intern_vit_6b"
LLM_TYPES = ("qwen2", "qwen3", "llama", internlm2.MODEL_TYPE)

TEMPLATE = "internvl2_5"
_TEMPLATE_PROMPT = (
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)

# The stored config also holds dozens of generation defaults that transformers 5 refuses to save.
LLM_KEYS = (
    "attention_bias attention_dropout bos_token_id eos_token_id head_dim hidden_act hidden_size initializer_range "
    "intermediate_size layer_types max_position_embeddings max_window_layers mlp_bias num_attention_heads "
    "num_hidden_layers num_key_value_heads pad_token_id rms_norm_eps rope_parameters rope_scaling rope_theta "
    "sliding_window tie_word_embeddings use_sliding_window vocab_size"
)
VIT_KEYS = (
    "attention_dropout hidden_act hidden_size image_size intermediate_size layer_norm_eps "
    "num_attention_heads num_hidden_layers patch_size"
)
STORED_VISION, STORED_PROJECTOR, STORED_LLM = "vision_model.", "mlp1.", "language_model."
VIT_NAMES: Names = {
    "^embeddings.class_embedding": "^embeddings.cls_token",
    "^embeddings.position_embedding": "^embeddings.position_embeddings",
    "^embeddings.patch_embedding.": "^embeddings.patch_embeddings.projection.",
    "^encoder.layers.": "^encoder.layer.",
    ".attn.proj.": ".attn.projection_layer.",
    ".attn.": ".attention.",
    ".norm1.": ".layernorm_before.",
    ".norm2.": ".layernorm_after.",
    ".ls": ".lambda_",
}
PROJECTOR_NAMES: Names = {"^0.": "^layer_norm.", "^1.": "^linear_1.", "^3.": "^linear_2."}
LLM_NAMES: Names = {"^model.": "^" + LLM, "^lm_head.weight": "^" + HEAD}


def vision_config(stored: dict[str, Any]) -> InternVLVisionConfig:
    return InternVLVisionConfig(
        **{key: stored[key] for key in VIT_KEYS.split() if key in stored},
        attention_bias=stored.get("qkv_bias", False),
        use_qk_norm=stored.get("qk_normalization", True),
        norm_type=stored.get("norm_type", "rms_norm"),
        projection_dropout=stored.get("dropout", 0.0),
        use_mean_pooling=True,  # transformers' way to say that there is no final norm
    )


def vision_config_of_whole(model: PretrainedFiles) -> InternVLVisionConfig:
    stored = model.config["vision_config"]
    return vision_config(stored | {"image_size": model.config.get("force_image_size") or stored["image_size"]})


def llm_config(model: PretrainedFiles, stored: dict[str, Any]) -> Any:
    kind = stored.get("model_type")
    if kind not in LLM_TYPES:
        raise UserError(
            f"{model.name}: its LLM is `{kind}`, and the original layout is read with {', '.join(LLM_TYPES)}. "
            "Use the model's transformers-layout release (named `...-hf`), or take its ViT with model.vision."
        )
    if kind == internlm2.MODEL_TYPE:
        kind, stored = "llama", internlm2.DEFAULTS | stored
        stored["attention_bias"] = stored["bias"]
    settings = {key: stored[key] for key in LLM_KEYS.split() if key in stored}
    # transformers writes into the mapping that it is given.
    return AutoConfig.for_model(
        kind, **{key: dict(own) if isinstance(own, dict) else own for key, own in settings.items()}
    )


def whole_config(model: PretrainedFiles) -> InternVLConfig:
    text_config = llm_config(model, model.config["llm_config"])
    for key, supported in {"ps_version": "v2", "template": TEMPLATE}.items():
        if (found := model.config.get(key)) != supported:
            raise UserError(
                f"{model.name}: config.json has {key}={found!r}, and only {supported!r} is supported. "
                "Use an InternVL 2.5 or later, or take this one's ViT with model.vision."
            )
    return InternVLConfig(
        vision_config=vision_config_of_whole(model),
        text_config=text_config,
        downsample_ratio=model.config.get("downsample_ratio", 0.5),
        tie_word_embeddings=text_config.tie_word_embeddings,
    )


def system_prompt(stored: dict[str, Any]) -> str:
    prompt = stored.get("system_message")
    return _TEMPLATE_PROMPT if prompt is None else str(prompt)


def vision_tensors(stored: Tensors) -> Tensors:
    return under(VISION, in_thirds(rename(stored, VIT_NAMES)))


def whole_tensors(model: PretrainedFiles) -> Tensors:
    stored, settings = model.tensors(), model.config["llm_config"]
    llm = inside(STORED_LLM, stored)
    if settings["model_type"] == internlm2.MODEL_TYPE:
        llm = internlm2.llama_tensors(llm, llm_config(model, settings))
    projector = under(PROJECTOR, rename(inside(STORED_PROJECTOR, stored), PROJECTOR_NAMES))
    unknown = {
        name: stored[name] for name in stored if not name.startswith((STORED_VISION, STORED_PROJECTOR, STORED_LLM))
    }
    return vision_tensors(inside(STORED_VISION, stored)) | projector | rename(llm, LLM_NAMES) | unknown
