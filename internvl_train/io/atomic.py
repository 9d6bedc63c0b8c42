"""Writes files and folders so that a killed process leaves nothing half written under the final name.

Each is written as a draft, `.NAME.RANDOM.partial`, which is renamed when it is complete. Logs are appended to instead.
"""

import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

_DRAFT_ID_LENGTH = 8
_DRAFT_ENDING = f".{'?' * _DRAFT_ID_LENGTH}.partial"
DRAFT_PATTERN = f".*{_DRAFT_ENDING}"


@contextmanager
def draft_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder beside `path`, which is removed at the end unless it has been renamed."""
    draft = _new_draft_path(path)
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the name `path` once everything in it is on disk."""
    with draft_folder(path) as draft:
        yield draft
        for written in [*draft.rglob("*"), draft]:
            flush_to_disk(written)
        draft.rename(path)
        flush_to_disk(path.parent)


def is_occupied(path: Path) -> bool:
    """Return whether a new folder of this name would replace something. An empty folder does not count."""
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def flush_to_disk(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on disk."""
    if path.is_dir() and os.name != "posix":  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_folder(path: Path) -> None:
    """Remove a folder. It is renamed first, so that a stop leaves a draft, and not a folder with files missing."""
    draft = path.rename(_new_draft_path(path))
    shutil.rmtree(draft, ignore_errors=True)


def remove_drafts(parent: Path, name: str | None = None) -> None:
    """Remove the drafts that killed processes left in a folder: all of them, or only those for `name`."""
    pattern = DRAFT_PATTERN if name is None else f".{glob.escape(name)}{_DRAFT_ENDING}"
    for draft in parent.glob(pattern):
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yield an open file that replaces `path` once it is on disk.

    Several processes may write the same path at once, provided that they write the same content.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _new_draft_path(path)
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except FileNotFoundError:
        # If the file exists, another writer finished first and removed this draft.
        if not path.exists():
            raise
    finally:
        draft.unlink(missing_ok=True)
    remove_drafts(path.parent, path.name)


def append_json_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    """Append each record to a file as one line of JSON."""
    try:
        # A record may quote a path that is not valid Unicode. Its lone surrogates become JSON escapes.
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    except OSError as error:
        error.filename = error.filename or str(path)  # A failed write does not say which disk is full.
        raise


def _new_draft_path(path: Path) -> Path:
    draft_id = uuid.uuid4().hex[:_DRAFT_ID_LENGTH]
    return path.with_name(f".{path.name}.{draft_id}.partial")
