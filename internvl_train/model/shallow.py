"""A model with a real one's widths and at most two layers in each part, to trace or to check in its place."""

import copy
from typing import Any

import torch
from transformers import InternVLConfig, InternVLForConditionalGeneration, MistralConfig

from internvl_train.config import LossAverage
from internvl_train.data.loader.pack import PackFormat
from internvl_train.data.media.tile_grids import TileShape

# The LLM's last layer does less than the others, so it takes two to have one of each.
_LAYERS = 2


def shallow_config(config: InternVLConfig) -> InternVLConfig:
    shallow = copy.deepcopy(config)
    for part in (shallow.vision_config, shallow.text_config):
        part.num_hidden_layers = min(_LAYERS, part.num_hidden_layers)
        if getattr(part, "layer_types", None):
            part.layer_types = part.layer_types[-_LAYERS:]
    return shallow


def with_dense_llm(config: InternVLConfig) -> InternVLConfig:
    """Put an LLM that runs on our blocks in place of another, with its heads and the MLP width that a token uses."""
    llm = config.text_config
    heads = llm.num_attention_heads
    mlp_width = getattr(llm, "moe_intermediate_size", None) or getattr(llm, "intermediate_size", None)
    dense = copy.deepcopy(config)
    dense.text_config = MistralConfig(
        vocab_size=llm.vocab_size,
        num_hidden_layers=llm.num_hidden_layers,
        hidden_size=llm.hidden_size,
        intermediate_size=(mlp_width or 4 * llm.hidden_size) * (getattr(llm, "num_experts_per_tok", None) or 1),
        num_attention_heads=heads,
        num_key_value_heads=getattr(llm, "num_key_value_heads", None) or heads,
        head_dim=getattr(llm, "head_dim", None) or llm.hidden_size // heads,
        sliding_window=getattr(llm, "sliding_window", None),
        tie_word_embeddings=config.tie_word_embeddings,
    )
    return dense


def random_model(config: InternVLConfig, device: torch.device, dtype: torch.dtype) -> Any:
    with device:
        return InternVLForConditionalGeneration._from_config(config, dtype=dtype, attn_implementation="sdpa")


def random_pack_format(config: InternVLConfig, loss_average: LossAverage = "square") -> PackFormat:
    """Return the format of packs for a model that has no tokenizer. Token 0 stands for an image."""
    return PackFormat(TileShape(config.vision_config.image_size[0], config.image_seq_length), 0, 1, loss_average)
