"""Distillation trains the ViT to give the features of a teacher.

The loss is 1 - the cosine between the two ViTs' last features, as a mean over all the patches of the step. Every tile
has equally many patches, so a sample weighs as much as it has tiles. `model/distillation.py` runs the two ViTs.
"""

import numpy as np
from numpy.typing import NDArray

from internvl_train.data.loader.pack import Pack
from internvl_train.data.tables import Table, sums_of_runs
from internvl_train.model.distillation import DistillationModel
from internvl_train.train.objectives import Objective, PackLoss, Sums


class DistillationObjective(Objective):
    def __init__(self, model: DistillationModel) -> None:
        super().__init__()
        self.model = model
        self.weighting = "tile"

    def loss(self, pack: Pack) -> PackLoss:
        tile_losses = self.model(pack)  # [tiles]
        return PackLoss(tile_losses.sum(), pack.for_all_tiles(tile_losses.detach()))

    def sums_by_sample(self, entries: Table, terms: NDArray[np.float32]) -> Sums:
        return {"loss": sums_of_runs(terms, entries["tiles"])}
