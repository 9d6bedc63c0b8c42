"""The loss reads the LLM's last layer at supervised positions alone. Elsewhere only its keys and values matter."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from internvl_train.model.layers import has_plain_layers, layers_of


def skipping_modules(llm: Any) -> list[nn.Module]:
    last = layers_of(llm)[-1]
    return [last.self_attn.q_proj, last.self_attn.o_proj, last.mlp] if has_plain_layers(llm) else []


def skip_unread_positions(llm: nn.Module) -> None:
    """The LLM then takes `read_positions`, and its output is meaningless at all others."""
    if modules := skipping_modules(llm):
        last = layers_of(llm)[-1]
        last.forward = _Skipping(last.forward, modules)


class _Skipping:
    """Takes the positions anew in each call, so that a recomputation has those of its own pack."""

    def __init__(self, forward: Callable[..., Tensor], modules: list[nn.Module]) -> None:
        self._forward, self._tokens = forward, 0
        self._positions: Tensor | None = None
        for module in modules:
            module.register_forward_pre_hook(self._gather)
            module.register_forward_hook(self._scatter)

    def __call__(self, *arguments: Any, read_positions: Tensor | None = None, **options: Any) -> Tensor:
        self._positions = read_positions
        return self._forward(*arguments, **options)

    def _gather(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:  # [1, tokens, width]
        self._tokens = inputs[0].shape[1]
        return inputs[0] if self._positions is None else inputs[0].index_select(1, self._positions)

    def _scatter(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        if self._positions is None:
            return output
        # The backward pass of `index_copy` would keep `output` alive.
        whole = output.new_zeros(self._tokens, output.shape[2]).index_put_((self._positions,), output[0])
        return whole[None]
