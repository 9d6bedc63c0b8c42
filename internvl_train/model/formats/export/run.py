"""This module carries out the `export` command."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from internvl_train.config.documents import read_mapping
from internvl_train.errors import UserError
from internvl_train.io.atomic import atomic_folder
from internvl_train.model.formats.export import original_config_writer, original_tensor_writer
from internvl_train.model.formats.export.exported_model import ExportedModel, NamedTensors, ReadTensor
from internvl_train.model.formats.loading import commonest_dtype
from internvl_train.model.formats.preprocessing import VIT_PREPROCESSOR_FILE
from internvl_train.model.formats.pretrained import PretrainedFiles
from internvl_train.model.formats.safetensors_writer import TensorSpec, write_weights
from internvl_train.model.formats.saving import write_config_files
from internvl_train.model.formats.tensor_names import PROJECTOR, VISION

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The keys of these two are the values of `--part`.
_TRANSFORMERS_PREFIXES = {"vision": VISION, "projector": PROJECTOR}
_ORIGINAL_CONVERTERS = {
    "all": original_tensor_writer.whole_tensors,
    "vision": original_tensor_writer.vision_tensors,
    "projector": original_tensor_writer.projector_tensors,
}


@dataclass(frozen=True)
class ExportResult:
    """This says where an export was written."""

    folder: Path
    # This is true if it is in the original layout, but has no code for `trust_remote_code` to run.
    lacks_remote_code: bool
    # The model was trained with these, which other runtimes do not have.
    only_we_follow: tuple[str, ...] = ()


def export(
    model: str, output: Path, layout: str, part: str, precision: str | None, base: str | None, code_from: str | None
) -> ExportResult:
    """Write a model, or an adapter merged into its model, to a new folder. The arguments are the command's options."""
    exported = ExportedModel.open(model, base, _DTYPES.get(precision or ""))
    family = exported.blueprint.family
    if not family.exports_other_layouts and (layout == "original" or part != "all" or code_from):
        raise UserError(
            f"{model}: a {family.name} has one layout, and is exported whole. Remove --layout, --part and --code-from."
        )
    code_folder = _find_code_folder(code_from, exported, part) if code_from else None
    # A projector is exported as bare tensors, without a config or code.
    needs_remote_code = layout == "original" and part != "projector"
    if needs_remote_code:
        original_config_writer.refuse_inexpressible(exported, with_llm=part == "all")

    # A file's header comes before its tensors, so they are first converted without their data.
    meta_tensors = _convert_tensors(exported, exported.read_meta, layout, part)
    specs = {name: TensorSpec(tuple(tensor.shape), tensor.dtype) for name, tensor in meta_tensors}
    named_tensors = _convert_tensors(exported, exported.read, layout, part)
    tensors = (_check_fp16_range(name, tensor, specs[name].dtype) for name, tensor in named_tensors)
    with atomic_folder(output) as draft:
        write_weights(draft, specs, tensors)
        _write_other_files(exported, layout, part, code_folder, draft)

    lacks_remote_code = needs_remote_code and "auto_map" not in read_mapping(output / "config.json")
    only_we_follow = exported.blueprint.preprocessing.own.differences() if part == "all" else []
    return ExportResult(output, lacks_remote_code, tuple(only_we_follow))


def _convert_tensors(model: ExportedModel, read: ReadTensor, layout: str, part: str) -> NamedTensors:
    """Yield the part's tensors as the layout stores them."""
    if layout == "original":
        yield from _ORIGINAL_CONVERTERS[part](model, read)
        return
    for name in model.base_tensors:
        if part == "all":
            yield from model.blueprint.family.as_in_a_file(name, read(name), model.vlm.config)
        elif name.startswith(_TRANSFORMERS_PREFIXES[part]):
            yield name.removeprefix(_TRANSFORMERS_PREFIXES[part]), read(name)


def _check_fp16_range(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the tensor, or refuse it if it would overflow when it is written in `dtype`."""
    is_cast_to_fp16 = dtype == torch.float16 and tensor.dtype != torch.float16
    if is_cast_to_fp16 and tensor.abs().max() > torch.finfo(dtype).max:
        raise UserError(f"--precision: {name} has values that fp16 cannot hold. Use bf16.")
    return tensor


def _find_code_folder(code_from: str, model: ExportedModel, part: str) -> Path:
    """Return the folder of the release that `--code-from` names, or refuse one whose code cannot run the model."""
    release = PretrainedFiles(code_from)
    llm_type = model.original_llm_type()
    code_files = list(release.folder.glob("*.py"))
    if "auto_map" not in release.config or not code_files:
        raise UserError(f"--code-from: {code_from} has no code. Name a released model in the original layout.")
    # Each release's code knows only some LLMs.
    llm_class_name = f"{llm_type}forcausallm".encode()
    if part == "all" and not any(llm_class_name in file.read_bytes().lower() for file in code_files):
        raise UserError(
            f"--code-from: the code of {code_from} does not know a `{llm_type}` LLM. Name a release that has one."
        )
    return release.folder


def _write_other_files(model: ExportedModel, layout: str, part: str, code_folder: Path | None, folder: Path) -> None:
    """Write what goes beside the weights: configs, tokenizer and code. A projector has none."""
    dtype = model.dtype or commonest_dtype(model.base_tensors)
    match layout, part:
        case "original", "all":
            original_config_writer.write_whole_files(model, dtype, code_folder, folder)
            model.blueprint.preprocessing.own.write(folder)
        case "original", "vision":
            original_config_writer.write_vit_files(model, dtype, code_folder, folder)
        case _, "all":
            write_config_files(model.vlm, dtype, model.blueprint, model.max_tiles, folder)
        case _, "vision":
            _write_transformers_vit_files(model, dtype, folder)


def _write_transformers_vit_files(model: ExportedModel, dtype: torch.dtype, folder: Path) -> None:
    config = copy.deepcopy(model.vlm.config.vision_config)
    config.architectures = ["InternVLVisionModel"]
    config.dtype = dtype
    config.save_pretrained(folder)

    blueprint = model.blueprint
    preprocessor_config = {
        "image_processor_type": "GotOcr2ImageProcessor",
        "image_mean": blueprint.preprocessing.mean,
        "image_std": blueprint.preprocessing.std,
        "size": {"height": blueprint.tile_size, "width": blueprint.tile_size},
    }
    (folder / VIT_PREPROCESSOR_FILE).write_text(json.dumps(preprocessor_config, indent=2))
