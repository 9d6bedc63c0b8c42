"""This module reads how a pretrained model wants its images prepared, whatever its layout."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError
from transformers import GotOcr2ImageProcessor

from internvl_train.config.field_types import Section
from internvl_train.config.source import FrameCount
from internvl_train.errors import UserError
from internvl_train.model.formats import original_layout, readers, timm_vits
from internvl_train.model.formats.pretrained import PretrainedFiles

# A stand-alone ViT in the transformers layout keeps its pixel statistics in this file.
VIT_PREPROCESSOR_FILE = "preprocessor_config.json"
# A model has this file only if it was trained on pictures that other runtimes would prepare differently.
OWN_PREPROCESSING_FILE = "internvl_train_preprocessing.json"


class OwnPreprocessing(Section):
    """This is what our commands do to pictures, and no other runtime does. It is a stored format."""

    format: Literal[1] = 1
    tile_overlap: Annotated[float, Field(ge=0, le=0.5)] = 0
    # If a video's frames are chosen by motion, these are the fewest and the most.
    frames_by_motion: tuple[FrameCount, FrameCount] | None = None

    def differences(self) -> list[str]:
        """Name what another runtime would not do."""
        is_used = {"tiles that overlap": self.tile_overlap, "frames that are chosen by motion": self.frames_by_motion}
        return [name for name, value in is_used.items() if value]

    def write(self, folder: Path) -> None:
        if self.differences():
            (folder / OWN_PREPROCESSING_FILE).write_text(self.model_dump_json(indent=2) + "\n")


@dataclass(frozen=True)
class Preprocessing:
    """This holds a model's pixel statistics, by default ImageNet's, and its limit of tiles for an image."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    max_tiles: int = 12
    # At native resolution, a smaller image is enlarged to this area.
    min_pixels: int = field(default=1, repr=False)
    own: OwnPreprocessing = field(default=OwnPreprocessing(), repr=False)


_PLAIN_VIT_DEFAULTS = Preprocessing(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))


def read_preprocessing(files: PretrainedFiles) -> Preprocessing:
    """Return the settings of a whole InternVL or a ViT, with defaults for what its files do not say."""
    return replace(_read_common_settings(files), own=read_own_preprocessing(files))


def read_own_preprocessing(files: PretrainedFiles) -> OwnPreprocessing:
    try:
        return OwnPreprocessing.model_validate(files.read_optional_json(OWN_PREPROCESSING_FILE))
    except ValidationError:
        raise UserError(f"{files.name}: cannot read its {OWN_PREPROCESSING_FILE}. Restore that, or upgrade.") from None


def _read_common_settings(files: PretrainedFiles) -> Preprocessing:
    defaults = _PLAIN_VIT_DEFAULTS if files.model_type == "vit" else Preprocessing()
    if files.model_type == original_layout.WHOLE_MODEL_TYPE:
        return Preprocessing(max_tiles=files.config.get("max_dynamic_patch", defaults.max_tiles))

    if files.model_type == readers.TRANSFORMERS_WHOLE_TYPE and any(files.folder.glob("*processor_config.json")):
        processor = GotOcr2ImageProcessor.from_pretrained(files.folder)
        return Preprocessing(
            mean=tuple(processor.image_mean), std=tuple(processor.image_std), max_tiles=processor.max_patches
        )

    if timm_vits.is_timm(files):
        stored = files.config["pretrained_cfg"]
        return Preprocessing(
            mean=tuple(stored.get("mean", Preprocessing.mean)), std=tuple(stored.get("std", Preprocessing.std))
        )

    if files.model_type in ("vit", readers.TRANSFORMERS_VIT_TYPE):
        stored = files.read_optional_json(VIT_PREPROCESSOR_FILE)
        return Preprocessing(
            mean=tuple(stored.get("image_mean", defaults.mean)), std=tuple(stored.get("image_std", defaults.std))
        )
    return defaults
