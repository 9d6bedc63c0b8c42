"""InternViT-300M and InternViT-6B, and the projector that turns their output into the LLM's tokens."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from internvl_kernels.attention import tile_attention
from internvl_kernels.pointwise import pass_through
from internvl_train.data.loader.pack import PassOrigin
from internvl_train.data.media.tiling import TokenGrid
from internvl_train.model.blocks.drop_path import KeptTiles, add_branch, draw_kept_tiles, take_kept
from internvl_train.model.blocks.kernels import Kernels, fused, recomputed_if
from internvl_train.model.blocks.linear import Linear
from internvl_train.model.blocks.norms import norm_like
from internvl_train.model.formats.preprocessing import Preprocessing
from internvl_train.model.pixel_normalization import Normalize

# cuBLAS keeps its fastest kernels for rows whose length is a multiple of this.
_ALIGNMENT = 8


class PatchEmbedding(nn.Module):
    """Normalises uint8 tiles and embeds their patches, with a matrix product in place of the convolution."""

    def __init__(self, embeddings: Any, preprocessing: Preprocessing, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.normalize = Normalize(preprocessing)
        self.cls_token = embeddings.cls_token
        self.mask_token = embeddings.mask_token  # Unused, but part of the saved model.
        self.position_embeddings = embeddings.position_embeddings
        self.weight = embeddings.patch_embeddings.projection.weight  # [width, 3, patch, patch]
        self.bias = embeddings.patch_embeddings.projection.bias
        self.dropout = embeddings.dropout

    @fused
    def forward(self, tiles: Tensor) -> Tensor:  # [tiles, 3, size, size] to [tiles, 1 + patches, width]
        patch = self.weight.shape[-1]
        side = tiles.shape[-1] // patch
        patches = tiles.unflatten(3, (side, patch)).unflatten(2, (side, patch)).permute(0, 2, 4, 1, 3, 5)
        pixels = self.normalize(patches).to(self.weight.dtype).flatten(3).flatten(1, 2)
        padding = (0, -pixels.shape[-1] % _ALIGNMENT)
        hidden = F.linear(F.pad(pixels, padding), F.pad(self.weight.flatten(1), padding), self.bias)
        hidden = torch.cat([self.cls_token.expand(hidden.shape[0], -1, -1), hidden], dim=1)
        if self.position_embeddings is not None:
            hidden = hidden + self.position_embeddings
        embedded: Tensor = self.dropout(hidden)
        return embedded


class VisionBlock(nn.Module):
    """One layer of the ViT: attention inside each tile, then an MLP, each with a layer scale and drop path."""

    def __init__(self, layer: Any, kernels: Kernels, fp8: bool) -> None:
        super().__init__()
        attention = layer.attention
        self.kernels = kernels
        self.heads = attention.num_heads
        self.attention_dropout = attention.attention_dropout

        self.attention_norm = norm_like(layer.layernorm_before)
        self.qkv = Linear([attention.q_proj, attention.k_proj, attention.v_proj], kernels, fp8)
        self.query_norm = norm_like(attention.q_norm)
        self.key_norm = norm_like(attention.k_norm)
        self.projection = Linear([attention.projection_layer], kernels, fp8)
        self.projection_dropout = attention.projection_dropout
        self.attention_scale = layer.lambda_1

        self.mlp_norm = norm_like(layer.layernorm_after)
        self.fc1 = Linear([layer.mlp.fc1], kernels, fp8)
        self.activation = layer.mlp.activation_fn
        self.fc2 = Linear([layer.mlp.fc2], kernels, fp8)
        self.mlp_dropout = layer.dropout
        self.mlp_scale = layer.lambda_2

    def forward(
        self,
        hidden: Tensor,  # [tiles, positions, width]
        attention_tiles: KeptTiles | None = None,
        mlp_tiles: KeptTiles | None = None,
        recompute: bool = False,
    ) -> Tensor:
        return recomputed_if(recompute, self._run)(hidden, attention_tiles, mlp_tiles)

    def _run(self, hidden: Tensor, attention_tiles: KeptTiles | None, mlp_tiles: KeptTiles | None) -> Tensor:
        hidden, query, key, value = self._before_attention(hidden, attention_tiles)
        dropout = self.attention_dropout if self.training else 0.0
        attended = tile_attention(query, key, value, self.heads, dropout, self.kernels.native)
        return self._after_attention(hidden, attended, attention_tiles, mlp_tiles)

    @fused
    def _before_attention(self, hidden: Tensor, kept: KeptTiles | None) -> tuple[Tensor, ...]:
        normed = self.attention_norm(take_kept(hidden, kept))
        query, key, value = self.qkv(normed).unflatten(2, (3, -1)).unbind(2)
        return pass_through(hidden), self.query_norm(query), self.key_norm(key), value

    @fused
    def _after_attention(
        self, hidden: Tensor, attended: Tensor, attention_tiles: KeptTiles | None, mlp_tiles: KeptTiles | None
    ) -> Tensor:
        branch = self.projection_dropout(self.projection(attended, self.attention_scale))
        hidden = add_branch(hidden, branch, attention_tiles)
        inner = self.activation(self.fc1(self.mlp_norm(take_kept(hidden, mlp_tiles))))
        branch = self.mlp_dropout(self.fc2(inner, self.mlp_scale))
        return add_branch(hidden, branch, mlp_tiles)


class VisionEncoder(nn.Module):
    """The ViT: it turns uint8 tiles into hidden states of the shape [tiles, 1 + patches, width]."""

    def __init__(self, tower: Any, preprocessing: Preprocessing, drop_path: float, kernels: Kernels, fp8: bool) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.embedding = PatchEmbedding(tower.embeddings, preprocessing, kernels)
        self.blocks = nn.ModuleList(VisionBlock(layer, kernels, fp8) for layer in tower.encoder.layer)
        self.norm = norm_like(tower.layernorm)

    def forward(
        self, tiles: Tensor, origin: PassOrigin | None, recomputed_blocks: int = 0, grids: Sequence[TokenGrid] = ()
    ) -> Tensor:
        """Each tile runs alone, so `grids` is not needed."""
        kept: Sequence[KeptTiles | None] = [None] * (2 * len(self.blocks))
        if self.training and self.drop_path and origin:
            kept = draw_kept_tiles(origin, self.drop_path, len(self.blocks), tiles.device)
        hidden = self.embedding(tiles)
        for number, block in enumerate(self.blocks):
            hidden = block(hidden, kept[2 * number], kept[2 * number + 1], recompute=number < recomputed_blocks)
        normed: Tensor = self.norm(hidden)
        return normed


class Projector(nn.Module):
    """Joins each square of neighbouring patches into one token (pixel shuffle), and maps it to the LLM's width."""

    def __init__(self, projector: Any, downsample_ratio: float, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.square = round(1 / downsample_ratio)
        self.norm = norm_like(projector.layer_norm)
        self.fc1 = Linear([projector.linear_1], kernels)
        self.activation = projector.act
        self.fc2 = Linear([projector.linear_2], kernels)

    @fused
    def forward(self, hidden: Tensor) -> Tensor:  # [tiles, 1 + patches, ViT width] to [image tokens, LLM width]
        patches = hidden[:, 1:]
        side = math.isqrt(patches.shape[1]) // self.square
        squares = patches.unflatten(1, (side, self.square, side, self.square)).transpose(2, 3)
        tokens = squares.flatten(3).flatten(0, 2)
        features: Tensor = self.fc2(self.activation(self.fc1(self.norm(tokens))))
        return features
