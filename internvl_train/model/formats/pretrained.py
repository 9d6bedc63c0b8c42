"""A pretrained model's files, in a folder or on the Hugging Face hub. Only data is read, never code or pickles."""

import hashlib
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import disable_progress_bars, enable_progress_bars
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from internvl_train.config.documents import read_mapping
from internvl_train.errors import UserError

Tensors = dict[str, Tensor]

# In a model that we saved, the files of the checkpoint that it came from.
ORIGIN = "original"

# Code is fetched for exports to carry.
_SMALL_FILES = ["*.json", "*.jinja", "*.py", "*merges.txt", "*tokenizer.model"]
_WEIGHT_FILES = ["model*.safetensors"]
# These patterns cannot say "but one", so this leaves the folders that start as `ORIGIN` does.
_OTHER_FOLDERS = ["[!o]*/*", "o[!r]*/*"]


def read_tensors(file: Path) -> Tensors:
    try:
        return load_file(file)
    except SafetensorError as error:
        raise UserError(f"{file}: damaged ({error}). Download or copy it again.") from None


class PretrainedFiles:
    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = self._fetch(_SMALL_FILES)
        if not (self.folder / "config.json").is_file():
            inside = sorted(map(str, [*self.folder.glob("model"), *self.folder.glob("*/model")]))
            if (self.folder / "adapter_config.json").is_file():
                raise UserError(f"{name}: is a LoRA adapter. Name the `model` folder beside it, or `export` it first.")
            hint = f"Did you mean {' or '.join(inside)}?" if inside else "Name a model's folder or its hub name."
            raise UserError(f"{name}: has no config.json. {hint}")
        self.config: dict[str, Any] = read_mapping(self.folder / "config.json")
        self.model_type: str = self.config.get("model_type") or self.config.get("architecture", "")

    def _fetch(self, patterns: list[str]) -> Path:
        local = Path(self.name).expanduser()
        if local.is_dir():
            return local
        try:
            return Path(snapshot_download(self.name, allow_patterns=patterns, ignore_patterns=_OTHER_FOLDERS))
        except HFValidationError:
            raise UserError(f"{local.absolute()}: no such model folder. Check the path.") from None
        except OSError as error:
            raise UserError(
                f"{self.name}: not a folder here, and the Hugging Face hub did not serve it "
                f"({str(error).strip().splitlines()[0]}). Check the name, the network and `hf auth login`."
            ) from None

    @cached_property
    def weight_files(self) -> list[Path]:
        """Downloads them on first use, so that planning needs none."""
        folder, index = self.folder, self.folder / "model.safetensors.index.json"
        names = set(read_mapping(index)["weight_map"].values()) if index.is_file() else {"model.safetensors"}
        if not all((folder / name).is_file() for name in names):
            if sys.stderr.isatty():
                enable_progress_bars()  # Only here, or the hub would draw its bars for files that it already has.
            folder = self._fetch(_SMALL_FILES + _WEIGHT_FILES)
            disable_progress_bars()
        for name in sorted(names):
            if not (folder / name).is_file():
                raise UserError(
                    f"{self.name}: has no {name}. Finish the download, or convert the weights to safetensors: "
                    "pickled ones (.bin, .pt) can run code and are never opened."
                )
        return [folder / name for name in sorted(names)]

    def tensors(self) -> Tensors:
        """Memory-mapped, under their stored names."""
        return {name: tensor for file in self.weight_files for name, tensor in read_tensors(file).items()}

    def fingerprint(self) -> str:
        """From the start of every tensor: enough to tell models apart without reading hundreds of gigabytes."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors().items()):
            digest.update(f"{name}{list(tensor.shape)}".encode())
            digest.update(tensor.flatten()[:256].view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()
