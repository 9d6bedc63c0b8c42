"""Makes a loaded model into the one that a stage trains."""

import os
import shutil

import torch
from transformers import InternVLForConditionalGeneration

from internvl_kernels.head_loss import CrossEntropy, torch_cross_entropy
from internvl_train.errors import UserError
from internvl_train.model.layouts import Preprocessing
from internvl_train.model.lora import add_adapters
from internvl_train.model.packed import PackedModel
from internvl_train.model.trainable import prepare_layers, train_only
from internvl_train.train.footprint import Footprint


def build_model(
    vlm: InternVLForConditionalGeneration, preprocessing: Preprocessing, footprint: Footprint, device: torch.device
) -> PackedModel:
    """For an engine to take over."""
    config, layout = footprint.config, footprint.layout
    cross_entropy: CrossEntropy = torch_cross_entropy
    if config.engine.triton_loss and device.type == "cuda":
        from internvl_kernels.cross_entropy import triton_cross_entropy as cross_entropy
    if footprint.trained.ranks:
        add_adapters(vlm, config.train, config.seed)
    model = PackedModel(vlm, preprocessing, cross_entropy)
    train_only(vlm, footprint.trained)
    model.check_isolation(device, layout.dtype)
    if footprint.is_fused and not shutil.which(os.environ.get("CXX", "g++")):
        raise UserError("engine.compile: needs a C++ compiler. Install g++, or set engine.compile=false.")
    prepare_layers(vlm, config.train.drop_path or 0, footprint.recomputed(), footprint.is_fused)
    return model
