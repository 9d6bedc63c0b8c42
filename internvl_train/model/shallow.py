"""A shallow model has a real one's widths and at most two layers in each part, to be traced or checked in its place."""

import copy
from typing import Any

import torch
from transformers import (
    InternVLVisionConfig,
    InternVLVisionModel,
    MistralConfig,
    PreTrainedConfig,
)

from internvl_train.config import Weighting
from internvl_train.data.loader.pack import PackFormat
from internvl_train.model.families import family_of
from internvl_train.model.formats.preprocessing import Preprocessing
from internvl_train.model.layers import attention_head_size
from internvl_train.model.prepare import TeacherVit

# The LLM's last layer does less than the others, so it takes two to have one of each.
_LAYERS = 2
# This is the usual ratio of an MLP's width to the model's, for a config that gives neither of the widths we know.
_DEFAULT_MLP_RATIO = 4


def shallow_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a copy of the config with only the last two layers of the ViT and of the LLM."""
    shallow = copy.deepcopy(config)
    family_of(config.model_type).shorten_vit(shallow, _LAYERS)
    llm = shallow.text_config
    llm.num_hidden_layers = min(_LAYERS, llm.num_hidden_layers)
    if getattr(llm, "layer_types", None):
        llm.layer_types = llm.layer_types[-_LAYERS:]
    return shallow


def with_dense_llm(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a copy of the config whose LLM runs on our blocks, with the same heads and MLP width for a token."""
    llm = config.text_config
    mlp_width = (
        getattr(llm, "moe_intermediate_size", None)
        or getattr(llm, "intermediate_size", None)
        or _DEFAULT_MLP_RATIO * llm.hidden_size
    )
    experts_per_token = getattr(llm, "num_experts_per_tok", None) or 1
    dense = copy.deepcopy(config)
    dense.text_config = MistralConfig(
        vocab_size=llm.vocab_size,
        num_hidden_layers=llm.num_hidden_layers,
        hidden_size=llm.hidden_size,
        intermediate_size=mlp_width * experts_per_token,
        num_attention_heads=llm.num_attention_heads,
        num_key_value_heads=getattr(llm, "num_key_value_heads", None) or llm.num_attention_heads,
        head_dim=attention_head_size(llm),
        sliding_window=getattr(llm, "sliding_window", None),
        tie_word_embeddings=config.tie_word_embeddings,
    )
    return dense


def random_model(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> Any:
    """Return transformers' model for this config, with random weights."""
    with device:
        return family_of(config.model_type).model_class._from_config(config, dtype=dtype, attn_implementation="sdpa")


def shallow_teacher(config: InternVLVisionConfig, device: torch.device, dtype: torch.dtype) -> TeacherVit:
    """Return two layers of a teacher, with random weights."""
    shallow = copy.deepcopy(config)
    shallow.num_hidden_layers = min(_LAYERS, shallow.num_hidden_layers)
    with device:
        return TeacherVit(InternVLVisionModel._from_config(shallow, dtype=dtype, attn_implementation="sdpa"))


def random_pack_format(
    config: PreTrainedConfig, weighting: Weighting = "square", has_pairs: bool = False
) -> PackFormat:
    """Return the format of packs for a model that has no tokenizer."""
    tile = family_of(config.model_type).tiling(config, Preprocessing())
    return PackFormat(tile, context_ids=(0,), filler_token_id=1, weighting=weighting, has_pairs=has_pairs)
