"""This module reads the original layout as transformers' configs and tensors, without running its remote code."""

from typing import Any

from transformers import AutoConfig, InternVLConfig, InternVLVisionConfig

from internvl_train.errors import UserError
from internvl_train.model.formats import internlm2
from internvl_train.model.formats.chat_template import ChatStyle
from internvl_train.model.formats.original_layout import (
    FLASH_PREFIXES,
    LLM_CONFIG_KEYS,
    LLM_NAMES,
    LLM_PREFIX,
    LLM_TYPES,
    PIXEL_SHUFFLE_VERSION,
    PROJECTOR_NAMES,
    PROJECTOR_PREFIX,
    TEMPLATES,
    VISION_PREFIX,
    VIT_CONFIG_KEYS,
    VIT_NAMES,
)
from internvl_train.model.formats.pretrained import PretrainedFiles, Tensors
from internvl_train.model.formats.tensor_names import (
    PROJECTOR,
    VISION,
    add_prefix,
    rename_tensors,
    split_qkv,
    take_prefixed,
)


def whole_config(files: PretrainedFiles) -> InternVLConfig:
    """Return transformers' config for an `InternVLChatModel`, or refuse one that it cannot express."""
    text_config = llm_config(files, files.config["llm_config"])
    if files.config.get("flash_mode"):
        raise _flash_error(files)
    for key, supported in {"ps_version": [PIXEL_SHUFFLE_VERSION], "template": list(TEMPLATES)}.items():
        value = files.config.get(key)
        if value not in supported:
            raise UserError(
                f"{files.name}: config.json has {key}={value!r}, and only {', '.join(supported)} can be read. "
                "Use another InternVL, from 2 on, or take this one's ViT with model.vision."
            )
    return InternVLConfig(
        vision_config=vision_config_of_whole(files),
        text_config=text_config,
        downsample_ratio=files.config.get("downsample_ratio", 0.5),
        tie_word_embeddings=text_config.tie_word_embeddings,
    )


def vision_config(stored: dict[str, Any]) -> InternVLVisionConfig:
    """Return transformers' config for an InternViT's stored one. The defaults are upstream's."""
    return InternVLVisionConfig(
        **{key: stored[key] for key in VIT_CONFIG_KEYS if key in stored},
        attention_bias=stored.get("qkv_bias", False),
        use_qk_norm=stored.get("qk_normalization", True),
        norm_type=stored.get("norm_type", "rms_norm"),
        projection_dropout=stored.get("dropout", 0.0),
        use_mean_pooling=True,  # This is transformers' way to say that there is no final norm.
    )


def vision_config_of_whole(files: PretrainedFiles) -> InternVLVisionConfig:
    """Return the config of the ViT inside a whole model, whose `force_image_size` overrules the ViT's size."""
    stored = files.config["vision_config"]
    image_size = files.config.get("force_image_size") or stored["image_size"]
    return vision_config(stored | {"image_size": image_size})


def llm_config(files: PretrainedFiles, stored: dict[str, Any]) -> Any:
    """Return transformers' config for an LLM's stored one. An InternLM2 becomes a Llama."""
    model_type = stored.get("model_type")
    refuse_gpt_oss(files, model_type)
    if model_type not in LLM_TYPES:
        raise UserError(
            f"{files.name}: its LLM is `{model_type}`, and the original layout is read with {', '.join(LLM_TYPES)}. "
            "Use the model's transformers-layout release (named `...-hf`), or take its ViT with model.vision."
        )
    if model_type == internlm2.MODEL_TYPE:
        model_type = "llama"
        stored = internlm2.CONFIG_DEFAULTS | stored
        stored["attention_bias"] = stored["bias"]
    settings = {key: stored[key] for key in LLM_CONFIG_KEYS if key in stored}
    # transformers writes into the mappings that it is given, so it gets copies.
    settings = {key: dict(value) if isinstance(value, dict) else value for key, value in settings.items()}
    return AutoConfig.for_model(model_type, **settings)


def refuse_gpt_oss(files: PretrainedFiles, llm_type: str | None) -> None:
    if llm_type == "gpt_oss":
        raise UserError(
            f"{files.name}: its LLM is GPT-OSS, which has attention sinks and is not ChatML, so it does not train here "
            "in either layout. Use another InternVL, or take this one's ViT with model.vision."
        )


def _flash_error(files: PretrainedFiles) -> UserError:
    return UserError(
        f"{files.name}: is an InternVL3.5-Flash, whose router and second projector transformers' InternVL lacks. "
        "Use the release of the same size without `-Flash` in its name."
    )


def chat_style(stored: dict[str, Any]) -> ChatStyle:
    """Return the style in which upstream's code chats with a whole model of this config."""
    style = TEMPLATES[stored["template"]]
    prompt = stored.get("system_message")
    return style if prompt is None else style._replace(system_prompt=str(prompt))


def whole_tensors(files: PretrainedFiles) -> Tensors:
    """Return an `InternVLChatModel`'s tensors under transformers' names."""
    stored = files.tensors()
    if any(name.startswith(FLASH_PREFIXES) for name in stored):
        raise _flash_error(files)
    vision = vision_tensors(take_prefixed(VISION_PREFIX, stored))
    projector = add_prefix(PROJECTOR, rename_tensors(take_prefixed(PROJECTOR_PREFIX, stored), PROJECTOR_NAMES))

    llm = take_prefixed(LLM_PREFIX, stored)
    stored_llm_config = files.config["llm_config"]
    if stored_llm_config["model_type"] == internlm2.MODEL_TYPE:
        llm = internlm2.llama_tensors(llm, llm_config(files, stored_llm_config))
    llm = rename_tensors(llm, LLM_NAMES)

    # Any other tensor is passed on, for the loader to refuse.
    known_prefixes = (VISION_PREFIX, PROJECTOR_PREFIX, LLM_PREFIX)
    unknown = {name: tensor for name, tensor in stored.items() if not name.startswith(known_prefixes)}
    return vision | projector | llm | unknown


def vision_tensors(stored: Tensors) -> Tensors:
    """Return an `InternVisionModel`'s tensors under transformers' names."""
    return add_prefix(VISION, split_qkv(rename_tensors(stored, VIT_NAMES)))
