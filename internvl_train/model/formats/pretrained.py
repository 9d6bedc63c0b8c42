"""This module finds a pretrained model's files, in a folder or on the Hugging Face hub.

Only data is read. Code is never run, and pickles are never opened.
"""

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
from internvl_train.io.paths import local_path
from internvl_train.wording import first_line

Tensors = dict[str, Tensor]

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX_FILE = "model.safetensors.index.json"
# In a model that we saved, this folder holds the files of the checkpoint that it came from. See `remote_code.py`.
ORIGIN_FOLDER = "original"

# Code is fetched only so that exports can carry it.
_SMALL_FILE_PATTERNS = ["*.json", "*.jinja", "*.py", "*merges.txt", "*tokenizer.model"]
_WEIGHT_FILE_PATTERNS = ["model*.safetensors"]
# A pattern cannot say "every folder but `ORIGIN_FOLDER`", so these match all folders that do not start with "or".
_IGNORED_FOLDER_PATTERNS = ["[!o]*/*", "o[!r]*/*"]
_FINGERPRINT_ELEMENTS_PER_TENSOR = 256
_EMBEDDINGS_ENDINGS = ("embed_tokens.weight", "tok_embeddings.weight")


def read_tensors(file: Path) -> Tensors:
    """Return the tensors of one safetensors file, memory-mapped."""
    try:
        return load_file(file)
    except SafetensorError as error:
        raise UserError(f"{file}: damaged ({error}). Download or copy it again.") from None


class PretrainedFiles:
    """These are the files of the model that a folder or a hub name stands for. Weights are fetched on first use."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = self._fetch(_SMALL_FILE_PATTERNS)
        if not (self.folder / "config.json").is_file():
            raise self._missing_config_error()
        self.config: dict[str, Any] = read_mapping(self.folder / "config.json")
        # timm's configs have only an `architecture`.
        self.model_type: str = self.config.get("model_type") or self.config.get("architecture", "")

    def _missing_config_error(self) -> UserError:
        if (self.folder / "adapter_config.json").is_file():
            return UserError(
                f"{self.name}: is a LoRA adapter. Name a local folder that a run wrote, or merge it with peft."
            )
        return UserError(f"{self.name}: has no config.json. Name the folder of a model or a run, or a hub name.")

    def _fetch(self, patterns: list[str]) -> Path:
        """Return the model's folder. For a hub name, first download the files that match the patterns."""
        local = local_path(self.name)
        if local.is_dir():
            return local
        try:
            return Path(snapshot_download(self.name, allow_patterns=patterns, ignore_patterns=_IGNORED_FOLDER_PATTERNS))
        except HFValidationError:
            raise UserError(f"{local.absolute()}: no such model folder. Check the path.") from None
        except OSError as error:
            raise UserError(
                f"{self.name}: not a folder here, and the Hugging Face hub did not serve it "
                f"({first_line(error)}). Check the name, the network and `hf auth login`."
            ) from None

    def read_optional_json(self, file_name: str) -> dict[str, Any]:
        """Return the content of one of the model's JSON files, or an empty mapping if it has no such file."""
        file = self.folder / file_name
        return read_mapping(file) if file.is_file() else {}

    @cached_property
    def _weight_file_names(self) -> list[str]:
        index = self.folder / WEIGHTS_INDEX_FILE
        return sorted(set(read_mapping(index)["weight_map"].values())) if index.is_file() else [WEIGHTS_FILE]

    @property
    def _is_downloaded(self) -> bool:
        return all((self.folder / name).is_file() for name in self._weight_file_names)

    @cached_property
    def weight_files(self) -> list[Path]:
        """Return the safetensors files. They are downloaded only here, so that planning needs none."""
        folder = self.folder
        names = self._weight_file_names
        if not self._is_downloaded:
            # The bars are on only here, or the hub would draw them for files that it already has.
            if sys.stderr.isatty():
                enable_progress_bars()
            folder = self._fetch(_SMALL_FILE_PATTERNS + _WEIGHT_FILE_PATTERNS)
            disable_progress_bars()
        for name in names:
            if not (folder / name).is_file():
                raise UserError(
                    f"{self.name}: has no {name}. Finish the download, or convert the weights to safetensors: "
                    "pickled ones (.bin, .pt) can run code and are never opened."
                )
        return [folder / name for name in names]

    def tensors(self) -> Tensors:
        """Return all tensors, memory-mapped, under their stored names."""
        return {name: tensor for file in self.weight_files for name, tensor in read_tensors(file).items()}

    def embeddings_if_downloaded(self) -> Tensor | None:
        """Return the LLM's input embeddings, unless that takes a download, which planning never starts."""
        tensors = self.tensors() if self._is_downloaded else {}
        return next((tensor for name, tensor in tensors.items() if name.endswith(_EMBEDDINGS_ENDINGS)), None)

    def fingerprint(self) -> str:
        """Return a checksum of the start of every tensor, which tells models apart without reading hundreds of GB."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors().items()):
            first_elements = tensor.flatten()[:_FINGERPRINT_ELEMENTS_PER_TENSOR]
            digest.update(f"{name}{list(tensor.shape)}".encode())
            digest.update(first_elements.view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()
