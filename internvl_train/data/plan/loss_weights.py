"""Says how much each supervised token counts in the loss, under each `train.loss_average`.

A preference pair weighs 1, as under `sample`. In distillation, a sample weighs as much as it has tiles,
and its tokens weigh nothing.
"""

import numpy as np
from numpy.typing import NDArray

from internvl_train.config import Weighting
from internvl_train.data.tables import Table

# In a sample with n supervised tokens, each of them weighs n to this power.
_EXPONENTS = {"token": 0.0, "square": -0.5, "sample": -1.0}


def token_weights(entries: Table, average: Weighting) -> NDArray[np.float64]:
    """Return, for each sample, the weight of one of its supervised tokens."""
    if average == "tile":
        return np.zeros(len(entries))
    return entries["supervised"].astype(np.float64) ** _EXPONENTS[average]


def sample_weights(entries: Table, average: Weighting) -> NDArray[np.float64]:
    """Return, for each sample, its whole weight: that of all its supervised tokens, or of its tiles."""
    if average == "tile":
        return entries["tiles"].astype(np.float64)
    weights: NDArray[np.float64] = token_weights(entries, average) * entries["supervised"]
    return weights


def total_weight(entries: Table, average: Weighting) -> float:
    """Return the weight of all these samples, which is what their summed loss is divided by."""
    return float(sample_weights(entries, average).sum())
