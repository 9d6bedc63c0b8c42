"""What a pretrained model holds, whatever its layout: a whole model, or a ViT to take."""

from dataclasses import dataclass

from transformers import GotOcr2ImageProcessor, InternVLConfig, InternVLVisionConfig

from internvl_train.errors import UserError
from internvl_train.model import dinov2, original
from internvl_train.model.pretrained import Pretrained, Tensors
from internvl_train.model.renaming import HEAD, LLM, PROJECTOR, VISION, rename, under

TRANSFORMERS_WHOLE = "internvl"
TRANSFORMERS_VIT = "internvl_vision"
# What transformers calls the parts in the files that it writes.
_SAVED_NAMES = {
    r"^vision_tower\.": VISION,
    r"^multi_modal_projector\.": PROJECTOR,
    r"^language_model\.lm_head\.weight$": HEAD,
    r"^language_model\.(model\.)?": LLM,
}


@dataclass(frozen=True)
class Preprocessing:
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    max_tiles: int = 12


def whole_config(model: Pretrained) -> InternVLConfig:
    if model.model_type == original.WHOLE_MODEL_TYPE:
        return original.whole_config(model)
    if model.model_type != TRANSFORMERS_WHOLE:
        raise UserError(
            f"{model.name}: a `{model.model_type}` model, not a whole InternVL. "
            "To assemble one from parts, use model.vision and model.llm."
        )
    config = InternVLConfig.from_dict(model.config)
    if (config.vision_config.model_type, config.vision_feature_layer) != (TRANSFORMERS_VIT, -1):
        raise UserError(f"{model.name}: only features from the last layer of an `{TRANSFORMERS_VIT}` are supported.")
    return config


def whole_tensors(model: Pretrained) -> Tensors:
    if model.model_type == original.WHOLE_MODEL_TYPE:
        return original.whole_tensors(model.tensors())
    return rename(model.tensors(), _SAVED_NAMES)


def vision_config(model: Pretrained) -> InternVLVisionConfig:
    if model.model_type == TRANSFORMERS_WHOLE:
        return whole_config(model).vision_config
    if model.model_type == TRANSFORMERS_VIT:
        return InternVLVisionConfig.from_dict(model.config)
    if model.model_type == original.WHOLE_MODEL_TYPE:
        return original.vision_config_of_whole(model)
    if model.model_type == original.VIT_MODEL_TYPE:
        return original.vision_config(model.config)
    if model.model_type == dinov2.MODEL_TYPE:
        return dinov2.vision_config(model)
    raise UserError(
        f"{model.name}: a `{model.model_type}` model cannot be the ViT. Name an InternViT, DINOv2 or whole InternVL."
    )


def vision_tensors(model: Pretrained) -> Tensors:
    if model.model_type == TRANSFORMERS_VIT:
        return under(VISION, model.tensors())
    if model.model_type == original.VIT_MODEL_TYPE:
        return original.vision_tensors(model.tensors())
    if model.model_type == dinov2.MODEL_TYPE:
        return dinov2.vision_tensors(model.tensors())
    return {name: tensor for name, tensor in whole_tensors(model).items() if name.startswith(VISION)}


def preprocessing(model: Pretrained) -> Preprocessing:
    if model.model_type == original.WHOLE_MODEL_TYPE:
        return Preprocessing(max_tiles=model.config.get("max_dynamic_patch", Preprocessing.max_tiles))
    if model.model_type == TRANSFORMERS_WHOLE and any(model.folder.glob("*processor_config.json")):
        stored = GotOcr2ImageProcessor.from_pretrained(model.folder)
        return Preprocessing(tuple(stored.image_mean), tuple(stored.image_std), stored.max_patches)
    return Preprocessing()
