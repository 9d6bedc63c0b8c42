"""The `export` command."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from internvl_train.config.documents import read_mapping
from internvl_train.errors import UserError
from internvl_train.io.atomic import atomic_folder
from internvl_train.model.formats.export import original
from internvl_train.model.formats.export.source import Source
from internvl_train.model.formats.layouts import VIT_PREPROCESSING
from internvl_train.model.formats.loading import commonest_dtype
from internvl_train.model.formats.pretrained import PretrainedFiles
from internvl_train.model.formats.renaming import PROJECTOR, VISION
from internvl_train.model.formats.saving import write_settings
from internvl_train.model.formats.weight_files import write_weights
from internvl_train.model.lora import TensorOf

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_PREFIXES = {"all": "", "vision": VISION, "projector": PROJECTOR}
_ORIGINAL = {"all": original.whole_tensors, "vision": original.vision_tensors, "projector": original.projector_tensors}


@dataclass(frozen=True)
class ExportResult:
    """Where an export was written."""

    folder: Path
    # Whether it is in the original layout, but has no code for `trust_remote_code` to run.
    lacks_remote_code: bool


def export(
    model: str, output: Path, layout: str, part: str, precision: str | None, base: str | None, code_from: str | None
) -> ExportResult:
    source = Source.open(model, base, _DTYPES.get(precision or ""))
    dtype, is_original = source.dtype or commonest_dtype(source.stored), layout == "original"
    code = _code_folder(code_from, source, part) if code_from else None
    if is_original and part != "projector":
        original.refuse_inexpressible(source, with_llm=part == "all")
    convert: Callable[[Source, TensorOf], original.Named]
    convert = _ORIGINAL[part] if is_original else partial(_as_they_are, prefix=_PREFIXES[part])
    specs = {name: (tuple(empty.shape), empty.dtype) for name, empty in convert(source, source.empty)}

    with atomic_folder(output) as draft:
        tensors = (_in_range(name, tensor, specs[name][1]) for name, tensor in convert(source, source.read))
        write_weights(draft, specs, tensors)
        if is_original and part != "projector":
            write = original.write_settings if part == "all" else original.write_vit_settings
            write(source, str(dtype).removeprefix("torch."), code, draft)
        elif part == "all":
            write_settings(source.vlm, dtype, source.blueprint, source.max_tiles, draft)
        elif part == "vision":
            _write_vit_settings(source, dtype, draft)
    needs_code = is_original and part != "projector"
    return ExportResult(output, lacks_remote_code=needs_code and "auto_map" not in read_mapping(output / "config.json"))


def _as_they_are(source: Source, read: TensorOf, prefix: str) -> original.Named:
    return ((name.removeprefix(prefix), read(name)) for name in source.stored if name.startswith(prefix))


def _in_range(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.float16 != tensor.dtype and tensor.abs().max() > torch.finfo(dtype).max:
        raise UserError(f"--precision: {name} has values that fp16 cannot hold. Use bf16.")
    return tensor


def _code_folder(name: str, source: Source, part: str) -> Path:
    model, kind = PretrainedFiles(name), original.llm_type(source)
    if "auto_map" not in model.config or not (files := list(model.folder.glob("*.py"))):
        raise UserError(f"--code-from: {name} has no code. Name a released model in the original layout.")
    # Each release's code knows only some LLMs.
    if part == "all" and not any(f"{kind}forcausallm".encode() in file.read_bytes().lower() for file in files):
        raise UserError(f"--code-from: the code of {name} does not know a `{kind}` LLM. Name a release that has one.")
    return model.folder


def _write_vit_settings(source: Source, dtype: torch.dtype, folder: Path) -> None:
    config, pixels = copy.deepcopy(source.vlm.config.vision_config), source.blueprint.preprocessing
    config.architectures, config.dtype = ["InternVLVisionModel"], dtype
    config.save_pretrained(folder)
    settings: dict[str, object] = {
        "image_processor_type": "GotOcr2ImageProcessor",
        "image_mean": pixels.mean,
        "image_std": pixels.std,
    }
    settings |= {"size": dict.fromkeys(("height", "width"), source.blueprint.tile_size)}
    (folder / VIT_PREPROCESSING).write_text(json.dumps(settings, indent=2))
