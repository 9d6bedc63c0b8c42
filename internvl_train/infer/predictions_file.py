"""Writes the files in which `eval` and `predict` save their answers."""

from __future__ import annotations

import csv
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING

from internvl_train.errors import UserError
from internvl_train.io.atomic import atomic_file

if TYPE_CHECKING:
    from internvl_train.infer.result import Answer, Prediction

_MAX_LINE_BYTES = 2**24
_FORMULA_START = re.compile(r"[\t\r]|\s*[-=+@＝＋－＠]")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


def check_predictions_path(path: Path) -> None:
    """Refuse a path that cannot be written, or that holds something else, before hours are spent on answering."""
    if path.suffix.lower() == ".csv":
        raise UserError(f"--output: `eval` writes JSON lines, so end {path} in .jsonl. `predict` can write a table.")
    if path.exists() and not _holds_predictions(path):
        raise UserError(f"--output: {path} holds something other than predictions. Name a new file.")
    refuse_unwritable(path)


def log_folder_of(output: Path) -> Path:
    """Return the hidden folder in which `predict` keeps the answers for this output (see `answer_log.py`)."""
    return output.with_name(f".{output.name}.answers")


def refuse_unwritable(path: Path, option: str = "--output") -> None:
    nearest_folder = next(folder for folder in path.absolute().parents if folder.exists())
    if not nearest_folder.is_dir() or not os.access(nearest_folder, os.W_OK):
        raise UserError(f"{option}: {path} cannot be written. Name a place in a folder that can.")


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
        file.write(as_json_lines(predictions))


def as_json_lines(records: Iterable[Prediction | Answer]) -> bytes:
    lines = (json.dumps(asdict(record), ensure_ascii=False, default=str) + "\n" for record in records)
    return "".join(lines).encode(errors="backslashreplace")


def as_csv(answers: Sequence[Answer]) -> bytes:
    """Return a table with a byte order mark, without which Excel would not take it for UTF-8."""
    table = StringIO()
    writer = csv.writer(table)
    writer.writerow(asdict(answers[0]))
    writer.writerows(map(_as_cell, asdict(answer).values()) for answer in answers)
    return table.getvalue().encode("utf-8-sig", errors="backslashreplace")


def _as_cell(value: object) -> str:
    """Return the value as a cell's text, with an apostrophe before one that a spreadsheet would run as a formula."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return f"'{text}" if _FORMULA_START.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text
