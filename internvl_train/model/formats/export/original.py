"""The original layout: its tensors' names, and the config and tokenizer files that go with them."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from internvl_train.config.documents import read_mapping
from internvl_train.errors import UserError
from internvl_train.model.formats import internlm2, original
from internvl_train.model.formats.export.source import Source
from internvl_train.model.formats.layouts import Preprocessing
from internvl_train.model.formats.remote_code import copy_files, origin_of
from internvl_train.model.formats.renaming import EMBEDDINGS, HEAD, PROJECTOR, VISION, backwards, part_of, renamed
from internvl_train.model.formats.tokenizer import chat_template
from internvl_train.model.lora import TensorOf
from internvl_train.tokens import VIDEO

Named = Iterator[tuple[str, Tensor]]

_VIT_CODE = {
    "AutoConfig": "configuration_intern_vit.InternVisionConfig",
    "AutoModel": "modeling_intern_vit.InternVisionModel",
}


def refuse_inexpressible(source: Source, with_llm: bool) -> None:
    vision, llm, pixels = source.vlm.config.vision_config, source.vlm.config.text_config, source.blueprint.preprocessing
    imagenet = torch.allclose(
        torch.tensor([pixels.mean, pixels.std]), torch.tensor([Preprocessing.mean, Preprocessing.std])
    )
    problems = {
        "a ViT with a final norm": not vision.use_mean_pooling,
        "a ViT with a mask token or without positions": vision.use_mask_token
        or not vision.use_absolute_position_embeddings,
        "pixels normalised otherwise than for ImageNet": not imagenet,
        f"a `{llm.model_type}` LLM": with_llm and llm.model_type not in original.LLM_TYPES,
        "another projector": with_llm and source.vlm.config.projector_hidden_act != "gelu",
    }
    if found := list(filter(problems.get, problems)):
        raise UserError(
            f"{source.name}: the original layout cannot hold {' or '.join(found)}. Use --layout transformers."
        )


def _origins_config(source: Source) -> dict[str, Any]:
    origin = origin_of(source.blueprint)
    config = read_mapping(origin / "config.json") if origin else {}
    return {"llm_config": config} if config.get("model_type") == internlm2.MODEL_TYPE else config


def llm_type(source: Source) -> str:
    return str(
        _origins_config(source).get("llm_config", {}).get("model_type", source.vlm.config.text_config.model_type)
    )


def _with_qkv(names: Iterable[str], read: TensorOf) -> Iterator[tuple[str, list[Tensor]]]:
    """Queries, keys and values together, under one name."""
    for name in names:
        if ".q_proj." in name:
            yield (
                name.replace(".q_proj.", ".qkv."),
                [read(name.replace(".q_proj.", f".{kind}_proj.")) for kind in "qkv"],
            )
        elif ".k_proj." not in name and ".v_proj." not in name:
            yield name, [read(name)]


def _names_of(source: Source, *parts: str) -> list[str]:
    return [name for name in source.stored if part_of(name) in parts]


def vision_tensors(source: Source, read: TensorOf) -> Named:
    for name, parts in _with_qkv(_names_of(source, "vision"), read):
        yield renamed(name.removeprefix(VISION), backwards(original.VIT_NAMES)), torch.cat(parts)


def projector_tensors(source: Source, read: TensorOf) -> Named:
    for name in _names_of(source, "projector"):
        yield renamed(name.removeprefix(PROJECTOR), backwards(original.PROJECTOR_NAMES)), read(name)


def _llm_tensors(source: Source, read: TensorOf) -> Named:
    def read_or_tied(name: str) -> Tensor:
        return read(name if name in source.stored else EMBEDDINGS)

    # A tied head is written too, as upstream's class does not tie it when it loads.
    names, stored_names = (
        list(dict.fromkeys([*_names_of(source, "llm", "embeddings"), HEAD])),
        backwards(original.LLM_NAMES),
    )
    if llm_type(source) != internlm2.MODEL_TYPE:
        yield from ((renamed(name, stored_names), read_or_tied(name)) for name in names)
        return
    for name, parts in _with_qkv(names, read_or_tied):
        tensor = internlm2.joined(parts, source.vlm.config.text_config) if len(parts) > 1 else parts[0]
        yield renamed(renamed(name, stored_names), backwards(internlm2.NAMES)), tensor


def whole_tensors(source: Source, read: TensorOf) -> Named:
    parts = {
        original.STORED_VISION: vision_tensors,
        original.STORED_PROJECTOR: projector_tensors,
        original.STORED_LLM: _llm_tensors,
    }
    return ((prefix + name, tensor) for prefix, tensors in parts.items() for name, tensor in tensors(source, read))


def _in_precision(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    return config | {key: dtype for key in ("torch_dtype", "dtype") if config.get(key)}


def _vision_config(source: Source, dtype: str) -> dict[str, Any]:
    vision, before = source.vlm.config.vision_config, _origins_config(source).get("vision_config")
    sizes = {"image_size": vision.image_size[0], "num_hidden_layers": vision.num_hidden_layers}
    if before:
        return _in_precision(before, dtype) | sizes
    config = {"architectures": ["InternVisionModel"], "model_type": original.VIT_MODEL_TYPE}
    config |= {key: getattr(vision, key) for key in original.VIT_KEYS.split()} | sizes
    config |= {"patch_size": vision.patch_size[0], "qkv_bias": vision.attention_bias, "norm_type": vision.norm_type}
    return config | {"qk_normalization": vision.use_qk_norm, "dropout": vision.projection_dropout}


def _llm_config(source: Source, dtype: str) -> dict[str, Any]:
    llm, before = source.vlm.config.text_config, _origins_config(source).get("llm_config")
    sizes = {"vocab_size": llm.vocab_size, "tie_word_embeddings": llm.tie_word_embeddings}
    if before:
        return _in_precision(before, dtype) | sizes
    config = {key: getattr(llm, key) for key in original.LLM_KEYS.split() if hasattr(llm, key)}
    # As transformers 4 spells it, which is what upstream's code runs on.
    rope = dict(config.pop("rope_parameters"))
    config["rope_theta"], kind = rope.pop("rope_theta"), rope.pop("rope_type")
    config["rope_scaling"] = (
        None if kind == "default" else rope | {"type" if kind in ("linear", "dynamic") else "rope_type": kind}
    )
    architecture = type(source.vlm.model.language_model).__name__.removesuffix("Model") + "ForCausalLM"
    return {"architectures": [architecture], "model_type": llm.model_type} | config


def write_vit_settings(source: Source, dtype: str, code: Path | None, folder: Path) -> None:
    config = _vision_config(source, dtype) | {"torch_dtype": dtype}
    if code := code or origin_of(source.blueprint):
        copy_files(code, folder, "*intern_vit.py flash_attention.py preprocessor_config.json")
    if (folder / "modeling_intern_vit.py").exists():
        config["auto_map"] = _VIT_CODE
    _write_json(folder / "config.json", config)


def write_settings(source: Source, dtype: str, code: Path | None, folder: Path) -> None:
    """The origin's files with what training changed, or else new ones."""
    blueprint, origin = source.blueprint, origin_of(source.blueprint)
    config: dict[str, Any] = {
        "architectures": ["InternVLChatModel"],
        "model_type": original.WHOLE_MODEL_TYPE,
        "ps_version": "v2",
    }
    config |= {"template": original.TEMPLATE, "downsample_ratio": source.vlm.config.downsample_ratio}
    config = _in_precision(config | {"min_dynamic_patch": 1} | _origins_config(source) | {"torch_dtype": dtype}, dtype)
    config |= {"vision_config": _vision_config(source, dtype), "llm_config": _llm_config(source, dtype)}
    config |= {"select_layer": -1, "force_image_size": blueprint.tile_size, "max_dynamic_patch": source.max_tiles}
    config |= {"dynamic_image_size": True, "use_thumbnail": True, "pad2square": False}
    config |= {"use_backbone_lora": 0, "use_llm_lora": 0, "tie_word_embeddings": False}
    if blueprint.system_prompt != original.system_prompt(config):
        config["system_message"] = blueprint.system_prompt
    if origin:
        copy_files(origin, folder)
        _add_tokens(source, folder)
    else:
        _write_tokenizer(source, folder)
    if code:
        copy_files(code, folder, "*.py")
        config["auto_map"] = read_mapping(code / "config.json")["auto_map"]
    _write_json(folder / "config.json", config)


def _write_tokenizer(source: Source, folder: Path) -> None:
    tokenizer = source.blueprint.tokenizer
    whole = json.loads(tokenizer.backend_tokenizer.to_str())
    merges = whole["model"].get("merges", [])
    # Upstream's old tokenizers library reads only this spelling. It would overlook `ignore_merges`, so let it fail.
    if not whole["model"].get("ignore_merges") and not any(" " in piece for pair in merges for piece in pair):
        merges[:] = map(" ".join, merges)
    _write_json(folder / "tokenizer.json", whole)
    settings = {key: getattr(tokenizer, key) for key in ("bos_token", "eos_token", "pad_token", "model_max_length")}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    _write_json(
        folder / "tokenizer_config.json", settings | {"chat_template": chat_template(source.blueprint.system_prompt)}
    )
    _write_json(folder / "generation_config.json", {"eos_token_id": tokenizer.eos_token_id})


def _add_tokens(source: Source, folder: Path) -> None:
    """Those that came with `model.new_tokens`, to each file that lists added tokens."""
    tokenizer, files = source.blueprint.tokenizer, ("tokenizer_config.json", "added_tokens.json", "tokenizer.json")
    contents: Iterator[dict[str, Any]] = (
        json.loads((folder / name).read_bytes()) if (folder / name).exists() else {} for name in files
    )
    settings, listed, whole = contents
    known = [*map(int, settings.get("added_tokens_decoder", ())), *listed.values()]
    last = max(known + [token["id"] for token in whole.get("added_tokens", ())])
    tokens = json.loads(tokenizer.backend_tokenizer.to_str())["added_tokens"]
    # The `<video>` placeholder is no token of the model's. It is listed only to keep later ids in their places.
    end = max(token["id"] for token in tokens if token["content"] != VIDEO)
    if not (new := [token for token in tokens if last < token["id"] <= end]):
        return
    for token in new:
        settings.setdefault("added_tokens_decoder", {})[str(token["id"])] = {
            key: token[key] for key in token if key != "id"
        }
    listed |= {token["content"]: token["id"] for token in new}
    whole["added_tokens"] = whole.get("added_tokens", []) + new
    for name, content in zip(files, (settings, listed, whole), strict=True):
        if (folder / name).exists():
            _write_json(folder / name, content)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding="utf-8")
