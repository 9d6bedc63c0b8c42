"""This module reads how a pretrained model wants its images prepared, whatever its layout."""

from dataclasses import dataclass

from transformers import GotOcr2ImageProcessor

from internvl_train.model.formats import original_layout, readers, timm_vits
from internvl_train.model.formats.pretrained import PretrainedFiles

# A stand-alone ViT in the transformers layout keeps its pixel statistics in this file.
VIT_PREPROCESSOR_FILE = "preprocessor_config.json"


@dataclass(frozen=True)
class Preprocessing:
    """This holds a model's pixel statistics, by default ImageNet's, and its limit of tiles for an image."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    max_tiles: int = 12


_PLAIN_VIT_DEFAULTS = Preprocessing(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))


def read_preprocessing(files: PretrainedFiles) -> Preprocessing:
    """Return the settings of a whole model or a ViT, with defaults for what its files do not say."""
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
