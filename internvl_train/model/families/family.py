"""This is what each model family must say. `config` is always transformers' config of a whole model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from internvl_train.data.index.picture_markup import PictureMarkup
from internvl_train.data.media.tiling import Tiling
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.model.blocks.native_vision import NativeVisionEncoder
from internvl_train.model.blocks.vision import VisionEncoder
from internvl_train.model.formats.preprocessing import Preprocessing
from internvl_train.model.formats.pretrained import PretrainedFiles, Tensors

if TYPE_CHECKING:
    from internvl_train.model.blueprint import Blueprint

Vit = VisionEncoder | NativeVisionEncoder


class VitShape(NamedTuple):
    """The estimates of FLOPs and memory need this of a ViT, beside its layers' weights."""

    patches_per_tile: int
    # These are the patches and any class token.
    positions_per_tile: int
    patch_embedding_parameters: int
    # A position attends to so many, as a mean over the layers. Those that see a whole frame count as zero here.
    keys_per_position: float
    whole_frame_layers: int = 0


class Family(ABC):
    name: str
    markup: PictureMarkup
    # A whole model's tokenizer has these, and its embeddings have their rows.
    own_tokens: tuple[str, ...]
    # This names the module of transformers' model that holds the ViT's layers, and no other linear layer.
    vit_layers: str
    # Drop path, overlapping tiles, distillation and storing a frozen ViT's outputs all need tiles that run alone.
    has_separate_tiles: bool
    # Whether `export` can write the original layout, and a ViT or a projector alone.
    exports_other_layouts: bool

    @property
    @abstractmethod
    def model_class(self) -> Any:
        """Return transformers' class of a whole model."""

    # Reading a model

    @abstractmethod
    def read_config(self, files: PretrainedFiles) -> Any: ...

    @abstractmethod
    def read_preprocessing(self, files: PretrainedFiles, config: Any) -> Preprocessing: ...

    @abstractmethod
    def read_tensors(self, files: PretrainedFiles, config: Any) -> Tensors:
        """Return the tensors under the names that `model_class` gives them in memory."""

    @abstractmethod
    def extend_tokenizer(self, tokenizer: Any, users_tokens: Sequence[str]) -> tuple[Any, list[int]]:
        """Return the tokenizer to train with, and the ids of the tokens that are new in it."""

    @abstractmethod
    def set_picture_token_ids(self, config: Any, tokenizer: Any) -> None: ...

    # Turning pictures into tokens

    @abstractmethod
    def tile_size(self, config: Any) -> int:
        """Return `model.tile_size`: the side, in pixels, of the square that the limits of a config count in."""

    @abstractmethod
    def pixels_per_token(self, config: Any) -> int:
        """Return the side of the square that becomes one token."""

    @abstractmethod
    def set_tile_size(self, config: Any, size: int) -> None: ...

    @abstractmethod
    def tiling(self, config: Any, preprocessing: Preprocessing) -> Tiling: ...

    # Running a pack

    @abstractmethod
    def build_vision(
        self, vlm: Any, preprocessing: Preprocessing, drop_path: float, kernels: Kernels, fp8: bool
    ) -> tuple[Vit, nn.Module]:
        """Return the ViT and the projector of transformers' model, on our blocks."""

    @abstractmethod
    def vision_modules(self, config: Any) -> dict[str, list[str]]:
        """Name the modules of transformers' model that hold the parts `vision` and `projector`."""

    @abstractmethod
    def vit_shape(self, vlm: Any) -> VitShape: ...

    @abstractmethod
    def shorten_vit(self, config: Any, layers: int) -> None:
        """Leave the config at most so many of the ViT's layers, with one of each kind."""

    # Saving a model

    @abstractmethod
    def as_in_a_file(self, name: str, tensor: Tensor, config: Any) -> Iterator[tuple[str, Tensor]]:
        """Yield one tensor of the model as a saved model stores it."""

    @abstractmethod
    def write_config_files(
        self, config: Any, dtype: torch.dtype, blueprint: Blueprint, max_tiles: int, folder: Path
    ) -> None:
        """Write the config, the tokenizer, and a processor that prepares text and pictures as training did."""
