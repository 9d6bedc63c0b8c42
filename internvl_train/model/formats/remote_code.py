"""A checkpoint's code, config and tokenizer files in the original layout. They are copied, and never run.

A model that came from such a checkpoint keeps them in `original/`, so that an export needs nothing else.
"""

import shutil
from pathlib import Path

from internvl_train.model.blueprint import Blueprint
from internvl_train.model.formats import internlm2, original
from internvl_train.model.formats.pretrained import ORIGIN

_FILES = (
    "*.py config.json generation_config.json preprocessor_config.json tokenizer* vocab.json merges.txt "
    "added_tokens.json special_tokens_map.json chat_template.*"
)


def origin_of(blueprint: Blueprint) -> Path | None:
    """Of an assembled model, only an InternLM2 counts: its ViT's files know nothing of its LLM."""
    if blueprint.llm:
        return blueprint.llm.folder if blueprint.llm.model_type == internlm2.MODEL_TYPE else None
    base = blueprint.base
    folder = base.folder if base.model_type == original.WHOLE_MODEL_TYPE else base.folder / ORIGIN
    return folder if (folder / "config.json").is_file() else None


def copy_files(source: Path, target: Path, patterns: str = _FILES) -> None:
    target.mkdir(exist_ok=True)
    for file in {file for pattern in patterns.split() for file in source.glob(pattern) if file.is_file()}:
        shutil.copyfile(file, target / file.name)
