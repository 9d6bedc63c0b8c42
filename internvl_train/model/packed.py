"""The training forward pass: one pack in, its weighted loss sum out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, InternVLForConditionalGeneration

from internvl_kernels import Boundaries, varlen_attention, weighted_head_loss
from internvl_kernels.head_loss import CrossEntropy, torch_cross_entropy
from internvl_train.errors import UserError
from internvl_train.model.last_layer import skip_unread_positions
from internvl_train.model.layers import has_dynamic_rope, one_layer_of_each_kind
from internvl_train.model.layouts import Preprocessing
from internvl_train.model.pixels import Normalize

_ATTENTION = "internvl_packed"


class _Samples:
    """How the rows that the layers run make up whole samples: one to one, unless the loader found shortcuts.

    No dataclass: torch 2.11 would compile a layer again for each value of its fields.
    """

    def __init__(
        self,
        boundaries: Boundaries,
        run_positions: Tensor | None = None,  # [rows]
        stand_ins: Tensor | None = None,  # [tokens]
    ) -> None:
        self.boundaries, self.run_positions, self.stand_ins = boundaries, run_positions, stand_ins

    def rows(self, of_tokens: Tensor) -> Tensor:
        return of_tokens if self.run_positions is None else of_tokens.index_select(0, self.run_positions)

    def tokens(self, of_rows: Tensor) -> Tensor:
        # In fp32, since the backward pass adds up a shared row's gradient over what may be hundreds of samples.
        return of_rows if self.stand_ins is None else of_rows.float().index_select(0, self.stand_ins)


@torch.compiler.disable  # A compiled layer would be compiled again for each pack's lengths.
def _packed_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    samples: _Samples | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    dropout: float = 0.0,
    **options: Any,
) -> tuple[Tensor, None]:
    needs = {
        "attention dropout (set attention_dropout to 0 in its config.json)": dropout > 0,
        "a soft cap on attention scores": options.get("softcap") is not None,
        "attention sinks": options.get("s_aux") is not None,
        "a mask of its own": attention_mask is not None,
    }
    for need in filter(needs.get, needs):
        raise UserError(f"The LLM's {type(module).__name__} needs {need}, which packed attention does not have.")
    if samples is None:
        raise UserError(f"The LLM does not tell its {type(module).__name__} where samples end. Use another LLM.")
    # Under autocast, rotary embeddings turn queries and keys into fp32 and leave the values in bf16.
    query, key, value = (samples.tokens(tensor[0].transpose(0, 1)).to(value.dtype) for tensor in (query, key, value))
    return samples.rows(varlen_attention(query, key, value, samples.boundaries, scaling, sliding_window))[None], None


# With no mask function registered under this name, transformers builds no mask.
AttentionInterface.register(_ATTENTION, _packed_attention)


def _llm_inputs(embeddings: Tensor, position_ids: Tensor, samples: _Samples) -> dict[str, Any]:
    return {
        "inputs_embeds": samples.rows(embeddings)[None],
        "position_ids": samples.rows(position_ids)[None],
        "use_cache": False,
        "samples": samples,
    }


class _LossHead(nn.Linear):
    """The output head. Given targets it returns their loss, so that a pack is one call of this module."""

    def __init__(self, weight: nn.Parameter, cross_entropy: CrossEntropy) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight, self._cross_entropy = weight, cross_entropy

    def forward(self, hidden: Tensor, targets: Tensor | None = None, weights: Tensor | None = None) -> Any:
        if targets is None or weights is None:
            return super().forward(hidden)
        return weighted_head_loss(hidden, self.weight, targets, weights, cross_entropy=self._cross_entropy)


class PackedModel(nn.Module):
    """Takes over `vlm`, which keeps its parameter names and can still be saved."""

    def __init__(
        self,
        vlm: InternVLForConditionalGeneration,
        preprocessing: Preprocessing,
        cross_entropy: CrossEntropy = torch_cross_entropy,
    ) -> None:
        super().__init__()
        self.vlm = vlm
        self.normalize = Normalize(preprocessing)
        vlm.lm_head = _LossHead(vlm.lm_head.weight, cross_entropy)
        vlm.model.language_model.set_attn_implementation(_ATTENTION)
        skip_unread_positions(vlm.model.language_model)
        if has_dynamic_rope(vlm.config.text_config):
            # The same within the lengths that planning allows, and it does not wait for the device.
            vlm.model.language_model.rotary_emb.rope_type = "default"

    def forward(
        self,
        lengths: Sequence[int],
        input_ids: Tensor,  # [tokens]
        position_ids: Tensor,  # [tokens], from 0 in each sample
        tiles: Tensor,  # [tiles, 3, size, size], uint8
        image_positions: Tensor,  # [tiles * tokens per tile]
        predicting_positions: Tensor,  # [supervised], each just before its target
        targets: Tensor,  # [supervised]
        weights: Tensor,  # [supervised]
        **shortcuts: Tensor,  # from `data.shortcuts`
    ) -> tuple[Tensor, Tensor]:
        """The loss, and each target's part of it."""
        embeddings = self.vlm.get_input_embeddings()(input_ids)
        if not len(tiles):
            # Engines wait for a gradient of every trained weight on every rank. This tile's is exactly zero.
            tiles = tiles.new_zeros(1, *tiles.shape[1:])
        features = self.vlm.model.get_image_features(pixel_values=self.normalize(tiles)).pooler_output.flatten(0, 1)
        embeddings = embeddings.index_copy(0, image_positions, features[: len(image_positions)].to(embeddings.dtype))
        hidden = self.hidden_states(embeddings, position_ids, lengths, predicting_positions, **shortcuts)
        loss, terms = self.vlm.lm_head(hidden, targets, weights)
        # An infinite loss can have a finite gradient. This makes it NaN, which is what engines skip a step for.
        return loss * (1 + 0 * loss.detach()), terms

    def hidden_states(
        self,
        embeddings: Tensor,
        position_ids: Tensor,
        lengths: Sequence[int],
        read_positions: Tensor | None = None,
        **shortcuts: Tensor,
    ) -> Tensor:  # [tokens, width], or [read positions, width]
        samples = _Samples(Boundaries.of(lengths, embeddings.device), **shortcuts)
        if samples.stand_ins is not None:
            read_positions = samples.stand_ins[read_positions]
        inputs = _llm_inputs(embeddings, position_ids, samples)
        hidden: Tensor = self.vlm.model.language_model(**inputs, read_positions=read_positions).last_hidden_state[0]
        return hidden if read_positions is None else hidden.index_select(0, read_positions)

    def check_isolation(self, device: torch.device, dtype: torch.dtype) -> None:
        """Proves, for this LLM and this device's kernel, that a token sees its own sample's past and nothing else."""
        llm, table = self.vlm.model.language_model, self.vlm.get_input_embeddings().weight
        embeddings = table[:8].detach().to(device, dtype, copy=True).requires_grad_()
        inputs = _llm_inputs(
            embeddings, torch.arange(4, device=device).repeat(2), _Samples(Boundaries.of([4, 4], device))
        )
        with one_layer_of_each_kind(llm):
            tensors = {name: buffer.to(device) for name, buffer in llm.named_buffers()}
            tensors |= {
                name: own.detach().to(device, dtype) for name, own in llm.named_parameters() if own is not table
            }
            hidden = torch.func.functional_call(llm, tensors, (), inputs).last_hidden_state[0]
        (gradient,) = torch.autograd.grad(hidden[6].float().abs().sum(), embeddings)
        seen = gradient.ne(0).any(dim=1).nonzero()[:, 0].tolist()
        if seen != [4, 5, 6]:
            raise UserError(
                f"With this LLM, token 6 of two packed samples of 4 depends on tokens {seen}, not on [4, 5, 6], "
                "so it cannot train on packs. Use an LLM with attention layers only, and finite weights."
            )
