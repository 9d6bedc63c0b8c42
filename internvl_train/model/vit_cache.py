"""Runs a frozen ViT only on the tiles that the store (`data/loader/tile_store.py`) lacks, and stores those."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor

from internvl_train.data.loader.pack import Pack
from internvl_train.data.loader.tile_store import TileStore


@dataclass
class VitCache:
    """This is one rank's use of the store."""

    store: TileStore
    # If the projector is frozen too, its outputs are stored, which are smaller.
    includes_projector: bool
    # These describe one tile's output.
    shape: tuple[int, int]
    dtype: torch.dtype
    # This rank may store so many more tiles.
    room: int
    # An engine that shards weights needs every rank to call the ViT in every pass.
    in_lockstep: bool
    _writer: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(max_workers=1))
    _latest_write: Future[None] | None = None
    _stored_keys: set[int] = field(default_factory=set)

    def outputs(self, pack: Pack, run_frozen: Callable[[Tensor], Tensor]) -> Tensor:
        """Return what `run_frozen` gives for the pack's tiles: [tiles, positions, width]."""
        assert pack.stored_tiles
        found, stored_bytes = self._stored_by_now(pack)
        missing = [position for position in range(len(pack.tiles)) if position not in found]
        stored = stored_bytes.view(self.dtype).view(len(found), *self.shape)
        if not missing:
            if self.in_lockstep:
                run_frozen(pack.tiles[:1])
            return stored

        computed = run_frozen(pack.tiles[missing] if found else pack.tiles)
        keys = pack.stored_tiles.to_store
        self._store({row: keys[position] for row, position in enumerate(missing) if position in keys}, computed)
        if not found:
            return computed
        outputs = computed.new_empty(len(pack.tiles), *self.shape)
        outputs[list(found)] = stored
        outputs[missing] = computed
        return outputs

    def _stored_by_now(self, pack: Pack) -> tuple[tuple[int, ...], Tensor]:
        """Return the positions and the bytes of the stored tiles. The loader reads ahead, so it misses the latest."""
        assert pack.stored_tiles and pack.stored_outputs is not None
        latest = {position: key for position, key in pack.stored_tiles.to_store.items() if key in self._stored_keys}
        if not (latest and self._latest_write):
            return pack.stored_tiles.found, pack.stored_outputs
        self._latest_write.result()
        latest_tiles, latest_bytes = self.store.look_up(latest)
        stored_bytes = torch.cat([pack.stored_outputs, latest_bytes.to(pack.stored_outputs.device)])
        return pack.stored_tiles.found + latest_tiles.found, stored_bytes

    def _store(self, keys_by_row: dict[int, int], outputs: Tensor) -> None:
        """Write some rows on another thread, so that the step waits neither for the device nor for the disk."""
        to_write = list(keys_by_row.items())[: self.room]
        self.room -= len(to_write)
        self._stored_keys.update(key for _, key in to_write)

        def write() -> None:
            as_bytes = outputs.detach().flatten(1).cpu().view(torch.uint8).numpy()
            for row, key in to_write:
                self.store.write(key, as_bytes[row])

        if to_write:
            if self._latest_write:  # A slow disk must not pile up outputs in memory.
                self._latest_write.result()
            self._latest_write = self._writer.submit(write)

    def close(self) -> None:
        self._writer.shutdown()
