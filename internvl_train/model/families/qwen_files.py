"""A saved Qwen keeps the spelling of the config and the tokenizer that it came with, so that all who read those can."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from internvl_train.data.index.picture_markup import PictureMarkup
from internvl_train.model.formats.chat_template import chat_template
from internvl_train.model.formats.portable import write_json
from internvl_train.model.formats.pretrained import PretrainedFiles
from internvl_train.tokens import TURN_END

if TYPE_CHECKING:
    from internvl_train.model.blueprint import Blueprint

# config.json has `model.tile_size` under this key, which transformers keeps and does not use.
TILE_SIZE_KEY = "internvl_train_tile_size"


def stored_config(files: PretrainedFiles) -> dict[str, Any]:
    """Return a copy, as transformers changes the mappings that it is given."""
    return copy.deepcopy(files.config)


def write_config(config: Any, dtype: torch.dtype, base: PretrainedFiles, folder: Path) -> None:
    """Write the starting model's config.json, with each value that training has changed."""
    dtype_name = str(dtype).removeprefix("torch.")
    changes = {
        "dtype": dtype_name,
        "torch_dtype": dtype_name,
        "vocab_size": config.text_config.vocab_size,
        "pad_token_id": config.text_config.pad_token_id,
        "tie_word_embeddings": config.tie_word_embeddings,
        "image_token_id": config.image_token_id,
        "video_token_id": config.video_token_id,
    }
    stored = stored_config(base)
    for section in (stored, stored.get("text_config") or {}, stored.get("vision_config") or {}):
        section.update({key: value for key, value in changes.items() if key in section})
    write_json(folder / "config.json", stored | {TILE_SIZE_KEY: getattr(config, TILE_SIZE_KEY)})


def write_tokenizer(blueprint: Blueprint, markup: PictureMarkup, folder: Path) -> None:
    """Write the tokenizer with any new tokens, and the chat template that formats a conversation as training did."""
    tokenizer = blueprint.tokenizer
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    settings = blueprint.base.read_optional_json("tokenizer_config.json")
    # Without these two keys, the added tokens are read from tokenizer.json, and the template from its own file.
    settings = {key: value for key, value in settings.items() if key not in ("added_tokens_decoder", "chat_template")}
    write_json(folder / "tokenizer_config.json", settings | {"eos_token": TURN_END})

    template = chat_template(
        tokenizer,
        blueprint.chat_style,
        image_marker=markup.start + markup.image_context + markup.end,
        video_marker=markup.start + markup.video_context + markup.end,
        breaks_lines_beside_pictures=markup.breaks_lines_beside_pictures,
    )
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
