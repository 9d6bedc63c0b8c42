"""This module writes the tokenizer files of the original layout, which upstream's older libraries must read."""

import json
from pathlib import Path
from typing import Any

from internvl_train.model.blueprint import Blueprint
from internvl_train.model.formats.chat_template import chat_template
from internvl_train.model.formats.original_layout import IMAGE_MARKER
from internvl_train.model.formats.portable import read_json, write_json
from internvl_train.tokens import VIDEO


def write_tokenizer(blueprint: Blueprint, folder: Path) -> None:
    """Write new tokenizer files, for a model that has no origin to copy them from."""
    tokenizer = blueprint.tokenizer
    tokenizer_json = json.loads(tokenizer.backend_tokenizer.to_str())
    _use_legacy_merges(tokenizer_json["model"])
    # Only transformers' processor needs `<video>`. It has no embedding row, for which llama.cpp refuses the model.
    if tokenizer_json["added_tokens"][-1]["content"] == VIDEO:
        tokenizer_json["added_tokens"].pop()
    write_json(folder / "tokenizer.json", tokenizer_json)
    tokenizer_config = {
        "bos_token": tokenizer.bos_token,
        "eos_token": tokenizer.eos_token,
        "pad_token": tokenizer.pad_token,
        "model_max_length": tokenizer.model_max_length,
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
    }
    write_json(folder / "tokenizer_config.json", tokenizer_config)


def write_chat_template(blueprint: Blueprint, folder: Path) -> None:
    """Put our template into the tokenizer's config, where every version of transformers looks for one."""
    template = chat_template(blueprint.tokenizer, blueprint.chat_style, IMAGE_MARKER)
    config_file = folder / "tokenizer_config.json"
    write_json(config_file, _read_if_present(config_file) | {"chat_template": template})


def stop_at_turn_end(blueprint: Blueprint, folder: Path) -> None:
    """List `<|im_end|>` among the tokens that end an answer. InternLM2's tokenizer has another EOS."""
    config_file = folder / "generation_config.json"
    config = _read_if_present(config_file)
    listed = config.get("eos_token_id") or []
    stop_ids = listed if isinstance(listed, list) else [listed]
    if blueprint.tokenizer.eos_token_id not in stop_ids:
        write_json(config_file, config | {"eos_token_id": [*stop_ids, blueprint.tokenizer.eos_token_id]})


def _use_legacy_merges(bpe: dict[str, Any]) -> None:
    """Spell each merge as "left right" if that is safe, as upstream's old tokenizers library reads no pairs."""
    merges = bpe.get("merges")
    if not merges:
        return
    if bpe.get("ignore_merges"):  # That library would overlook this setting, so it had better fail to load.
        return
    if any(" " in piece for pair in merges for piece in pair):
        return
    bpe["merges"] = [" ".join(pair) for pair in merges]


def add_new_tokens(blueprint: Blueprint, folder: Path) -> None:
    """Add the tokens of `model.new_tokens` to each of the origin's files in `folder` that lists added tokens."""
    tokenizer_config = _read_if_present(folder / "tokenizer_config.json")
    added_tokens_json = _read_if_present(folder / "added_tokens.json")
    tokenizer_json = _read_if_present(folder / "tokenizer.json")

    listed_ids = [int(token_id) for token_id in tokenizer_config.get("added_tokens_decoder", ())]
    listed_ids += added_tokens_json.values()
    listed_ids += [token["id"] for token in tokenizer_json.get("added_tokens", ())]
    new_tokens = _added_tokens_after(blueprint.tokenizer, max(listed_ids))
    if not new_tokens:
        return

    for token in new_tokens:
        without_id = {key: value for key, value in token.items() if key != "id"}
        tokenizer_config.setdefault("added_tokens_decoder", {})[str(token["id"])] = without_id
        added_tokens_json[token["content"]] = token["id"]
        tokenizer_json.setdefault("added_tokens", []).append(token)
    _replace_if_present(folder / "tokenizer_config.json", tokenizer_config)
    _replace_if_present(folder / "added_tokens.json", added_tokens_json)
    _replace_if_present(folder / "tokenizer.json", tokenizer_json)


def _added_tokens_after(tokenizer: Any, last_listed_id: int) -> list[dict[str, Any]]:
    """Return the added tokens with a higher id, as `tokenizer.json` describes them."""
    tokens = json.loads(tokenizer.backend_tokenizer.to_str())["added_tokens"]
    # The `<video>` placeholder is no token of the model's. It is listed only to keep later ids in their places.
    last_real_id = max(token["id"] for token in tokens if token["content"] != VIDEO)
    return [token for token in tokens if last_listed_id < token["id"] <= last_real_id]


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _replace_if_present(path: Path, content: dict[str, Any]) -> None:
    if path.exists():
        write_json(path, content)
