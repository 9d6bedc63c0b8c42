"""The model of a stage that distils: the ViT, a frozen teacher, and a linear map from the one's width to the other's.

In comes a `Pack`, of which only the tiles are read. Out goes, for each tile, how far the two ViTs' features are apart.
The projector and the LLM stay in their files. `train/objectives/distillation.py` makes the loss of it.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from internvl_train.data.loader.pack import Pack
from internvl_train.model.block_model import BlockModel
from internvl_train.model.blocks.vision import VisionEncoder
from internvl_train.model.formats.tensor_names import HEAD, LLM, PROJECTOR
from internvl_train.model.packed import ChooseRecomputed
from internvl_train.model.weight_map import WeightMap


class DistillationModel(BlockModel):
    """`prepare_distillation` builds it."""

    def __init__(
        self,
        teacher: VisionEncoder,
        teacher_tile_size: int,
        vision: VisionEncoder,
        feature_map: nn.Module,
        weights: WeightMap,
        choose_recomputed: ChooseRecomputed,
    ) -> None:
        super().__init__()
        self.teacher = teacher
        self.teacher_tile_size = teacher_tile_size
        self.vision = vision
        self.feature_map = feature_map
        self.choose_recomputed = choose_recomputed
        self.width = max(len(vit.embedding.weight) for vit in (teacher, vision))
        self.weights = weights
        weights.attach(self, left_out_prefixes=(PROJECTOR, LLM, HEAD))

    def forward(self, pack: Pack) -> Tensor:  # [tiles], fp32
        """Return each tile's mean, over its patches, of 1 - the cosine between the two ViTs' last features."""
        # A blank pack runs one blank tile and uses none of it, as engines wait for a gradient on every rank.
        tiles = pack.tiles if len(pack.tiles) else pack.tiles.new_zeros(1, *pack.tiles.shape[1:])
        # The teacher runs first, so that its temporaries are gone before the student's activations come.
        wanted = self.teacher(self._for_teacher(tiles), None)  # [tiles, 1 + patches, teacher's width]
        features = self.feature_map(self.vision(tiles, pack.origin, self.choose_recomputed(pack.size).vision))
        cosines = F.cosine_similarity(features[:, 1:].float(), wanted[:, 1:].float(), dim=2)  # [tiles, patches]
        return 1 - cosines.mean(dim=1)[: len(pack.tiles)]

    def _for_teacher(self, tiles: Tensor) -> Tensor:
        """Resize the tiles for a teacher with another patch size, so that both ViTs' patches show the same places."""
        if tiles.shape[-1] == self.teacher_tile_size:
            return tiles
        return F.interpolate(tiles.float(), size=self.teacher_tile_size, mode="bilinear", antialias=True)

    def sharding_units(self) -> list[nn.Module]:
        return [*self.teacher.blocks, *self.vision.blocks, self.teacher, self.vision]
