"""The JSONL file in which `eval` saves each answer."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from internvl_train.errors import UserError
from internvl_train.io.atomic import atomic_file

_LONGEST_LINE = 2**24


def check_predictions_path(path: Path) -> None:
    """Refuse a path that cannot be written, or that holds something else: now, and not after hours of answering."""
    if path.exists():
        with path.open("rb") as file, suppress(ValueError, TypeError):
            first_line = json.loads(file.readline(_LONGEST_LINE))
            if {"generated", "scores"} <= set(first_line):
                return
        raise UserError(f"--output: {path} holds something other than predictions. Name a new file.")
    nearest_folder = next(folder for folder in path.absolute().parents if folder.exists())
    if not nearest_folder.is_dir() or not os.access(nearest_folder, os.W_OK):
        raise UserError(f"--output: {path} cannot be written. Name a file in a folder that can.")


def write_predictions(path: Path, predictions: Iterable[dict[str, Any]]) -> None:
    with atomic_file(path) as file:
        for prediction in predictions:
            line = json.dumps(prediction, ensure_ascii=False, default=str)
            file.write(line.encode(errors="backslashreplace") + b"\n")
