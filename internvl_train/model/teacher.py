"""A teacher is the frozen ViT that distillation learns from. This reads all of it but its weights."""

from dataclasses import dataclass

from transformers import InternVLVisionConfig

from internvl_train.model.formats import readers
from internvl_train.model.formats.preprocessing import Preprocessing, read_preprocessing
from internvl_train.model.formats.pretrained import PretrainedFiles


@dataclass(frozen=True)
class Teacher:
    files: PretrainedFiles
    config: InternVLVisionConfig
    preprocessing: Preprocessing


def read_teacher(files: PretrainedFiles, student: InternVLVisionConfig) -> Teacher:
    """Read a ViT, or that of a whole model. Its tiles get the size at which it has as many patches as the student."""
    config = readers.vision_config(files)
    patches_per_side = student.image_size[0] // student.patch_size[0]
    size = patches_per_side * config.patch_size[0]
    config.image_size = (size, size)
    # A checkpoint's config may name an attention kernel to download, which would run its code.
    config._attn_implementation = "sdpa"
    return Teacher(files, config, read_preprocessing(files))
