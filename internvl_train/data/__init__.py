"""Takes data from a user's files to the model's inputs. It plans on integers, and loads pixels last.

In the order of the flow:

- `sources/` reads files, and parses each row into a `Sample`.
- `media/` decodes images and videos, and cuts them into tiles.
- `index/` measures each sample's tokens and image sizes once, and caches them.
- `plan/` mixes the sources and packs their samples into steps, from those numbers alone.
- `loader/` loads the samples of each step, as packs of token ids and tiles.
"""

from internvl_train.data.media.tile_grids import tile_grid
from internvl_train.data.plan.packer import plan_packs

__all__ = ["plan_packs", "tile_grid"]
