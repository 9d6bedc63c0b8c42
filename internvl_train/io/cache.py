"""The cache: where it is, what its entries are named by, and what filling it will cost."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from internvl_train.errors import UserError

# Part of every cache key. Raise it when the cached tables, a container, a row format or the chat format change.
CACHE_VERSION = 5


def cache_folder(configured: Path | None) -> Path:
    """Return the folder that the config names, or else the user's cache folder."""
    return (configured or user_cache_path("internvl-train")).expanduser().absolute()


def cache_key(*parts: Any) -> str:
    """Return a file name that changes whenever one of the parts does. They must be JSON."""
    return hashlib.sha256(json.dumps([CACHE_VERSION, *parts]).encode()).hexdigest()[:32]


def announce_disk_cost(what: str, bound: str, size: int, cache: Path) -> None:
    if not size:
        return
    cache.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache).free
    megabytes = max(0.1, size / 1e6)
    cost = f"{what} into the cache: {bound} {megabytes:,.1f} MB in {cache}, which has {free / 1e6:,.0f} MB free."
    if size > free:
        raise UserError(f"{cost} Set data.cache_dir to a larger disk.")
    print(cost, flush=True)
