"""Writes safetensors one tensor at a time. The library would want all of a file's tensors in memory at once."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

BYTES_PER_FILE = 5 * 10**9
_DTYPE_NAMES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}

# By name, the shape and the precision that is written.
Specs = Mapping[str, tuple[tuple[int, ...], torch.dtype]]


def _bytes_of(specs: Specs) -> dict[str, int]:
    return {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in specs.items()}


def write_file(path: Path, specs: Specs, tensors: Iterator[Tensor]) -> None:
    """`tensors` follows the order of `specs`."""
    header, end = {}, 0
    for name, size in _bytes_of(specs).items():
        header[name] = {
            "dtype": _DTYPE_NAMES[specs[name][1]],
            "shape": specs[name][0],
            "data_offsets": [end, end + size],
        }
        end += size
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, (shape, dtype) in specs.items():
            tensor = next(tensors).detach()
            assert tensor.shape == shape, name
            file.write(tensor.to("cpu", dtype).flatten().view(torch.uint8).numpy().data)


def write_weights(folder: Path, specs: Specs, tensors: Iterator[Tensor]) -> None:
    """As `model.safetensors`, or as shards with an index."""
    sizes, shards, filled = _bytes_of(specs), list[list[str]]([[]]), 0
    for name, size in sizes.items():
        if filled and filled + size > BYTES_PER_FILE:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size

    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        files |= dict.fromkeys(names, file)
        write_file(folder / file, {name: specs[name] for name in names}, tensors)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
