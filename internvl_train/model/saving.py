"""Writes a model folder that stock transformers loads with its processor, without any code of ours."""

import copy
import json
import math
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import (
    GotOcr2ImageProcessor,
    InternVLForConditionalGeneration,
    InternVLProcessor,
    InternVLVideoProcessor,
)

from internvl_train.folders import atomic_folder
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.tokenizer import chat_template

BYTES_PER_FILE = 5 * 10**9
_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16"}

Shapes = dict[str, tuple[int, ...]]


def stored_shapes(model: InternVLForConditionalGeneration) -> Shapes:
    """What a saved model holds: every parameter and persistent buffer, a tied one once."""
    distinct = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if name in distinct}


def tensor_named(model: nn.Module, name: str) -> Tensor:
    tensor: Tensor = attrgetter(name)(model)
    return tensor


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
    config = copy.deepcopy(model.config)
    config.architectures = [InternVLForConditionalGeneration.__name__]
    config.dtype = config.text_config.dtype = config.vision_config.dtype = dtype
    with atomic_folder(folder) as draft:
        _write_weights(draft, shapes, tensors, dtype)
        config.save_pretrained(draft)
        model.generation_config.save_pretrained(draft)
        _processor(blueprint, max_tiles).save_pretrained(draft)


def _write_weights(folder: Path, shapes: Shapes, tensors: Iterator[Tensor], dtype: torch.dtype) -> None:
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in shapes.items()}
    headers: list[dict[str, dict[str, object]]] = [{}]
    end = 0
    for name, size in sizes.items():
        if end and end + size > BYTES_PER_FILE:
            headers.append({})
            end = 0
        headers[-1][name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shapes[name], "data_offsets": [end, end + size]}
        end += size

    files: dict[str, str] = {}
    for number, header in enumerate(headers, 1):
        name = f"model-{number:05}-of-{len(headers):05}.safetensors" if len(headers) > 1 else "model.safetensors"
        files |= dict.fromkeys(header, name)
        # The safetensors library would want all of a file's tensors in memory at once.
        text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for key in header:
                tensor = next(tensors).detach()
                assert tensor.shape == shapes[key], key
                file.write(tensor.to("cpu", dtype).flatten().view(torch.uint8).numpy().data)
    if len(headers) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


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
