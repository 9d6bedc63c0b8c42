"""Writes a model folder that stock transformers loads with its processor, without any code of ours."""

import copy
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import (
    GotOcr2ImageProcessor,
    InternVLForConditionalGeneration,
    InternVLProcessor,
    InternVLVideoProcessor,
)

from internvl_train.io.atomic import atomic_folder
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.formats.pretrained import ORIGIN
from internvl_train.model.formats.remote_code import copy_files, origin_of
from internvl_train.model.formats.tokenizer import chat_template
from internvl_train.model.formats.weight_files import write_weights
from internvl_train.model.weight_map import Shapes


def save_model(
    model: InternVLForConditionalGeneration,
    shapes: Shapes,
    tensors: Iterator[Tensor],
    dtype: torch.dtype,
    blueprint: Blueprint,
    max_tiles: int,
    folder: Path,
) -> None:
    """`tensors` follows the order of `shapes`, and only one of them is held at a time."""
    with atomic_folder(folder) as draft:
        write_weights(draft, {name: (shape, dtype) for name, shape in shapes.items()}, tensors)
        write_settings(model, dtype, blueprint, max_tiles, draft)


def write_settings(
    model: InternVLForConditionalGeneration, dtype: torch.dtype, blueprint: Blueprint, max_tiles: int, folder: Path
) -> None:
    """All of a model's folder but its weights."""
    config = copy.deepcopy(model.config)
    config.architectures = [InternVLForConditionalGeneration.__name__]
    config.dtype = config.text_config.dtype = config.vision_config.dtype = dtype
    config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    _processor(blueprint, max_tiles).save_pretrained(folder)
    if origin := origin_of(blueprint):
        copy_files(origin, folder / ORIGIN)


def _processor(blueprint: Blueprint, max_tiles: int) -> InternVLProcessor:
    pixels = {
        "size": {"height": blueprint.tile_size, "width": blueprint.tile_size},
        "image_mean": list(blueprint.preprocessing.mean),
        "image_std": list(blueprint.preprocessing.std),
    }
    return InternVLProcessor(
        image_processor=GotOcr2ImageProcessor(crop_to_patches=True, max_patches=max_tiles, **pixels),
        video_processor=InternVLVideoProcessor(**pixels),
        tokenizer=blueprint.tokenizer,
        image_seq_length=blueprint.tokens_per_tile,
        chat_template=chat_template(blueprint.system_prompt),
    )
