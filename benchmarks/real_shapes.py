"""Models of real shapes with random weights, and samples of realistic sizes. Nothing here needs a network."""

from typing import Any, NamedTuple

import numpy as np
from transformers import AutoConfig, InternVLConfig, InternVLVisionConfig

from internvl_train.data.index.entries import ENTRY
from internvl_train.data.tables import Table

_VIT_6B = {"use_qk_norm": True, "norm_type": "rms_norm"}


def _llm(kind: str, layers: int, width: int, mlp: int, heads: int, key_heads: int, words: int, tied: bool) -> Any:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp, "vocab_size": words}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "max_position_embeddings": 32768}
    return AutoConfig.for_model(kind, tie_word_embeddings=tied, use_cache=False, **sizes)


def _model(layers: int, width: int, heads: int, tile_size: int, llm: Any, **vit: Any) -> InternVLConfig:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width, **vit}
    vision = InternVLVisionConfig(num_attention_heads=heads, image_size=tile_size, attention_bias=True, **sizes)
    return InternVLConfig(
        vision_config=vision,
        text_config=llm,
        image_token_id=0,
        image_seq_length=(tile_size // 28) ** 2,
        tie_word_embeddings=llm.tie_word_embeddings,
    )


def model_config(name: str) -> InternVLConfig:
    """`small` is DINOv2-small with SmolLM2-135M. InternLM2, in the 2B and the 8B, computes what a Llama does."""
    return {
        "toy": _model(2, 32, 2, 56, _llm("qwen2", 3, 64, 96, 4, 2, 500, False)),
        "small": _model(12, 384, 6, 112, _llm("llama", 30, 576, 1536, 9, 3, 49_161, True)),
        "1B": _model(24, 1024, 16, 448, _llm("qwen2", 24, 896, 4864, 14, 2, 151_674, False)),
        "2B": _model(24, 1024, 16, 448, _llm("llama", 24, 2048, 8192, 16, 8, 92_553, False)),
        "4B": _model(24, 1024, 16, 448, _llm("qwen2", 36, 2048, 11_008, 16, 2, 151_674, False)),
        "8B": _model(24, 1024, 16, 448, _llm("llama", 32, 4096, 14_336, 32, 8, 92_553, False)),
        "26B": _model(45, 3200, 25, 448, _llm("llama", 48, 6144, 16_384, 48, 8, 92_553, False), **_VIT_6B),
        "38B": _model(45, 3200, 25, 448, _llm("qwen2", 64, 5120, 27_648, 40, 8, 151_674, False), **_VIT_6B),
        "78B": _model(45, 3200, 25, 448, _llm("qwen2", 80, 8192, 29_568, 64, 8, 151_674, False), **_VIT_6B),
    }[name]


class _Kind(NamedTuple):
    # The odds of each tile count.
    tiles: dict[int, float]
    median_prompt: int
    median_answer: int


# Photos, documents, several images, video and text. Their lengths are assumed, not measured.
_KINDS = (
    _Kind({1: 6, 3: 2, 5: 1, 7: 6, 9: 1, 10: 1, 13: 3}, 25, 60),
    _Kind({7: 25, 13: 50, 21: 12, 25: 10, 36: 3}, 25, 120),
    _Kind(dict.fromkeys(range(6, 29), 1), 25, 120),
    _Kind(dict.fromkeys(range(8, 33), 1), 25, 100),
    _Kind({0: 1}, 120, 500),
)
# `sft` has about the token shares of InternVL 2.5's fine-tuning data.
MIXES = {"sft": (47, 12, 5.5, 20, 15.5), "caption": (85, 15, 0, 0, 0), "text_heavy": (30, 10, 3, 2, 55)}
_TEMPLATE_TOKENS = 45


def sample_sizes(mix: str, count: int, tokens_per_tile: int = 256, text_scale: float = 1) -> Table:
    random, entries = np.random.default_rng(0), np.zeros(count, ENTRY)
    kinds = random.choice(len(_KINDS), count, p=np.divide(MIXES[mix], 100))
    for number, kind in enumerate(_KINDS):
        of_kind, odds = np.flatnonzero(kinds == number), np.array(list(kind.tiles.values()))
        tiles = random.choice(list(kind.tiles), len(of_kind), p=odds / odds.sum())
        prompts = _TEMPLATE_TOKENS + random.lognormal(np.log(kind.median_prompt), 0.8, len(of_kind)).clip(4, 900)
        answers = random.lognormal(np.log(kind.median_answer), 1, len(of_kind)).clip(2, 6000)
        prompts, answers = (np.ceil(lengths * text_scale) for lengths in (prompts, answers))
        entries["tiles"][of_kind], entries["supervised"][of_kind] = tiles, answers
        entries["tokens"][of_kind] = tiles * tokens_per_tile + prompts + answers
    return entries
