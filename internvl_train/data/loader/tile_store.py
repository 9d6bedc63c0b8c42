"""Keeps what a frozen ViT has made of each tile on disk, so that later epochs need not run it again.

A tile is known by a hash of its pixels, so nothing can be stale. The store lasts as long as one start of one stage,
and all ranks share it. A file that cannot be written or read back costs only time. `model/vit_cache.py` uses it.
"""

import uuid
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_CHECKSUM_BYTES = 4
_SUBFOLDERS = 256


class StoredTiles(NamedTuple):
    """What the loader has found of a pack's tiles, by their positions in it."""

    found: tuple[int, ...]
    # These others will come again, so they are worth storing. Each has its key here.
    to_store: dict[int, int]


@dataclass(frozen=True)
class TileStore:
    folder: Path
    bytes_per_tile: int
    # Only the tiles of these sources, by their numbers in the plan, come again as they are.
    sources: frozenset[int]

    def look_up(self, keys: dict[int, int]) -> tuple[StoredTiles, Tensor]:
        """Return which of the tiles are stored, and the bytes of those: [found, bytes per tile]."""
        contents = {position: self._read(key) for position, key in keys.items()}
        found = {position: content for position, content in contents.items() if content is not None}
        to_store = {position: key for position, key in keys.items() if position not in found}
        stored_bytes = np.array(list(found.values()), np.uint8).reshape(len(found), self.bytes_per_tile)
        return StoredTiles(tuple(found), to_store), torch.from_numpy(stored_bytes)

    def write(self, key: int, content: np.ndarray) -> None:
        path = self._path_of(key)
        draft = path.with_name(uuid.uuid4().hex)
        with suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            with draft.open("wb") as file:
                file.write(content.data)
                file.write(_checksum(content))
            draft.replace(path)

    def _read(self, key: int) -> np.ndarray | None:
        with suppress(OSError):
            stored = np.fromfile(self._path_of(key), np.uint8)
            content = stored[: self.bytes_per_tile]
            if stored[self.bytes_per_tile :].tobytes() == _checksum(content):
                return content
        return None

    def _path_of(self, key: int) -> Path:
        return self.folder / f"{key % _SUBFOLDERS:x}" / f"{key:x}"


def _checksum(content: np.ndarray) -> bytes:
    return zlib.crc32(content.data).to_bytes(_CHECKSUM_BYTES)
