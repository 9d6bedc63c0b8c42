"""Writing files and folders, so that a stop leaves nothing half there."""

import glob
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder that takes the name `path` once everything in it is on disk."""
    draft = _draft_of(path)
    draft.mkdir(parents=True)
    try:
        yield draft
        for written in [*draft.rglob("*"), draft]:
            flush_to_disk(written)
        draft.rename(path)
        flush_to_disk(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def flush_to_disk(path: Path) -> None:
    """A file's content, or a folder's list of names."""
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_folder(path: Path) -> None:
    """It loses its name first, so that a stop leaves a draft, and not a folder with files missing."""
    shutil.rmtree(path.rename(_draft_of(path)), ignore_errors=True)


def remove_drafts(parent: Path, name: str | None = None) -> None:
    """Frees the space of what killed processes left half written: all of it, or that meant for one name."""
    for draft in parent.glob(f".{'*' if name is None else glob.escape(name)}.????????.partial"):
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """For a file that comes out the same whoever writes it, so that several processes may try at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(path)
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except FileNotFoundError:
        if not path.exists():  # Otherwise another writer finished first, and removed this draft.
            raise
    finally:
        draft.unlink(missing_ok=True)
    remove_drafts(path.parent, path.name)


def build_once(path: Path, build: Callable[[Path], None]) -> None:
    """The same for a folder: builds it unless it is there."""
    if path.exists():
        return
    try:
        with atomic_folder(path) as draft:
            build(draft)
    except OSError:
        if not path.exists():
            raise
    remove_drafts(path.parent, path.name)


def append_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    # A reason may quote a broken path; its lone surrogates become JSON escapes.
    try:
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    except OSError as error:
        error.filename = error.filename or str(path)  # A failed write does not say which disk is full.
        raise


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
