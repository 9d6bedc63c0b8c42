"""What a pretrained model holds, whatever its layout: a whole model, or a ViT to take."""

import re
from dataclasses import asdict, dataclass

from transformers import GotOcr2ImageProcessor, InternVLConfig, InternVLVisionConfig

from internvl_train.config.documents import read_mapping
from internvl_train.errors import UserError
from internvl_train.model.formats import original, plain_vits, timm_vits
from internvl_train.model.formats.pretrained import PretrainedFiles, Tensors
from internvl_train.model.formats.renaming import HEAD, LLM, PROJECTOR, VISION, Names, inside, rename, under

TRANSFORMERS_WHOLE = "internvl"
TRANSFORMERS_VIT = "internvl_vision"
VIT_PREPROCESSING = "preprocessor_config.json"
# What transformers calls the parts in the files that it writes.
_SAVED_NAMES: Names = {
    "^vision_tower.": "^" + VISION,
    "^multi_modal_projector.": "^" + PROJECTOR,
    "^language_model.lm_head.weight": "^" + HEAD,
    "^language_model.model.": "^" + LLM,
    "^language_model.": "^" + LLM,
}


@dataclass(frozen=True)
class Preprocessing:
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    max_tiles: int = 12


def whole_config(model: PretrainedFiles) -> InternVLConfig:
    if model.model_type == original.WHOLE_MODEL_TYPE:
        config = original.whole_config(model)
    elif model.model_type == TRANSFORMERS_WHOLE:
        config = InternVLConfig.from_dict(model.config)
    else:
        raise UserError(
            f"{model.name}: a `{model.model_type}` model, not a whole InternVL. "
            "To assemble one from parts, use model.vision and model.llm."
        )
    config.vision_config, config.vision_feature_layer = vision_config(model), -1
    return config


def whole_tensors(model: PretrainedFiles) -> Tensors:
    is_original = model.model_type == original.WHOLE_MODEL_TYPE
    return _without_unread_layers(
        model, original.whole_tensors(model) if is_original else rename(model.tensors(), _SAVED_NAMES)
    )


def _layers_read(model: PretrainedFiles) -> int | None:
    """Of a whole model's ViT, unless the projector reads its output. The layers after those are left out."""
    key = "select_layer" if model.model_type == original.WHOLE_MODEL_TYPE else "vision_feature_layer"
    if (selected := model.config.get(key, -1)) == -1:
        return None
    layers = model.config["vision_config"]["num_hidden_layers"]
    if not isinstance(selected, int) or not 0 < abs(selected) <= layers:
        raise UserError(f"{model.name}: config.json has {key}={selected!r}, which is not one of its {layers} layers.")
    return int(selected % (layers + 1))


def _without_unread_layers(model: PretrainedFiles, tensors: Tensors) -> Tensors:
    if (read := _layers_read(model)) is None:
        return tensors

    def is_read(name: str) -> bool:
        layer = re.match(re.escape(VISION) + r"encoder\.layer\.(\d+)", name)
        return int(layer[1]) < read if layer else not name.startswith(VISION + "layernorm.")

    return {name: tensor for name, tensor in tensors.items() if is_read(name)}


def vision_config(model: PretrainedFiles) -> InternVLVisionConfig:
    if model.model_type == TRANSFORMERS_VIT:
        return InternVLVisionConfig.from_dict(model.config)
    if model.model_type == original.VIT_MODEL_TYPE:
        return original.vision_config(model.config)
    if model.model_type in plain_vits.MODEL_TYPES:
        return plain_vits.vision_config(model)
    if timm_vits.is_timm(model):
        return timm_vits.vision_config(model)
    if model.model_type == original.WHOLE_MODEL_TYPE:
        config = original.vision_config_of_whole(model)
    elif model.model_type == TRANSFORMERS_WHOLE:
        config = InternVLConfig.from_dict(model.config).vision_config
    else:
        raise UserError(
            f"{model.name}: a `{model.model_type}` model cannot be the ViT. "
            "Name an InternViT, a DINOv2, a plain ViT or a whole InternVL."
        )
    if config.model_type != TRANSFORMERS_VIT:
        raise UserError(f"{model.name}: its ViT is a `{config.model_type}`, and only `{TRANSFORMERS_VIT}` reloads.")
    if read := _layers_read(model):
        config.num_hidden_layers, config.use_mean_pooling = read, True
    return config


def vision_tensors(model: PretrainedFiles) -> Tensors:
    if model.model_type == TRANSFORMERS_VIT:
        return under(VISION, model.tensors())
    if model.model_type == original.VIT_MODEL_TYPE:
        return original.vision_tensors(model.tensors())
    if model.model_type in plain_vits.MODEL_TYPES:
        return plain_vits.vision_tensors(model)
    if timm_vits.is_timm(model):
        return timm_vits.vision_tensors(model)
    if model.model_type == original.WHOLE_MODEL_TYPE:  # Its LLM may be one that we cannot read.
        return _without_unread_layers(model, original.vision_tensors(inside(original.STORED_VISION, model.tensors())))
    return under(VISION, inside(VISION, whole_tensors(model)))


def preprocessing(model: PretrainedFiles) -> Preprocessing:
    if model.model_type == original.WHOLE_MODEL_TYPE:
        return Preprocessing(max_tiles=model.config.get("max_dynamic_patch", Preprocessing.max_tiles))
    if model.model_type == TRANSFORMERS_WHOLE and any(model.folder.glob("*processor_config.json")):
        stored = GotOcr2ImageProcessor.from_pretrained(model.folder)
        return Preprocessing(tuple(stored.image_mean), tuple(stored.image_std), stored.max_patches)
    if timm_vits.is_timm(model):
        stored = asdict(Preprocessing()) | model.config["pretrained_cfg"]
        return Preprocessing(tuple(stored["mean"]), tuple(stored["std"]))
    if model.model_type in ("vit", TRANSFORMERS_VIT):
        default = Preprocessing((0.5,) * 3, (0.5,) * 3) if model.model_type == "vit" else Preprocessing()
        file = model.folder / VIT_PREPROCESSING
        stored = read_mapping(file) if file.is_file() else {}
        return Preprocessing(tuple(stored.get("image_mean", default.mean)), tuple(stored.get("image_std", default.std)))
    return Preprocessing()
