"""Folders that are either whole or absent."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder that takes the name `path` once everything in it is on disk."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_drafts(parent: Path) -> None:
    """Frees the space of folders that a killed process left half written."""
    for draft in parent.glob(".*.partial"):
        shutil.rmtree(draft)
