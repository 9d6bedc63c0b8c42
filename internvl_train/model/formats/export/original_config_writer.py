"""This module writes the config and the remote code of the original layout.

A model that came from that layout gets the files of its origin (see `remote_code.py`) back, with what training
changed. Any other gets new ones.
"""

from pathlib import Path
from typing import Any

import torch

from internvl_train.config.documents import read_mapping
from internvl_train.errors import UserError
from internvl_train.model.formats import original_layout, original_reader
from internvl_train.model.formats.export.exported_model import ExportedModel
from internvl_train.model.formats.export.original_tokenizer_writer import (
    add_new_tokens,
    stop_at_turn_end,
    write_chat_template,
    write_tokenizer,
)
from internvl_train.model.formats.portable import llm_keys_for_others, write_json
from internvl_train.model.formats.preprocessing import VIT_PREPROCESSOR_FILE, Preprocessing
from internvl_train.model.formats.remote_code import ORIGIN_FILE_PATTERNS, copy_files, find_origin

_VIT_FILE_PATTERNS = ("*intern_vit.py", "flash_attention.py", "preprocessor_config.json")
_VIT_AUTO_MAP = {
    "AutoConfig": "configuration_intern_vit.InternVisionConfig",
    "AutoModel": "modeling_intern_vit.InternVisionModel",
}


def refuse_inexpressible(model: ExportedModel, with_llm: bool) -> None:
    """Refuse a model that upstream's code would compute differently. Without `with_llm`, only the ViT is checked."""
    config = model.vlm.config
    vit = config.vision_config
    llm_type = config.text_config.model_type
    preprocessing = model.blueprint.preprocessing
    has_imagenet_statistics = torch.allclose(
        torch.tensor([preprocessing.mean, preprocessing.std]), torch.tensor([Preprocessing.mean, Preprocessing.std])
    )
    features = {
        "a ViT with a final norm": not vit.use_mean_pooling,
        "a ViT with a mask token or without positions": vit.use_mask_token or not vit.use_absolute_position_embeddings,
        "pixels normalised otherwise than for ImageNet": not has_imagenet_statistics,
        f"a `{llm_type}` LLM": with_llm and llm_type not in original_layout.LLM_TYPES,
        "another projector": with_llm and config.projector_hidden_act != "gelu",
    }
    unsupported = [feature for feature, is_present in features.items() if is_present]
    if unsupported:
        raise UserError(
            f"{model.name}: the original layout cannot hold {' or '.join(unsupported)}. Use --layout transformers."
        )


def write_whole_files(model: ExportedModel, dtype: torch.dtype, code_folder: Path | None, folder: Path) -> None:
    """Write all of an `InternVLChatModel`'s folder but its weights. The code in `code_folder` replaces the origin's."""
    config = _whole_config(model, dtype)
    origin = find_origin(model.blueprint)
    if origin:
        copy_files(origin, folder, ORIGIN_FILE_PATTERNS)
        add_new_tokens(model.blueprint, folder)
    else:
        write_tokenizer(model.blueprint, folder)
    write_chat_template(model.blueprint, folder)
    stop_at_turn_end(model.blueprint, folder)
    if not (folder / VIT_PREPROCESSOR_FILE).exists():  # llama.cpp takes the pixel statistics from it.
        size = model.blueprint.tile_size
        statistics = {"image_mean": Preprocessing.mean, "image_std": Preprocessing.std}
        settings = {"image_processor_type": "CLIPImageProcessor", "size": size, "crop_size": size, **statistics}
        write_json(folder / VIT_PREPROCESSOR_FILE, settings)
    if code_folder:
        copy_files(code_folder, folder, ["*.py"])
        config["auto_map"] = read_mapping(code_folder / "config.json")["auto_map"]
    write_json(folder / "config.json", config)


def write_vit_files(model: ExportedModel, dtype: torch.dtype, code_folder: Path | None, folder: Path) -> None:
    """Write all of an `InternVisionModel`'s folder but its weights. The code in `code_folder` replaces the origin's."""
    config = _vision_config(model, dtype)
    config["torch_dtype"] = _dtype_name(dtype)
    code_folder = code_folder or find_origin(model.blueprint)
    if code_folder:
        copy_files(code_folder, folder, _VIT_FILE_PATTERNS)
    if (folder / "modeling_intern_vit.py").exists():
        config["auto_map"] = _VIT_AUTO_MAP
    write_json(folder / "config.json", config)


def _whole_config(model: ExportedModel, dtype: torch.dtype) -> dict[str, Any]:
    defaults = {
        "architectures": ["InternVLChatModel"],
        "model_type": original_layout.WHOLE_MODEL_TYPE,
        "ps_version": original_layout.PIXEL_SHUFFLE_VERSION,
        "template": _template_name(model),
        "downsample_ratio": model.vlm.config.downsample_ratio,
        "min_dynamic_patch": 1,
    }
    # These say how the model was trained and is written, so they overrule the origin's.
    overrides = {
        "torch_dtype": _dtype_name(dtype),
        "vision_config": _vision_config(model, dtype),
        "llm_config": _llm_config(model, dtype),
        "select_layer": original_layout.LAST_LAYER,
        "force_image_size": model.blueprint.tile_size,
        "max_dynamic_patch": model.max_tiles,
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "pad2square": False,
        "use_backbone_lora": 0,
        "use_llm_lora": 0,
        "tie_word_embeddings": False,
    }
    config = defaults | _with_dtype(model.origin_config(), dtype) | overrides
    if model.blueprint.system_prompt != original_reader.chat_style(config).system_prompt:
        config["system_message"] = model.blueprint.system_prompt
    return config


def _template_name(model: ExportedModel) -> str:
    """Return the first of upstream's templates that ends turns as the model's does."""
    after_turn = model.blueprint.chat_style.after_turn
    return next(name for name, style in original_layout.TEMPLATES.items() if style.after_turn == after_turn)


def _vision_config(model: ExportedModel, dtype: torch.dtype) -> dict[str, Any]:
    vit = model.vlm.config.vision_config
    origin_config = model.origin_config().get("vision_config")
    if origin_config:
        changed = {"image_size": vit.image_size[0], "num_hidden_layers": vit.num_hidden_layers}
        return _with_dtype(origin_config, dtype) | changed
    return {
        "architectures": ["InternVisionModel"],
        "model_type": original_layout.VIT_MODEL_TYPE,
        **{key: getattr(vit, key) for key in original_layout.VIT_CONFIG_KEYS},
        # transformers has a height and a width for these two, and upstream has one number.
        "image_size": vit.image_size[0],
        "patch_size": vit.patch_size[0],
        "qkv_bias": vit.attention_bias,
        "norm_type": vit.norm_type,
        "qk_normalization": vit.use_qk_norm,
        "dropout": vit.projection_dropout,
    }


def _llm_config(model: ExportedModel, dtype: torch.dtype) -> dict[str, Any]:
    llm = model.vlm.config.text_config
    origin_config = model.origin_config().get("llm_config")
    if origin_config:
        changed = {"vocab_size": llm.vocab_size, "tie_word_embeddings": llm.tie_word_embeddings}
        return _with_dtype(origin_config, dtype) | changed
    config = {key: getattr(llm, key) for key in original_layout.LLM_CONFIG_KEYS if hasattr(llm, key)}
    del config["rope_parameters"]  # Upstream's code runs on transformers 4.
    return {"model_type": llm.model_type} | config | llm_keys_for_others(llm)


def _with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Return a copy of the config with the new precision under whichever of the two keys it uses for one."""
    return config | {key: _dtype_name(dtype) for key in ("torch_dtype", "dtype") if config.get(key)}


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
