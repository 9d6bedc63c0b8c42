"""The model as it trains: a pack goes in, and the hidden states that predict its targets come out."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from internvl_train.data.loader.pack import Pack
from internvl_train.data.plan.plan import PackSize
from internvl_train.model.blocks.decoder import Decoder
from internvl_train.model.blocks.linear import Linear
from internvl_train.model.blocks.samples import PackedSamples
from internvl_train.model.blocks.transformers_decoder import TransformersDecoder
from internvl_train.model.blocks.vision import Projector, VisionEncoder
from internvl_train.model.blocks.vocabulary import Head
from internvl_train.model.weight_map import WeightMap


class Recomputed(NamedTuple):
    """How many of the first blocks keep only their input for the backward pass."""

    vision: int = 0
    llm: int = 0


ChooseRecomputed = Callable[[PackSize], Recomputed]


class PackedModel(nn.Module):
    """`prepare_model` builds it. Its weights are still in their files until an engine loads them."""

    def __init__(
        self,
        vision: VisionEncoder,
        projector: Projector,
        embeddings: nn.Module,
        decoder: Decoder | TransformersDecoder,
        head: Head,
        weights: WeightMap,
        choose_recomputed: ChooseRecomputed,
    ) -> None:
        super().__init__()
        # In the order that they run. DDP sends off their gradients in the opposite order.
        self.vision = vision
        self.projector = projector
        self.embeddings = embeddings
        self.decoder = decoder
        self.head = head
        self.choose_recomputed = choose_recomputed
        self.weights = weights
        weights.attach(self)

    def forward(self, pack: Pack) -> Tensor:  # [supervised, width]
        recomputed = self.choose_recomputed(pack.size)
        tiles = pack.tiles
        if not len(tiles):
            # Engines wait for a gradient of every trained weight on every rank. This tile's is exactly zero.
            tiles = tiles.new_zeros(1, *tiles.shape[1:])
        features = self.projector(self.vision(tiles, pack.origin, recomputed.vision))
        if not len(pack.tiles):
            features = features[:0]
        embeddings = self.embeddings(pack.input_ids).index_put((pack.image_positions,), features)

        samples = PackedSamples.of(pack)
        rows = samples.to_rows(embeddings)
        read_rows = samples.rows_of(pack.predicting_positions)
        hidden: Tensor = self.decoder(rows, samples.to_rows(pack.position_ids), samples, read_rows, recomputed.llm)
        return hidden

    def sharding_units(self) -> list[nn.Module]:
        """Return the modules whose weights are needed at one time, inner ones first. Their parent holds the rest."""
        units = [*self.vision.blocks, *self.decoder.blocks, self.vision, self.projector]
        is_tied = self.embeddings.weight is self.head.weight
        return units if is_tied else [*units, self.embeddings]

    def load_whole(self, device: torch.device, dtype: torch.dtype) -> None:
        """Read every weight onto the device."""
        for name, parameter in self.named_parameters():
            parameter.data = torch.empty(parameter.shape, dtype=dtype, device=device)
            self.weights.load(name, 0, parameter.data.view(-1), dtype)
        self.to(device)

    def quantize_frozen(self) -> None:
        """Under FP8, quantize the frozen weights once and for all. They must be whole on this rank."""
        for module in self.modules():
            if isinstance(module, Linear):
                module.quantize_if_frozen()
