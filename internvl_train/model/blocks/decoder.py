"""The LLM, for Llama and the families that differ from it only by biases, head norms or a window."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from internvl_kernels.pointwise import pass_through, rotate, swiglu
from internvl_train.model.blocks.kernels import Kernels, fused, recomputed_if
from internvl_train.model.blocks.linear import Linear
from internvl_train.model.blocks.norms import RmsNorm, norm_like
from internvl_train.model.blocks.samples import SampleAttention
from internvl_train.model.layers import attention_windows


class DecoderBlock(nn.Module):
    """One layer of the LLM: attention, then a SwiGLU MLP, each after an RMS norm and added to the residual stream."""

    def __init__(self, layer: Any, window: int | None, kernels: Kernels, fp8: bool) -> None:
        super().__init__()
        attention = layer.self_attn
        self.kernels = kernels
        self.window = window
        self.heads = attention.config.num_attention_heads
        self.key_heads = attention.config.num_key_value_heads

        self.attention_norm = RmsNorm(layer.input_layernorm)
        self.qkv = Linear([attention.q_proj, attention.k_proj, attention.v_proj], kernels, fp8)
        self.query_norm = norm_like(getattr(attention, "q_norm", None))
        self.key_norm = norm_like(getattr(attention, "k_norm", None))
        self.projection = Linear([attention.o_proj], kernels, fp8)

        self.mlp_norm = RmsNorm(layer.post_attention_layernorm)
        self.gate_up = Linear([layer.mlp.gate_proj, layer.mlp.up_proj], kernels, fp8)
        self.down = Linear([layer.mlp.down_proj], kernels, fp8)

    def forward(
        self,
        hidden: Tensor,  # [rows, width]
        cos: Tensor,  # [rows, 1, head size / 2]
        sin: Tensor,
        samples: SampleAttention,
        read_rows: Tensor | None = None,
        recompute: bool = False,
    ) -> Tensor:
        """With `read_rows`, only those rows are returned. The others give their keys and values, and go no further."""
        return recomputed_if(recompute, self._run)(hidden, cos, sin, samples, read_rows)

    def _run(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, samples: SampleAttention, read_rows: Tensor | None
    ) -> Tensor:
        hidden, query, key, value = self._before_attention(hidden, cos, sin)
        # Attention is not compiled: it depends on the samples' lengths, and is one kernel anyway.
        attended = samples.attend(query, key, value, None, self.window, self.kernels.native).flatten(1)
        if read_rows is not None:
            hidden = hidden.index_select(0, read_rows)
            attended = attended.index_select(0, read_rows)
        return self._after_attention(hidden, attended)

    @fused
    def _before_attention(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        counts = [self.heads, self.key_heads, self.key_heads]
        query, key, value = self.qkv(self.attention_norm(hidden)).unflatten(1, (sum(counts), -1)).split(counts, dim=1)
        query = rotate(self.query_norm(query), cos, sin)
        key = rotate(self.key_norm(key), cos, sin)
        # As a view, the values would keep the unrotated queries and keys alive until the backward pass.
        return pass_through(hidden), query, key, value.contiguous()

    @fused
    def _after_attention(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + self.projection(attended)
        output: Tensor = hidden + self.down(swiglu(self.gate_up(self.mlp_norm(hidden))))
        return output


class Decoder(nn.Module):
    """The LLM between its embeddings and its head. It returns the hidden states of `read_rows` only."""

    def __init__(self, llm: Any, kernels: Kernels, fp8: bool) -> None:
        super().__init__()
        self.rotary = llm.rotary_emb
        layers = zip(llm.layers, attention_windows(llm.config), strict=True)
        self.blocks = nn.ModuleList(DecoderBlock(layer, window, kernels, fp8) for layer, window in layers)
        self.norm = RmsNorm(llm.norm)

    def forward(
        self,
        hidden: Tensor,  # [rows, width]
        position_ids: Tensor,  # [rows], or [rows, 3] under M-RoPE
        samples: SampleAttention,
        read_rows: Tensor,
        recomputed_blocks: int = 0,
        additions: Sequence[Tensor] = (),  # each [rows, width]
    ) -> Tensor:  # [read rows, width]
        """The nth of `additions` is added to the nth block's output. They are zero in the rows that are read."""
        # transformers gives each angle twice, in the precision of its first argument.
        angles = self.rotary(hidden[:0].float(), position_ids.movedim(0, -1).unsqueeze(-2))
        cos, sin = (table[0, :, None].chunk(2, dim=-1)[0].contiguous() for table in angles)
        for number, block in enumerate(self.blocks):
            is_last = number == len(self.blocks) - 1
            hidden = block(hidden, cos, sin, samples, read_rows if is_last else None, number < recomputed_blocks)
            if number < len(additions) and not is_last:
                hidden = hidden + additions[number]
        normed: Tensor = self.norm(hidden)
        return normed
