"""How much each supervised token counts in the loss."""

import numpy as np
from numpy.typing import NDArray

from internvl_train.config import LossAverage
from internvl_train.data.tables import Table

_EXPONENTS = {"token": 0.0, "square": -0.5, "sample": -1.0}


def token_weights(entries: Table, average: LossAverage) -> NDArray[np.float64]:
    """The weight of one supervised token, for each sample."""
    return entries["supervised"].astype(np.float64) ** _EXPONENTS[average]


def sample_weights(entries: Table, average: LossAverage) -> NDArray[np.float64]:
    weights: NDArray[np.float64] = token_weights(entries, average) * entries["supervised"]
    return weights


def total_weight(entries: Table, average: LossAverage) -> float:
    return float(sample_weights(entries, average).sum())
