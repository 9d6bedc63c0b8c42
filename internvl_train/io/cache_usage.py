"""Measures the cache and prunes it. Only what has one of our own names is counted or removed."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from internvl_train.io.atomic import DRAFT_PATTERN, remove_folder
from internvl_train.io.cache import KEY_PATTERN

_SECONDS_PER_DAY = 86400
# A younger draft may belong to a job that is running.
_DAYS_FOR_A_DRAFT = 1
# A folder of ours has one of these.
_OUR_FILES = ("samples.bin", "layout.json", ".copy.seal", ".converted.jsonl.seal")
REPLIES = "models' replies"
_DRAFTS = "drafts"
_PATTERNS_BY_KIND = {
    "indexes": (f"index/{KEY_PATTERN}",),
    "copies and measurements of files": (f"files/{KEY_PATTERN}",),
    "videos' motion": (f"motion/??/{KEY_PATTERN}",),
    REPLIES: (f"replies/???/{'[0-9a-f]' * 29}.json",),
    _DRAFTS: (DRAFT_PATTERN, f"index/{DRAFT_PATTERN}", f"files/{DRAFT_PATTERN}"),
}


class Usage(NamedTuple):
    """How much one kind of thing takes of the cache."""

    entries: int = 0
    bytes: int = 0


def measure_cache(cache: Path) -> dict[str, Usage]:
    """Return the usage of each kind."""
    usage = {}
    for kind in _PATTERNS_BY_KIND:
        sizes = [_size_of(entry) for entry in _entries(cache, kind)]
        usage[kind] = Usage(len(sizes), sum(sizes))
    return usage


def prune_cache(cache: Path, unused_days: float, with_replies: bool) -> Usage:
    """Remove what no job has used for so many days, and return how much that was."""
    sizes = []
    for kind in _PATTERNS_BY_KIND:
        if kind == REPLIES and not with_replies:  # They would be paid for again.
            continue
        days = max(unused_days, _DAYS_FOR_A_DRAFT) if kind == _DRAFTS else unused_days
        oldest_kept = time.time() - days * _SECONDS_PER_DAY
        for entry in list(_entries(cache, kind)):
            with suppress(FileNotFoundError):  # A job may have removed it.
                if entry.stat().st_mtime < oldest_kept:
                    size = _size_of(entry)
                    _remove(entry)
                    sizes.append(size)
    return Usage(len(sizes), sum(sizes))


def _entries(cache: Path, kind: str) -> Iterator[Path]:
    for pattern in _PATTERNS_BY_KIND[kind]:
        for entry in cache.glob(pattern):
            # Other programs also name folders by a hash.
            if not pattern.endswith(KEY_PATTERN) or any((entry / name).exists() for name in _OUR_FILES):
                yield entry


def _size_of(entry: Path) -> int:
    size = 0
    for path in [entry, *entry.rglob("*")]:
        with suppress(FileNotFoundError):
            size += path.stat().st_size if path.is_file() else 0
    return size


def _remove(entry: Path) -> None:
    if entry.is_dir():
        remove_folder(entry)
    else:
        entry.unlink()
