"""This module writes a model folder that stock transformers loads with its processor, without any code of ours."""

import copy
from collections.abc import Iterable, Iterator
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
from internvl_train.model.formats.chat_template import chat_template
from internvl_train.model.formats.portable import as_in_a_file, make_portable
from internvl_train.model.formats.pretrained import ORIGIN_FOLDER
from internvl_train.model.formats.remote_code import ORIGIN_FILE_PATTERNS, copy_files, find_origin
from internvl_train.model.formats.safetensors_writer import TensorSpec, write_weights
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
    """Write the model in the transformers layout. The folder appears only once it is complete.

    `model` gives only the configs. `tensors` yields the weights in the order of `shapes`, and one is held at a time.
    """

    def file_tensors(in_memory: Iterable[Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in zip(shapes, in_memory, strict=True):
            yield from as_in_a_file(name, tensor, model.config.text_config)

    without_data = (torch.empty(shape, device="meta") for shape in shapes.values())
    specs = {name: TensorSpec(tuple(tensor.shape), dtype) for name, tensor in file_tensors(without_data)}
    with atomic_folder(folder) as draft:
        write_weights(draft, specs, (tensor for _, tensor in file_tensors(tensors)))
        write_config_files(model, dtype, blueprint, max_tiles, draft)


def write_config_files(
    model: InternVLForConditionalGeneration, dtype: torch.dtype, blueprint: Blueprint, max_tiles: int, folder: Path
) -> None:
    """Write all of a model's folder but its weights: configs, tokenizer, processor and the files of its origin."""
    config = copy.deepcopy(model.config)
    config.architectures = [InternVLForConditionalGeneration.__name__]
    config.dtype = dtype
    config.text_config.dtype = dtype
    config.vision_config.dtype = dtype
    config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    _build_processor(blueprint, max_tiles).save_pretrained(folder)
    blueprint.preprocessing.own.write(folder)
    make_portable(folder, config.text_config)
    origin = find_origin(blueprint)
    if origin:
        copy_files(origin, folder / ORIGIN_FOLDER, ORIGIN_FILE_PATTERNS)


def _build_processor(blueprint: Blueprint, max_tiles: int) -> InternVLProcessor:
    """Return the processor that prepares text and images as training did."""
    image_settings = {
        "size": {"height": blueprint.tile_size, "width": blueprint.tile_size},
        "image_mean": list(blueprint.preprocessing.mean),
        "image_std": list(blueprint.preprocessing.std),
    }
    return InternVLProcessor(
        image_processor=GotOcr2ImageProcessor(crop_to_patches=True, max_patches=max_tiles, **image_settings),
        video_processor=InternVLVideoProcessor(**image_settings),
        tokenizer=blueprint.tokenizer,
        image_seq_length=blueprint.tokens_per_tile,
        chat_template=chat_template(blueprint.tokenizer, blueprint.chat_style),
    )
