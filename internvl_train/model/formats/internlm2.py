"""InternLM2 is a Llama under other names, with one fused matrix for its queries, keys and values.

That matrix holds, for each key head in turn, the queries that share it, its key and its value.
"""

from typing import Any

import torch
from torch import Tensor

from internvl_train.model.formats.pretrained import Tensors
from internvl_train.model.formats.tensor_names import RenameRules, projection_names, rename_tensors

MODEL_TYPE = "internlm2"

TO_LLAMA_NAMES: RenameRules = {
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
# These are the defaults of InternLM2's config that differ from Llama's.
CONFIG_DEFAULTS = {"bias": True, "vocab_size": 103168, "pad_token_id": 0}


def llama_tensors(stored: Tensors, config: Any) -> Tensors:
    """Return InternLM2's tensors as those of the Llama that it equals."""
    key_heads = config.num_key_value_heads
    queries_per_key = config.num_attention_heads // key_heads
    group_sizes = [queries_per_key, 1, 1]
    heads_per_group = sum(group_sizes)

    tensors: Tensors = {}
    for name, tensor in rename_tensors(stored, TO_LLAMA_NAMES).items():
        # A misshapen matrix is passed on unsplit, for the loader to report.
        if ".qkv." not in name or len(tensor) % (key_heads * heads_per_group) != 0:
            tensors[name] = tensor
            continue
        groups = tensor.unflatten(0, (key_heads, heads_per_group, -1))  # [key heads, heads per group, head size, ...]
        for projection_name, projection in zip(projection_names(name), groups.split(group_sizes, dim=1), strict=True):
            tensors[projection_name] = projection.flatten(0, 2)
    return tensors


def fuse_qkv(projections: list[Tensor], config: Any) -> Tensor:
    """Return InternLM2's fused matrix, given a Llama's query, key and value projections."""
    by_key_head = [projection.unflatten(0, (config.num_key_value_heads, -1)) for projection in projections]
    return torch.cat(by_key_head, dim=1).flatten(0, 1)
