"""Works out from a sample's entry what it costs to train on."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from internvl_train.data.tables import Table


@dataclass(frozen=True)
class FlopCost:
    """The FLOPs of a forward and a backward pass, for each thing that a sample holds."""

    per_tile: float
    per_token: float
    # A supervised token costs this on top of `per_token`.
    per_target: float
    # A query and a key that meet cost this, by the attention window of the layers that they meet in.
    # Full attention has an infinite window.
    per_pair: dict[float, float]
    # A tile costs this much less if the ViT's output for it is read from disk.
    per_stored_tile: float = 0
    # At native resolution, two tiles of one frame cost this for attending to each other. See `Tiling.per_unit`.
    per_tile_pair: float = 0
    tiles_per_unit: int = 1

    def of(self, entries: Table) -> NDArray[np.float64]:
        """Return the FLOPs of each entry."""
        tokens = entries["tokens"].astype(np.float64)
        flops: NDArray[np.float64] = (
            self.per_token * tokens + self.per_tile * entries["tiles"] + self.per_target * entries["supervised"]
        )
        for window, per_pair in self.per_pair.items():
            # The pairs are the causal triangle, less the smaller triangle that lies beyond the window.
            beyond_window = np.maximum(0, tokens - window)
            flops += per_pair * (tokens**2 - beyond_window**2) / 2
        if self.per_tile_pair:
            # An entry does not list its pictures, so they are taken to be as large as they may be.
            limits = np.where(entries["videos"], 1, entries["tiles_per_image"]).astype(np.float64)
            flops += self.per_tile_pair * entries["tiles"] * np.minimum(entries["tiles"], limits * self.tiles_per_unit)
        return flops
