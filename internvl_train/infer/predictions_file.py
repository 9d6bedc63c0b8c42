"""Writes the JSONL file in which `eval` saves each answer."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from internvl_train.errors import UserError
from internvl_train.io.atomic import atomic_file

if TYPE_CHECKING:
    from internvl_train.infer.result import Prediction

_MAX_LINE_BYTES = 2**24


def check_predictions_path(path: Path) -> None:
    """Refuse a path that cannot be written, or that holds something else, before hours are spent on answering."""
    if path.exists():
        if not _holds_predictions(path):
            raise UserError(f"--output: {path} holds something other than predictions. Name a new file.")
        return
    nearest_folder = next(folder for folder in path.absolute().parents if folder.exists())
    if not nearest_folder.is_dir() or not os.access(nearest_folder, os.W_OK):
        raise UserError(f"--output: {path} cannot be written. Name a file in a folder that can.")


def _holds_predictions(path: Path) -> bool:
    """Judge by the first line whether the path is a file that an earlier evaluation wrote."""
    if path.is_dir():
        return False
    with path.open("rb") as file:
        first_line = file.readline(_MAX_LINE_BYTES)
    try:
        record = json.loads(first_line)
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and "generated" in record and "scores" in record


def write_predictions(path: Path, predictions: Iterable[Prediction]) -> None:
    with atomic_file(path) as file:
        for prediction in predictions:
            line = json.dumps(asdict(prediction), ensure_ascii=False, default=str)
            file.write(line.encode(errors="backslashreplace") + b"\n")
