"""InternVL cuts a picture into tiles, which its ViT sees one by one. `formats/` reads and writes its layouts."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import (
    GotOcr2ImageProcessor,
    InternVLForConditionalGeneration,
    InternVLProcessor,
    InternVLVideoProcessor,
)

from internvl_train.data.index.picture_markup import INTERNVL_MARKUP
from internvl_train.data.media.tiles import TileShape
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.model.blocks.vision import Projector, VisionEncoder
from internvl_train.model.families.family import Family, Vit, VitShape
from internvl_train.model.formats import portable, readers
from internvl_train.model.formats.chat_template import chat_template
from internvl_train.model.formats.preprocessing import Preprocessing, read_preprocessing
from internvl_train.model.formats.pretrained import PretrainedFiles, Tensors
from internvl_train.model.formats.tensor_names import PROJECTOR, VISION
from internvl_train.model.formats.tokenizer import with_image_tokens
from internvl_train.tokens import ADDED_TOKENS, IMAGE_CONTEXT

if TYPE_CHECKING:
    from internvl_train.model.blueprint import Blueprint


class InternVL(Family):
    name = "InternVL"
    markup = INTERNVL_MARKUP
    own_tokens = ADDED_TOKENS
    vit_layers = VISION.removesuffix(".")
    has_separate_tiles = True
    exports_other_layouts = True

    @property
    def model_class(self) -> Any:
        return InternVLForConditionalGeneration

    def read_config(self, files: PretrainedFiles) -> Any:
        return readers.whole_config(files)

    def read_preprocessing(self, files: PretrainedFiles, config: Any) -> Preprocessing:
        return read_preprocessing(files)

    def read_tensors(self, files: PretrainedFiles, config: Any) -> Tensors:
        return readers.with_resized_positions(readers.whole_tensors(files), config.vision_config)

    def extend_tokenizer(self, tokenizer: Any, users_tokens: Sequence[str]) -> tuple[Any, list[int]]:
        return with_image_tokens(tokenizer, users_tokens)

    def set_picture_token_ids(self, config: Any, tokenizer: Any) -> None:
        config.image_token_id = tokenizer.convert_tokens_to_ids(IMAGE_CONTEXT)

    def tile_size(self, config: Any) -> int:
        return int(config.vision_config.image_size[0])

    def pixels_per_token(self, config: Any) -> int:
        return round(float(config.vision_config.patch_size[0] / config.downsample_ratio))

    def set_tile_size(self, config: Any, size: int) -> None:
        config.vision_config.image_size = (size, size)
        config.image_seq_length = (size // self.pixels_per_token(config)) ** 2

    def tiling(self, config: Any, preprocessing: Preprocessing) -> TileShape:
        size = self.tile_size(config)
        return TileShape(size, int(config.image_seq_length), overlap=round(preprocessing.own.tile_overlap * size))

    def build_vision(
        self, vlm: Any, preprocessing: Preprocessing, drop_path: float, kernels: Kernels, fp8: bool
    ) -> tuple[Vit, nn.Module]:
        vision = VisionEncoder(vlm.model.vision_tower, preprocessing, drop_path, kernels, fp8)
        return vision, Projector(vlm.model.multi_modal_projector, vlm.config.downsample_ratio, kernels)

    def vision_modules(self, config: Any) -> dict[str, list[str]]:
        return {"vision": [VISION.removesuffix(".")], "projector": [PROJECTOR.removesuffix(".")]}

    def vit_shape(self, vlm: Any) -> VitShape:
        embeddings = vlm.model.vision_tower.embeddings.patch_embeddings
        positions = embeddings.num_patches + 1
        return VitShape(embeddings.num_patches, positions, embeddings.projection.weight.numel(), positions)

    def shorten_vit(self, config: Any, layers: int) -> None:
        config.vision_config.num_hidden_layers = min(layers, config.vision_config.num_hidden_layers)

    def as_in_a_file(self, name: str, tensor: Tensor, config: Any) -> Iterator[tuple[str, Tensor]]:
        return portable.as_in_a_file(name, tensor, config.text_config)

    def write_config_files(
        self, config: Any, dtype: torch.dtype, blueprint: Blueprint, max_tiles: int, folder: Path
    ) -> None:
        config = copy.deepcopy(config)
        config.architectures = [InternVLForConditionalGeneration.__name__]
        config.dtype = dtype
        config.text_config.dtype = dtype
        config.vision_config.dtype = dtype
        config.save_pretrained(folder)

        image_settings = {
            "size": {"height": blueprint.tile_size, "width": blueprint.tile_size},
            "image_mean": list(blueprint.preprocessing.mean),
            "image_std": list(blueprint.preprocessing.std),
        }
        processor = InternVLProcessor(
            image_processor=GotOcr2ImageProcessor(crop_to_patches=True, max_patches=max_tiles, **image_settings),
            video_processor=InternVLVideoProcessor(**image_settings),
            tokenizer=blueprint.tokenizer,
            image_seq_length=blueprint.tokens_per_tile,
            chat_template=chat_template(blueprint.tokenizer, blueprint.chat_style),
        )
        processor.save_pretrained(folder)
        portable.make_portable(folder, config.text_config)
