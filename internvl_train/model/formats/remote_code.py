"""This module carries along the code, config and tokenizer files of a checkpoint in the original layout.

That checkpoint is the model's "origin". A model that we save keeps those files in `original/`, so that an export to
the original layout needs nothing else. They are copied, and never run.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path

from internvl_train.model.blueprint import Blueprint
from internvl_train.model.formats import internlm2, original_layout
from internvl_train.model.formats.pretrained import ORIGIN_FOLDER

# The origin's `chat_template.*` are left out. A server would prefer them to the template that the model trained with.
ORIGIN_FILE_PATTERNS = (
    "*.py",
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer*",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)


def find_origin(blueprint: Blueprint) -> Path | None:
    """Return the folder with the files of the model's origin, or None if it has none."""
    if blueprint.llm:
        # Only an InternLM2 can be an assembled model's origin, as the ViT's files know nothing of the LLM.
        return blueprint.llm.folder if blueprint.llm.model_type == internlm2.MODEL_TYPE else None
    folder = blueprint.base.folder
    if blueprint.base.model_type != original_layout.WHOLE_MODEL_TYPE:
        folder = folder / ORIGIN_FOLDER
    return folder if (folder / "config.json").is_file() else None


def copy_files(from_folder: Path, to_folder: Path, patterns: Iterable[str]) -> None:
    """Copy the files that match any of the glob patterns."""
    to_folder.mkdir(exist_ok=True)
    files = {file for pattern in patterns for file in from_folder.glob(pattern) if file.is_file()}
    for file in files:
        shutil.copyfile(file, to_folder / file.name)
