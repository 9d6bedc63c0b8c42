"""InternLM2 is a Llama under other names, with one matrix for its queries, keys and values."""

from typing import Any

import torch
from torch import Tensor

from internvl_train.model.formats.pretrained import Tensors
from internvl_train.model.formats.renaming import Names, rename

MODEL_TYPE = "internlm2"

NAMES: Names = {
    "^model.tok_embeddings.": "^model.embed_tokens.",
    "^output.": "^lm_head.",
    ".attention.wo.": ".self_attn.o_proj.",
    ".attention.wqkv.": ".self_attn.qkv.",
    ".attention_norm.": ".input_layernorm.",
    ".ffn_norm.": ".post_attention_layernorm.",
    ".feed_forward.w1.": ".mlp.gate_proj.",
    ".feed_forward.w2.": ".mlp.down_proj.",
    ".feed_forward.w3.": ".mlp.up_proj.",
}
# Where they are not Llama's.
DEFAULTS = {"bias": True, "vocab_size": 103168, "pad_token_id": 0}


def llama_tensors(stored: Tensors, config: Any) -> Tensors:
    """The matrix holds, for each key head in turn, its queries, its key and its value."""
    tensors, heads = {}, config.num_key_value_heads
    group = config.num_attention_heads // heads
    for name, tensor in rename(stored, NAMES).items():
        if ".qkv." not in name or len(tensor) % (heads * (group + 2)):  # The loader names what is misshapen.
            tensors[name] = tensor
            continue
        parts = tensor.unflatten(0, (heads, group + 2, -1)).split([group, 1, 1], dim=1)
        tensors |= {
            name.replace(".qkv.", f".{kind}_proj."): own.flatten(0, 2) for kind, own in zip("qkv", parts, strict=True)
        }
    return tensors


def joined(parts: list[Tensor], config: Any) -> Tensor:
    return torch.cat([part.unflatten(0, (config.num_key_value_heads, -1)) for part in parts], dim=1).flatten(0, 1)
