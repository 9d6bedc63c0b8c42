"""Qwen2.5-VL and Qwen3-VL keep a picture whole, at about its own size. transformers' classes hold their weights.

Qwen2.5-VL's ViT attends within windows in most layers. A video is one picture, and its positions tell the time.
Qwen3-VL's ViT also feeds the LLM's first layers (DeepStack). Each two frames are a picture, after their time in words.
"""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor, nn

from internvl_train.data.index.picture_markup import PictureMarkup
from internvl_train.data.media.native_resolution import NativeResolution
from internvl_train.errors import UserError
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.model.blocks.native_vision import (
    AttentionPattern,
    MlpLayers,
    NativeProjector,
    NativeVisionBlock,
    NativeVisionEncoder,
    PatchMerger,
)
from internvl_train.model.families import qwen_files
from internvl_train.model.families.family import Family, Vit, VitShape
from internvl_train.model.formats.preprocessing import Preprocessing, read_own_preprocessing
from internvl_train.model.formats.pretrained import PretrainedFiles, Tensors
from internvl_train.model.formats.tensor_names import LLM, NATIVE_PROJECTORS, NATIVE_VISION
from internvl_train.model.formats.tokenizer import add_tokens
from internvl_train.model.layers import has_our_blocks
from internvl_train.tokens import TURN_END

if TYPE_CHECKING:
    from internvl_train.model.blueprint import Blueprint

# By default the limits of a config count in squares of 256 tokens, as they do for InternVL.
_TOKENS_PER_TILE_SIDE = 16
_MORE_FRAMES_THAN_ANY_VIDEO_GIVES = 2**15
# The stock processor of Qwen3-VL shares one budget among a video's frames. The released models' is this many tiles.
_TILES_PER_VIDEO = 96


def _no_label(number: int, seconds: float | None) -> str:
    return ""


def _time_label(number: int, seconds: float | None) -> str:
    return f"<{seconds or 0:.1f} seconds>"


_MARKUP = PictureMarkup(
    name="qwen2_5_vl",
    start="<|vision_start|>",
    end="<|vision_end|>",
    image_context="<|image_pad|>",
    video_context="<|video_pad|>",
    frames_per_picture=_MORE_FRAMES_THAN_ANY_VIDEO_GIVES,
    frame_label=_no_label,
    needs_frame_sizes=True,
    breaks_lines_beside_pictures=False,
)


class _QwenVL(Family):
    """This is what the two have in common."""

    own_tokens = _MARKUP.control_tokens
    vit_layers = NATIVE_VISION + "blocks"
    has_separate_tiles = False
    exports_other_layouts = False

    @abstractmethod
    def _mlp_of(self, layer: Any) -> MlpLayers: ...

    @abstractmethod
    def _mergers(self, tower: Any, kernels: Kernels) -> list[PatchMerger]:
        """Return one for the ViT's last layer, and then one for each tapped layer."""

    @abstractmethod
    def _video_processor(self, tile: NativeResolution, **settings: Any) -> Any:
        """Return the stock processor that gives each two frames at most the tokens of one unit."""

    def _attention_pattern(self, config: Any) -> AttentionPattern:
        return AttentionPattern()

    def _tapped_layers(self, config: Any) -> list[int]:
        return []

    def _positions_per_second(self, config: Any) -> float:
        return 0

    def _is_as_released(self, config: Any) -> bool:
        """Say whether our blocks compute the model with this config."""
        has_pairs_of_frames = config.vision_config.temporal_patch_size == NativeResolution.frames_per_tile
        return has_pairs_of_frames and has_our_blocks(config.text_config)

    def read_config(self, files: PretrainedFiles) -> Any:
        if "quantization_config" in files.config:
            raise UserError(f"{files.name}: its weights are quantized, and cannot train. Name the bf16 release.")
        config = self.model_class.config_class.from_dict(qwen_files.stored_config(files))
        if not self._is_as_released(config):
            raise UserError(
                f"{files.name}: its activations, dropout, frame pairs or DeepStack layers are of another kind than "
                f"those of {self.name}. Restore the model's own config.json."
            )
        return config

    def read_preprocessing(self, files: PretrainedFiles, config: Any) -> Preprocessing:
        if not any(files.folder.glob("*processor_config.json")):
            raise UserError(f"{files.name}: has no preprocessor_config.json. Copy it from the released model.")
        processor = transformers.Qwen2VLImageProcessor.from_pretrained(files.folder)
        return Preprocessing(
            mean=tuple(processor.image_mean),
            std=tuple(processor.image_std),
            max_tiles=max(1, processor.size["longest_edge"] // self.tile_size(config) ** 2),
            min_pixels=processor.size["shortest_edge"],
            own=read_own_preprocessing(files),
        )

    def read_tensors(self, files: PretrainedFiles, config: Any) -> Tensors:
        """Qwen2.5-VL's files leave out `model.` before the ViT's names, and `language_model.` in the LLM's."""
        tensors = {}
        for stored_name, tensor in files.tensors().items():
            name = re.sub(r"^model\.(?!language_model\.|visual\.)", LLM, stored_name)
            tensors[re.sub(r"^visual\.", NATIVE_VISION, name)] = tensor
        return tensors

    def extend_tokenizer(self, tokenizer: Any, users_tokens: Sequence[str]) -> tuple[Any, list[int]]:
        new_token_ids = add_tokens(tokenizer, self.own_tokens, users_tokens)
        tokenizer.eos_token = TURN_END
        return tokenizer, new_token_ids

    def set_picture_token_ids(self, config: Any, tokenizer: Any) -> None:
        config.image_token_id = tokenizer.convert_tokens_to_ids(self.markup.image_context)
        config.video_token_id = tokenizer.convert_tokens_to_ids(self.markup.video_context)

    def tile_size(self, config: Any) -> int:
        return int(getattr(config, qwen_files.TILE_SIZE_KEY, _TOKENS_PER_TILE_SIDE * self.pixels_per_token(config)))

    def pixels_per_token(self, config: Any) -> int:
        return int(config.vision_config.patch_size * config.vision_config.spatial_merge_size)

    def set_tile_size(self, config: Any, size: int) -> None:
        setattr(config, qwen_files.TILE_SIZE_KEY, size)

    def tiling(self, config: Any, preprocessing: Preprocessing) -> NativeResolution:
        size = self.pixels_per_token(config)
        return NativeResolution(
            size=size,
            tokens=1,
            unit_side=self.tile_size(config) // size,
            min_pixels=preprocessing.min_pixels,
            positions_per_second=self._positions_per_second(config),
        )

    def build_vision(
        self, vlm: Any, preprocessing: Preprocessing, drop_path: float, kernels: Kernels, fp8: bool
    ) -> tuple[Vit, nn.Module]:
        tower = vlm.model.visual
        blocks = [NativeVisionBlock(layer, self._mlp_of(layer), kernels, fp8) for layer in tower.blocks]
        pattern = self._attention_pattern(vlm.config)
        vision = NativeVisionEncoder(tower, blocks, pattern, self._tapped_layers(vlm.config), preprocessing, kernels)
        return vision, NativeProjector(self._mergers(tower, kernels))

    def vision_modules(self, config: Any) -> dict[str, list[str]]:
        last, deeper = NATIVE_PROJECTORS
        deeper_mergers = [f"{deeper}{number}" for number, _ in enumerate(self._tapped_layers(config))]
        return {"vision": [NATIVE_VISION.removesuffix(".")], "projector": [last.removesuffix("."), *deeper_mergers]}

    def vit_shape(self, vlm: Any) -> VitShape:
        vit = vlm.config.vision_config
        patches = vit.spatial_merge_size**2
        windowed_layers, window = self._attention_pattern(vlm.config)
        return VitShape(
            patches_per_tile=patches,
            positions_per_tile=patches,
            patch_embedding_parameters=vlm.model.visual.patch_embed.proj.weight.numel(),
            keys_per_position=patches * (window or 0) ** 2 * len(windowed_layers) / vit.depth,
            whole_frame_layers=vit.depth - len(windowed_layers),
        )

    def write_config_files(
        self, config: Any, dtype: torch.dtype, blueprint: Blueprint, max_tiles: int, folder: Path
    ) -> None:
        qwen_files.write_config(config, dtype, blueprint.base, folder)
        qwen_files.write_tokenizer(blueprint, self.markup, folder)

        max_pixels = max_tiles * blueprint.tile_size**2
        min_pixels = min(max_pixels, blueprint.preprocessing.min_pixels)
        settings = {
            "image_mean": list(blueprint.preprocessing.mean),
            "image_std": list(blueprint.preprocessing.std),
            "patch_size": config.vision_config.patch_size,
            "merge_size": config.vision_config.spatial_merge_size,
        }
        size = {"shortest_edge": min_pixels, "longest_edge": max_pixels}
        transformers.Qwen2VLImageProcessor(size=size, **settings).save_pretrained(folder)
        self._video_processor(self.tiling(config, blueprint.preprocessing), **settings).save_pretrained(folder)


class Qwen25VL(_QwenVL):
    name = "Qwen2.5-VL"
    markup = _MARKUP

    @property
    def model_class(self) -> Any:
        return transformers.Qwen2_5_VLForConditionalGeneration

    def _is_as_released(self, config: Any) -> bool:
        return super()._is_as_released(config) and config.vision_config.hidden_act == "silu"

    def _mlp_of(self, layer: Any) -> MlpLayers:
        return MlpLayers([layer.mlp.gate_proj, layer.mlp.up_proj], layer.mlp.down_proj)

    def _mergers(self, tower: Any, kernels: Kernels) -> list[PatchMerger]:
        fc1, activation, fc2 = tower.merger.mlp
        return [PatchMerger(tower.merger.ln_q, MlpLayers([fc1], fc2, activation), kernels)]

    def _attention_pattern(self, config: Any) -> AttentionPattern:
        vit = config.vision_config
        windowed_layers = frozenset(range(vit.depth)) - set(vit.fullatt_block_indexes)
        return AttentionPattern(windowed_layers, vit.window_size // self.pixels_per_token(config))

    def _positions_per_second(self, config: Any) -> float:
        return float(config.vision_config.tokens_per_second)

    def shorten_vit(self, config: Any, layers: int) -> None:
        vit = config.vision_config
        vit.depth = min(layers, vit.depth)
        vit.fullatt_block_indexes = [vit.depth - 1]

    def as_in_a_file(self, name: str, tensor: Tensor, config: Any) -> Iterator[tuple[str, Tensor]]:
        yield name.replace(NATIVE_VISION, "visual.").replace(LLM, "model."), tensor

    def _video_processor(self, tile: NativeResolution, **settings: Any) -> Any:
        size = {"shortest_edge": tile.size**2, "longest_edge": tile.per_unit * tile.size**2}
        return transformers.Qwen2VLVideoProcessor(size=size, cap_pixels_per_frame=False, **settings)


class Qwen3VL(_QwenVL):
    name = "Qwen3-VL"
    markup = replace(_MARKUP, name="qwen3_vl", frames_per_picture=2, frame_label=_time_label, always_shows_times=True)

    @property
    def model_class(self) -> Any:
        return transformers.Qwen3VLForConditionalGeneration

    def _is_as_released(self, config: Any) -> bool:
        tapped = self._tapped_layers(config)
        are_layers_in_order = tapped == [layer for layer in range(config.vision_config.depth) if layer in tapped]
        return super()._is_as_released(config) and are_layers_in_order

    def _mlp_of(self, layer: Any) -> MlpLayers:
        return MlpLayers([layer.mlp.linear_fc1], layer.mlp.linear_fc2, layer.mlp.act_fn)

    def _mergers(self, tower: Any, kernels: Kernels) -> list[PatchMerger]:
        return [
            PatchMerger(merger.norm, MlpLayers([merger.linear_fc1], merger.linear_fc2, merger.act_fn), kernels)
            for merger in (tower.merger, *tower.deepstack_merger_list)
        ]

    def _tapped_layers(self, config: Any) -> list[int]:
        return list(config.vision_config.deepstack_visual_indexes)

    def shorten_vit(self, config: Any, layers: int) -> None:
        vit = config.vision_config
        vit.depth = min(layers, vit.depth)
        vit.deepstack_visual_indexes = [0] if vit.deepstack_visual_indexes else []

    def as_in_a_file(self, name: str, tensor: Tensor, config: Any) -> Iterator[tuple[str, Tensor]]:
        yield name, tensor

    def _video_processor(self, tile: NativeResolution, **settings: Any) -> Any:
        size = {"shortest_edge": tile.size**2, "longest_edge": _TILES_PER_VIDEO * tile.per_unit * tile.size**2}
        return transformers.Qwen3VLVideoProcessor(
            size=size, cap_pixels_per_frame=True, max_video_tokens=tile.per_unit, **settings
        )
