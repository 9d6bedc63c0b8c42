"""These tests check what is read from an LLM's config against what transformers' LLM does."""

import pytest
import torch
from transformers import AutoConfig, AutoModel

from internvl_train.model.layers import attention_windows

SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
WINDOW = 3
TOKENS = 8


@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        ("llama", {}, [None, None]),
        ("llama", {"sliding_window": WINDOW}, [None, None]),
        ("mistral", {"sliding_window": WINDOW}, [WINDOW, WINDOW]),
        ("mistral", {"sliding_window": None}, [None, None]),
        ("qwen2", {"sliding_window": WINDOW, "max_window_layers": 1}, [None, None]),
        ("qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}, [None, WINDOW]),
        ("qwen3", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 0}, [WINDOW, WINDOW]),
    ],
)
def test_each_layers_window_is_what_transformers_attends_to(model_type, settings, expected):
    config = AutoConfig.for_model(model_type, num_hidden_layers=2, vocab_size=TOKENS, **SHAPE, **settings)
    assert attention_windows(config) == expected

    llm = AutoModel.from_config(config, attn_implementation="eager")
    attentions = llm(torch.arange(TOKENS)[None], output_attentions=True).attentions  # [1, heads, queries, keys] each
    keys_seen_by_last_query = [scores[0, 0, -1].count_nonzero().item() for scores in attentions]
    assert keys_seen_by_last_query == [window or TOKENS for window in expected]
