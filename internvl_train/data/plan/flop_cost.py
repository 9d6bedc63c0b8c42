"""What a sample costs to train on."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from internvl_train.data.tables import Table


@dataclass(frozen=True)
class FlopCost:
    """The FLOPs of a forward and a backward pass."""

    per_tile: float
    per_token: float
    # For each supervised token, on top of `per_token`.
    per_target: float
    # For each query and key that meet, by the window of the layers that they meet in. Full attention's is infinite.
    per_pair: dict[float, float]

    def of(self, entries: Table) -> NDArray[np.float64]:
        tokens = entries["tokens"].astype(np.float64)
        flops = self.per_token * tokens + self.per_tile * entries["tiles"] + self.per_target * entries["supervised"]
        for window, per_pair in self.per_pair.items():
            flops += per_pair * (tokens**2 - np.maximum(0, tokens - window) ** 2) / 2
        result: NDArray[np.float64] = flops
        return result
