"""Any other LLM, on transformers' own layers with our packed attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from internvl_kernels.attention import SampleBoundaries
from internvl_train.errors import UserError
from internvl_train.model.blocks.kernels import Kernels, recomputed_if
from internvl_train.model.blocks.samples import PackedSamples, SampleAttention
from internvl_train.model.layers import one_layer_of_each_kind

_ATTENTION = "internvl_packed"


def _packed_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, rows, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    samples: SampleAttention | None = None,
    native: bool = False,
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
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    return samples.attend(query, key, value, scaling, sliding_window, native)[None], None


# With no mask function registered under this name, transformers builds no mask.
AttentionInterface.register(_ATTENTION, _packed_attention)


class TransformersBlock(nn.Module):
    """Lets one of transformers' layers be recomputed. Its own switch has no count, and skips a frozen LLM."""

    def __init__(self, layer: nn.Module, number: int) -> None:
        super().__init__()
        self.layer = layer
        self.number = number

    def __getattr__(self, name: str) -> Any:
        """Some models read attributes of their layers, such as the kind of attention."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("layer"), name)

    def forward(self, *arguments: Any, recomputed_blocks: int = 0, **options: Any) -> Any:
        return recomputed_if(self.number < recomputed_blocks, self.layer)(*arguments, **options)


class TransformersDecoder(nn.Module):
    """It takes the same arguments as `Decoder`."""

    def __init__(self, llm: Any, kernels: Kernels) -> None:
        super().__init__()
        llm.set_attn_implementation(_ATTENTION)
        self.native = kernels.native
        self.llm = llm
        # A plain list, as the LLM holds them already.
        self.blocks: list[nn.Module] = []
        for stack in llm.children():
            for place, layer in enumerate(stack if isinstance(stack, nn.ModuleList) else []):
                if isinstance(layer, GradientCheckpointingLayer):
                    stack[place] = TransformersBlock(layer, len(self.blocks))
                    self.blocks.append(stack[place])

    def forward(
        self,
        hidden: Tensor,
        position_ids: Tensor,
        samples: SampleAttention,
        read_rows: Tensor,
        recomputed_blocks: int = 0,
        additions: Sequence[Tensor] = (),
    ) -> Tensor:
        assert not additions, "A family whose ViT feeds several layers must run on our blocks."
        output = self.llm(
            inputs_embeds=hidden[None],
            position_ids=position_ids[None],
            use_cache=False,
            samples=samples,
            native=self.native,
            recomputed_blocks=recomputed_blocks,
        )
        last_hidden_state: Tensor = output.last_hidden_state
        return last_hidden_state.squeeze(0).index_select(0, read_rows)


def check_isolation(llm: Any) -> None:
    """Prove that in this LLM a token sees its own sample's past, and nothing else."""
    llm.set_attn_implementation(_ATTENTION)
    table = llm.get_input_embeddings().weight
    embeddings = table[:8].detach().clone().requires_grad_()
    inputs = {
        "inputs_embeds": embeddings[None],
        "position_ids": torch.arange(4).repeat(2)[None],
        "use_cache": False,
        "samples": PackedSamples(SampleBoundaries((4, 4), torch.tensor([0, 4, 8], dtype=torch.int32))),
    }
    with one_layer_of_each_kind(llm):
        # A checkpoint may store its tensors in several precisions.
        weights = {name: one.detach().to(table.dtype) for name, one in llm.named_parameters() if one is not table}
        hidden = torch.func.functional_call(llm, weights, (), inputs).last_hidden_state[0]
    (gradient,) = torch.autograd.grad(hidden[6].float().abs().sum(), embeddings)
    seen = gradient.ne(0).any(dim=1).nonzero()[:, 0].tolist()
    if seen != [4, 5, 6]:
        raise UserError(
            f"With this LLM, token 6 of two packed samples of 4 depends on tokens {seen}, not on [4, 5, 6], "
            "so it cannot train on packs. Use an LLM with attention layers only, and finite weights."
        )
