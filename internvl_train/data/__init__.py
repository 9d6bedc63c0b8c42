"""The data engine: sources, index, mixture, packer, plan, loader. It plans on integers and loads pixels last."""

from internvl_train.data.media.tile_grids import tile_grid
from internvl_train.data.plan.packer import plan_packs

__all__ = ["plan_packs", "tile_grid"]
