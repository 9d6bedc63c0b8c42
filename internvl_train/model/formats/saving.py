"""This module writes a model folder that stock transformers loads with its processor, without any code of ours."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from internvl_train.io.atomic import atomic_folder
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.formats.pretrained import ORIGIN_FOLDER
from internvl_train.model.formats.remote_code import ORIGIN_FILE_PATTERNS, copy_files, find_origin
from internvl_train.model.formats.safetensors_writer import TensorSpec, write_weights
from internvl_train.model.weight_map import Shapes


def save_model(
    model: PreTrainedModel,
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
            yield from blueprint.family.as_in_a_file(name, tensor, model.config)

    without_data = (torch.empty(shape, device="meta") for shape in shapes.values())
    specs = {name: TensorSpec(tuple(tensor.shape), dtype) for name, tensor in file_tensors(without_data)}
    with atomic_folder(folder) as draft:
        write_weights(draft, specs, (tensor for _, tensor in file_tensors(tensors)))
        write_config_files(model, dtype, blueprint, max_tiles, draft)


def write_config_files(
    model: PreTrainedModel, dtype: torch.dtype, blueprint: Blueprint, max_tiles: int, folder: Path
) -> None:
    """Write all of a model's folder but its weights: configs, tokenizer, processor and the files of its origin."""
    blueprint.family.write_config_files(model.config, dtype, blueprint, max_tiles, folder)
    model.generation_config.save_pretrained(folder)
    blueprint.preprocessing.own.write(folder)
    origin = find_origin(blueprint)
    if origin:
        copy_files(origin, folder / ORIGIN_FOLDER, ORIGIN_FILE_PATTERNS)
