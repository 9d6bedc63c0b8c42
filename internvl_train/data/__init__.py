"""The data engine: sources, index, mixture, packer, plan, loader. It plans on integers and loads pixels last."""

from internvl_train.data.packer import plan_packs
from internvl_train.data.tiling import tile_grid

__all__ = ["plan_packs", "tile_grid"]
