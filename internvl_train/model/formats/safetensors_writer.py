"""This module writes safetensors one tensor at a time. The library would want a file's tensors in memory at once."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from internvl_train.model.formats.pretrained import WEIGHTS_FILE, WEIGHTS_INDEX_FILE

BYTES_PER_FILE = 5 * 10**9

# A file is the header's length, the header (JSON, padded with spaces to the alignment), and the tensors' bytes.
_HEADER_LENGTH_BYTES = 8
_HEADER_ALIGNMENT = 8
_DTYPE_NAMES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


class TensorSpec(NamedTuple):
    """This holds a tensor's shape, and the precision that it is written in. The header needs both in advance."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_file(path: Path, specs: Mapping[str, TensorSpec], tensors: Iterator[Tensor]) -> None:
    """Write one safetensors file, taking the next of `tensors` for each of `specs` in turn."""
    header = _encode_header(specs)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(_HEADER_LENGTH_BYTES, "little") + header)
        for name, spec in specs.items():
            tensor = next(tensors).detach()
            assert tensor.shape == spec.shape, name
            file.write(tensor.to("cpu", spec.dtype).flatten().view(torch.uint8).numpy().data)


def _encode_header(specs: Mapping[str, TensorSpec]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, spec in specs.items():
        header[name] = {
            "dtype": _DTYPE_NAMES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": [offset, offset + spec.nbytes],
        }
        offset += spec.nbytes
    encoded = json.dumps(header).encode()
    padding = -len(encoded) % _HEADER_ALIGNMENT
    return encoded + b" " * padding


def write_weights(folder: Path, specs: Mapping[str, TensorSpec], tensors: Iterator[Tensor]) -> None:
    """Write a model's weights as transformers does: as one file or, if they are large, as several with an index."""
    shards = _split_into_shards(specs)
    if len(shards) == 1:
        write_file(folder / WEIGHTS_FILE, specs, tensors)
        return

    file_names: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_file(folder / file_name, shard, tensors)
        file_names |= dict.fromkeys(shard, file_name)
    total_bytes = sum(spec.nbytes for spec in specs.values())
    index = {"metadata": {"total_size": total_bytes}, "weight_map": file_names}
    (folder / WEIGHTS_INDEX_FILE).write_text(json.dumps(index, indent=2))


def _split_into_shards(specs: Mapping[str, TensorSpec]) -> list[dict[str, TensorSpec]]:
    """Group the tensors, in order, into files of at most `BYTES_PER_FILE`. A larger tensor has a file to itself."""
    shards: list[dict[str, TensorSpec]] = [{}]
    shard_bytes = 0
    for name, spec in specs.items():
        if shard_bytes > 0 and shard_bytes + spec.nbytes > BYTES_PER_FILE:
            shards.append({})
            shard_bytes = 0
        shards[-1][name] = spec
        shard_bytes += spec.nbytes
    return shards
