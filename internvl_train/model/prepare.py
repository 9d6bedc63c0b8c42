"""This module turns transformers' model into the model that a stage trains."""

from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import InternVLVisionModel, PreTrainedModel

from internvl_train.config import Config
from internvl_train.config.recipe import TrainedParts
from internvl_train.model.blocks.decoder import Decoder
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.model.blocks.linear import Linear
from internvl_train.model.blocks.transformers_decoder import TransformersDecoder
from internvl_train.model.blocks.vision import VisionEncoder
from internvl_train.model.blocks.vocabulary import Head, TokenEmbedding
from internvl_train.model.distillation import DistillationModel
from internvl_train.model.families import family_of
from internvl_train.model.formats.preprocessing import Preprocessing
from internvl_train.model.formats.tensor_names import part_of
from internvl_train.model.layers import has_dynamic_rope, has_our_blocks
from internvl_train.model.lora import add_adapters, is_adapter
from internvl_train.model.packed import ChooseRecomputed, PackedModel, RecomputedBlocks
from internvl_train.model.weight_map import WeightMap


def prepare_model(
    vlm: PreTrainedModel,
    preprocessing: Preprocessing,
    config: Config,
    kernels: Kernels,
    choose_recomputed: ChooseRecomputed = lambda _: RecomputedBlocks(),
) -> PackedModel:
    """Add adapters to `vlm`, freeze what does not train, and rebuild it from our blocks. No weight is read.

    This takes `vlm` apart. Afterwards only its config is of use, for saving.
    """
    trained = TrainedParts.of(config)
    if trained.ranks:
        add_adapters(vlm, config.train, config.seed)
    freeze_untrained(vlm, trained)
    fp8 = config.engine.precision == "fp8"
    model = build_from_blocks(vlm, preprocessing, kernels, fp8, config.train.drop_path or 0, choose_recomputed)

    # A frozen part stays in evaluation mode, without dropout or drop path.
    for part, module in {"vision": model.vision, "projector": model.projector, "llm": model.decoder}.items():
        module.train(trained.touches(part))
    return model


class TeacherVit(NamedTuple):
    """This is transformers' model of a teacher, and how it wants its pixels."""

    vit: InternVLVisionModel
    preprocessing: Preprocessing = Preprocessing()


def prepare_distillation(
    vlm: PreTrainedModel,
    preprocessing: Preprocessing,
    teacher: TeacherVit,
    config: Config,
    kernels: Kernels,
    choose_recomputed: ChooseRecomputed = lambda _: RecomputedBlocks(),
) -> DistillationModel:
    """Do what `prepare_model` does, for a stage in which only the ViT runs, beside a teacher."""
    trained = TrainedParts.of(config)
    if trained.ranks:
        add_adapters(vlm, config.train, config.seed)
    freeze_untrained(vlm, trained)

    # These two join `vlm` for a moment, so that one weight map knows all the tensors that the engine holds.
    vlm.teacher = teacher.vit.requires_grad_(False)
    widths = (vlm.config.vision_config.hidden_size, teacher.vit.config.hidden_size)
    needs_map = widths[0] != widths[1]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        vlm.feature_map = nn.Linear(*widths, bias=False) if needs_map else nn.Identity()
    weights = WeightMap(vlm)

    fp8 = config.engine.precision == "fp8"
    model = DistillationModel(
        teacher=VisionEncoder(teacher.vit, teacher.preprocessing, 0, kernels, fp8).eval(),
        teacher_tile_size=teacher.vit.config.image_size[0],
        vision=VisionEncoder(vlm.model.vision_tower, preprocessing, config.train.drop_path or 0, kernels, fp8).train(),
        feature_map=Linear([vlm.feature_map], kernels) if needs_map else nn.Identity(),
        weights=weights,
        choose_recomputed=choose_recomputed,
    )
    # The blocks have taken over the weights. transformers' modules would keep a second reference to them.
    del vlm.model, vlm.lm_head, vlm.teacher, vlm.feature_map, teacher.vit.embeddings, teacher.vit.encoder
    return model


def build_from_blocks(
    vlm: PreTrainedModel,
    preprocessing: Preprocessing,
    kernels: Kernels,
    fp8: bool = False,
    drop_path: float = 0,
    choose_recomputed: ChooseRecomputed = lambda _: RecomputedBlocks(),
) -> PackedModel:
    """Take `vlm` apart, and return the same model on our blocks."""
    weights = WeightMap(vlm)

    # The blocks compile themselves on their first pack, if `kernels` says so.
    vision, projector = family_of(vlm.config.model_type).build_vision(vlm, preprocessing, drop_path, kernels, fp8)
    decoder = _build_decoder(vlm.model.language_model, kernels, fp8)
    embeddings = vlm.get_input_embeddings()
    head = Head(vlm.lm_head.weight, kernels)
    if embeddings.weight is vlm.lm_head.weight:
        embeddings.weight = head.weight  # The head has padded its matrix, and the two must stay tied.
    if isinstance(decoder, Decoder):  # Another LLM's embeddings may do more than look up rows.
        embeddings = TokenEmbedding(embeddings)

    # Otherwise `vlm` would keep alive each parameter that an engine replaces with a shard.
    del vlm.model, vlm.lm_head
    return PackedModel(vision, projector, embeddings, decoder, head, weights, choose_recomputed)


def freeze_untrained(vlm: PreTrainedModel, trained: TrainedParts) -> None:
    """Freeze all but the adapters and the parts whose own weights train.

    A frozen ViT then builds no graph, as nothing before it trains.
    """
    for name, parameter in vlm.named_parameters():
        parameter.requires_grad_(is_adapter(name) or part_of(name) in trained.whole)


def _build_decoder(llm: Any, kernels: Kernels, fp8: bool) -> Decoder | TransformersDecoder:
    """Return the LLM's layers as our blocks if they can compute this family, and else as transformers' layers."""
    if has_dynamic_rope(llm.config):
        # Plain RoPE gives the same angles within the lengths that planning allows, and does not wait for the device.
        llm.rotary_emb.rope_type = "default"
    if has_our_blocks(llm.config):
        return Decoder(llm, kernels, fp8)
    return TransformersDecoder(llm, kernels)
