"""The cache: where it is, how its files are named, and how much disk filling it will take."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from internvl_train.errors import UserError
from internvl_train.io.paths import local_path
from internvl_train.io.progress import print_line

# This is part of every cache key. Raise it when the cached tables, a container, a row format or the chat format change.
CACHE_VERSION = 8
_KEY_LENGTH = 32
# This glob pattern matches any key.
KEY_PATTERN = "[0-9a-f]" * _KEY_LENGTH


def cache_folder(configured: Path | None) -> Path:
    """Return the folder that the config names, or else the user's cache folder."""
    return local_path(configured or user_cache_path("internvl-train")).absolute()


def cache_key(*parts: Any) -> str:
    """Return a file name that changes whenever one of the parts does. They must be serializable as JSON."""
    return hashlib.sha256(json.dumps([CACHE_VERSION, *parts]).encode()).hexdigest()[:_KEY_LENGTH]


def mark_as_used(path: Path) -> None:
    """Set the time by which pruning judges a file or a folder of stored work."""
    with suppress(OSError):  # It may be a colleague's.
        os.utime(path)


def announce_disk_cost(what: str, bound: str, size: int, cache: Path) -> None:
    """Print that `size` bytes are about to go into the cache, or refuse if its disk lacks the room.

    `what` opens the sentence. `bound` goes before the size, and is a word such as "about" or "at least".
    """
    if not size:
        return
    cache.mkdir(parents=True, exist_ok=True)
    free_bytes = shutil.disk_usage(cache).free
    free_mb = free_bytes / 1e6
    size_mb = max(0.1, size / 1e6)  # Less would be shown as 0.0.
    message = f"{what} into the cache: {bound} {size_mb:,.1f} MB in {cache}, which has {free_mb:,.0f} MB free."
    if size > free_bytes:
        raise UserError(f"{message} Set data.cache_dir to a larger disk.")
    print_line(message)
