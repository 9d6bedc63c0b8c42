"""The ViTs of Qwen2.5-VL and Qwen3-VL, which see each frame whole, and their projectors.

In come tiles, one for each vision token, and the grids that they form (`data/media/native_resolution.py`). All frames
run end to end, without padding. `families/qwen.py` builds these modules from transformers' own.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from internvl_kernels.attention import SampleBoundaries, segment_attention
from internvl_kernels.pointwise import pass_through, rotate, swiglu
from internvl_train.data.loader.pack import PassOrigin
from internvl_train.data.media.tiling import TokenGrid
from internvl_train.model.blocks.kernels import Kernels, fused, recomputed_if
from internvl_train.model.blocks.linear import Linear
from internvl_train.model.blocks.norms import norm_like
from internvl_train.model.blocks.patch_layout import lay_out
from internvl_train.model.formats.preprocessing import Preprocessing
from internvl_train.model.layers import attention_head_size
from internvl_train.model.pixel_normalization import Normalize


class MlpLayers(NamedTuple):
    """These are the layers of one of transformers' MLPs. With two inputs and no activation, it is a SwiGLU."""

    inputs: Sequence[nn.Module]
    output: nn.Module
    activation: Callable[[Tensor], Tensor] = swiglu


class NativePatchEmbedding(nn.Module):
    """Normalises uint8 tiles and embeds their patches. Qwen3-VL adds a learned table, stretched over each frame."""

    def __init__(self, tower: Any, preprocessing: Preprocessing, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.merge = tower.config.spatial_merge_size
        self.normalize = Normalize(preprocessing)
        self.weight = tower.patch_embed.proj.weight  # [width, 3, frames, patch, patch]
        self.bias = tower.patch_embed.proj.bias
        self.position_table = tower.pos_embed.weight if hasattr(tower, "pos_embed") else None  # [side * side, width]

    def forward(self, tiles: Tensor, grids: Sequence[TokenGrid]) -> Tensor:  # [tokens, patches of a token, width]
        hidden = self._embed(tiles)
        if self.position_table is None:
            return hidden
        frames = []
        for grid in grids:
            frames += [self._stretch(self.position_table, grid)] * len(grid.times)
        return hidden + torch.cat(frames).to(hidden.dtype)

    @fused
    def _embed(self, tiles: Tensor) -> Tensor:
        squares = tiles.unflatten(3, (self.merge, -1)).unflatten(2, (self.merge, -1)).unflatten(1, (-1, 3))
        patches = squares.permute(0, 3, 5, 1, 2, 4, 6)  # [tokens, row, column, frame, colour, y, x]
        pixels = self.normalize(patches).to(self.weight.dtype).flatten(3).flatten(1, 2)
        return F.linear(pixels, self.weight.transpose(1, 2).flatten(1), self.bias)

    def _stretch(self, table: Tensor, grid: TokenGrid) -> Tensor:  # [tokens, patches of a token, width]
        """Resize the table bilinearly. This takes two products, as `interpolate` has no repeatable GPU gradient."""
        side = math.isqrt(len(table))
        identity = torch.eye(side, device=table.device)[None]
        to_rows, to_columns = (
            F.interpolate(identity, tokens * self.merge, mode="linear", align_corners=True)[0].T
            for tokens in (grid.rows, grid.columns)
        )
        patches = to_columns @ (to_rows @ table.float().view(side, -1)).unflatten(1, (side, -1))
        squares = patches.unflatten(1, (-1, self.merge)).unflatten(0, (-1, self.merge)).transpose(1, 2)
        return squares.flatten(2, 3).flatten(0, 1)


class NativeVisionBlock(nn.Module):
    """One layer of the ViT: attention with rotary rows and columns inside each segment, then an MLP."""

    def __init__(self, layer: Any, mlp: MlpLayers, kernels: Kernels, fp8: bool) -> None:
        super().__init__()
        self.kernels = kernels
        self.heads = layer.attn.num_heads

        self.attention_norm = norm_like(layer.norm1)
        self.qkv = Linear([layer.attn.qkv], kernels, fp8)
        self.projection = Linear([layer.attn.proj], kernels, fp8)

        self.mlp_norm = norm_like(layer.norm2)
        self.fc1 = Linear(mlp.inputs, kernels, fp8)
        self.activation = mlp.activation
        self.fc2 = Linear([mlp.output], kernels, fp8)

    def forward(
        self,
        hidden: Tensor,  # [patches, width]
        cos: Tensor,  # [patches, 1, head size / 2]
        sin: Tensor,
        segments: SampleBoundaries,
        recompute: bool = False,
    ) -> Tensor:
        return recomputed_if(recompute, self._run)(hidden, cos, sin, segments)

    def _run(self, hidden: Tensor, cos: Tensor, sin: Tensor, segments: SampleBoundaries) -> Tensor:
        hidden, query, key, value = self._before_attention(hidden, cos, sin)
        attended = segment_attention(query, key, value, segments, self.kernels.native)
        return self._after_attention(hidden, attended.flatten(1))

    @fused
    def _before_attention(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        query, key, value = self.qkv(self.attention_norm(hidden)).unflatten(1, (3, self.heads, -1)).unbind(1)
        # As a view, the values would keep the unrotated queries and keys alive until the backward pass.
        return pass_through(hidden), rotate(query, cos, sin), rotate(key, cos, sin), value.contiguous()

    @fused
    def _after_attention(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + self.projection(attended)
        output: Tensor = hidden + self.fc2(self.activation(self.fc1(self.mlp_norm(hidden))))
        return output


class AttentionPattern(NamedTuple):
    """In these layers a patch sees only its window, which has `window` tokens a side. In others it sees its frame."""

    windowed_layers: frozenset[int] = frozenset()
    window: int | None = None


class NativeVisionEncoder(nn.Module):
    """The ViT returns [tokens, outputs, patches of a token, width]: its last layer's, then each of `tapped_layers`'."""

    def __init__(
        self,
        tower: Any,
        blocks: Sequence[NativeVisionBlock],
        pattern: AttentionPattern,
        tapped_layers: Sequence[int],
        preprocessing: Preprocessing,
        kernels: Kernels,
    ) -> None:
        super().__init__()
        self.pattern = pattern
        self.tapped_layers = tapped_layers
        self.merge = tower.config.spatial_merge_size
        self.head_size = attention_head_size(tower.config)
        self.rope_theta = tower.config.rope_parameters["rope_theta"]
        self.embedding = NativePatchEmbedding(tower, preprocessing, kernels)
        self.blocks = nn.ModuleList(blocks)

    def forward(
        self, tiles: Tensor, origin: PassOrigin | None, recomputed_blocks: int = 0, grids: Sequence[TokenGrid] = ()
    ) -> Tensor:
        """Without grids, `tiles` is the one blank tile of a pack that has no picture."""
        grids = grids or [TokenGrid(1, 1)]
        layout = lay_out(grids, self.merge, self.pattern.window, tiles.device)
        cos, sin = self._rotation(layout.places)
        hidden = self.embedding(tiles, grids).index_select(0, layout.order).flatten(0, 1)
        tapped = []
        for number, block in enumerate(self.blocks):
            segments = layout.windows if number in self.pattern.windowed_layers else layout.frames
            hidden = block(hidden, cos, sin, segments, number < recomputed_blocks)
            if number in self.tapped_layers:
                tapped.append(hidden)
        outputs = torch.stack([output.unflatten(0, (len(tiles), -1)) for output in (hidden, *tapped)], dim=1)
        return outputs.index_select(0, layout.inverse_order)

    def _rotation(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Half of a head's angles go by the patch's row, and half by its column."""
        half = self.head_size // 2
        frequencies = 1 / self.rope_theta ** (torch.arange(0, half, 2, device=places.device).float() / half)
        angles = (places[:, :, None] * frequencies).flatten(1)[:, None]
        return angles.cos(), angles.sin()


class PatchMerger(nn.Module):
    """Joins a token's patches, and maps them to the LLM's width. Its norm takes each patch, or all together."""

    def __init__(self, norm: Any, mlp: MlpLayers, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.norm_width = len(norm.weight)
        self.norm = norm_like(norm)
        self.fc1 = Linear(mlp.inputs, kernels)
        self.activation = mlp.activation
        self.fc2 = Linear([mlp.output], kernels)

    @fused
    def forward(self, patches: Tensor) -> Tensor:  # [tokens, patches of a token, ViT width] to [tokens, LLM width]
        normed = self.norm(patches.flatten(1).unflatten(1, (-1, self.norm_width))).flatten(1)
        features: Tensor = self.fc2(self.activation(self.fc1(normed)))
        return features


class NativeProjector(nn.Module):
    """Each of the ViT's outputs has a merger. Their features lie side by side: [tokens, outputs * LLM width]."""

    def __init__(self, mergers: Sequence[PatchMerger]) -> None:
        super().__init__()
        self.mergers = nn.ModuleList(mergers)

    def forward(self, outputs: Tensor) -> Tensor:
        return torch.cat([merger(output) for merger, output in zip(self.mergers, outputs.unbind(1), strict=True)], 1)
