"""The model's forward pass in training turns one pack into the hidden states that predict its targets.

In comes a `Pack` (`data/loader/pack.py`): several samples end to end, without padding, as token ids and uint8 image
tiles. The ViT gives a vector for each patch of a tile. The projector joins each 2 x 2 of those (pixel shuffle), and
maps them to the LLM's width with an MLP. These replace the embeddings of the `<IMG_CONTEXT>` placeholder tokens.
The LLM then runs on all samples at once, and attention never crosses from one sample to another.
Another model family (`families/`) brings its own ViT and projector, and all else is the same.

Out goes one hidden state for each supervised token. No logits are made here, as they would be [tokens, vocabulary].

The next file is `train/objectives/supervised.py`, which gives those hidden states to `PackedModel.head` for the loss.
`train/step.py` then runs the backward pass. The layers are in `blocks/`, and `prepare.py` puts them together.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from internvl_train.data.loader.pack import Pack, PassOrigin
from internvl_train.data.media.tiling import TokenGrid
from internvl_train.data.plan.plan import PackSize
from internvl_train.model.block_model import BlockModel
from internvl_train.model.blocks.decoder import Decoder
from internvl_train.model.blocks.samples import PackedSamples
from internvl_train.model.blocks.shared_attention import SharedSamples
from internvl_train.model.blocks.transformers_decoder import TransformersDecoder
from internvl_train.model.blocks.vocabulary import Head
from internvl_train.model.families import Vit
from internvl_train.model.kv_cache import GenerationPass
from internvl_train.model.vit_cache import VitCache
from internvl_train.model.weight_map import WeightMap


class RecomputedBlocks(NamedTuple):
    """This says how many blocks of the ViT and of the LLM, counted from the first, use activation checkpointing.

    Such a block keeps only its input, and is run again in the backward pass.
    """

    vision: int = 0
    llm: int = 0


# A larger pack needs more recomputation to fit, so the choice is made for each pack. See `train/memory_plan.py`.
ChooseRecomputed = Callable[[PackSize], RecomputedBlocks]


class PackedModel(BlockModel):
    """This is a ViT, a projector and an LLM, with a forward pass that takes a pack. `prepare_model` builds it."""

    def __init__(
        self,
        vision: Vit,
        projector: nn.Module,
        embeddings: nn.Module,
        decoder: Decoder | TransformersDecoder,
        head: Head,
        weights: WeightMap,
        choose_recomputed: ChooseRecomputed,
    ) -> None:
        super().__init__()
        # The modules are registered in the order that they run, as DDP reduces gradients in the opposite order.
        self.vision = vision
        self.projector = projector
        self.embeddings = embeddings
        self.decoder = decoder
        # `forward` does not call the head. The objective does.
        self.head = head
        self.width = head.weight.shape[1]
        self.choose_recomputed = choose_recomputed
        self.vit_cache: VitCache | None = None
        self.weights = weights
        weights.attach(self)

    def forward(self, pack: Pack) -> Tensor:
        """Return the LLM's last hidden state at each position that predicts a target: [supervised, LLM width]."""
        recomputed = self.choose_recomputed(pack.size)

        if self.vit_cache and pack.stored_tiles and len(pack.tiles):
            image_features = self._cached_image_features(pack, self.vit_cache)
        else:
            image_features = self._image_features(pack.tiles, pack.grids, pack.origin, recomputed.vision)

        if share := pack.share:  # This rank has some of the tiles, and other ones' placeholders.
            image_features = share.group.all_to_all(image_features, share.features_sent, share.features_received)

        embeddings, additions = self._embed(pack.input_ids, pack.image_positions, image_features)

        # The LLM need not run every token: a prefix that samples share runs once, and what follows a sample's last
        # target does not run at all (`data/loader/shared_prefixes.py`). "Rows" are the tokens that do run.
        samples = PackedSamples.of(pack)
        row_embeddings = samples.to_rows(embeddings)  # [rows, LLM width]
        predicting_rows = samples.rows_of(pack.predicting_positions)  # [supervised]
        position_ids = samples.to_rows(pack.position_ids)  # [rows]
        attention = SharedSamples(samples, pack.share.group) if pack.share else samples
        additions = [samples.to_rows(addition) for addition in additions]
        hidden: Tensor = self.decoder(
            row_embeddings, position_ids, attention, predicting_rows, recomputed.llm, additions
        )
        return hidden

    def _embed(self, ids: Tensor, image_positions: Tensor, features: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """Return the LLM's input, in which the image features take the places of their tokens: [tokens, LLM width].

        A projector may give further features beside those, which are added after the LLM's first layers (DeepStack).
        """
        embeddings: Tensor = self.embeddings(ids)
        if features is None:
            return embeddings, []
        input_features, *deeper_features = features.split(self.width, dim=1)
        additions = [torch.zeros_like(embeddings).index_put((image_positions,), deeper) for deeper in deeper_features]
        return embeddings.index_put((image_positions,), input_features), additions

    def _image_features(
        self,
        tiles: Tensor,
        grids: Sequence[TokenGrid] = (),
        origin: PassOrigin | None = None,
        recomputed_blocks: int = 0,
    ) -> Tensor:
        # Engines wait for a gradient of every trained weight on every rank. So a text-only pack runs one blank tile
        # and uses none of its features, which gives the ViT and the projector a gradient of exactly zero.
        is_text_only = len(tiles) == 0
        if is_text_only:
            tiles = tiles.new_zeros(1, *tiles.shape[1:])  # [1, channels, size, size], uint8
        features: Tensor = self.projector(self.vision(tiles, origin, recomputed_blocks, grids))
        return features[:0] if is_text_only else features

    def _cached_image_features(self, pack: Pack, cache: VitCache) -> Tensor:
        if cache.includes_projector:
            by_tile = cache.outputs(pack, lambda tiles: self._image_features(tiles).unflatten(0, (len(tiles), -1)))
            return by_tile.flatten(0, 1)
        features: Tensor = self.projector(cache.outputs(pack, lambda tiles: self.vision(tiles, pack.origin)))
        return features

    def next_token_logits(self, inputs: GenerationPass) -> Tensor:
        """Run one pass of generation, and return each sequence's logits: [sequences, vocabulary]."""
        image_features = None if inputs.tiles is None else self._image_features(inputs.tiles, inputs.grids)
        embeddings, additions = self._embed(inputs.input_ids, inputs.image_positions, image_features)
        hidden = self.decoder(embeddings, inputs.position_ids, inputs.attention, inputs.last_rows, 0, additions)
        logits: Tensor = self.head(hidden)
        return logits

    def sharding_units(self) -> list[nn.Module]:
        """The head is no unit, and neither are embeddings that are tied to it."""
        units: list[nn.Module] = [*self.vision.blocks, *self.decoder.blocks, self.vision, self.projector]
        is_tied = self.embeddings.weight is self.head.weight
        if not is_tied:
            units.append(self.embeddings)
        return units
