"""fp32 sums of gradients that arrive in any precision, and their reduction over ranks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge

from internvl_train.train.engines.fixed_order import FixedOrder

# A sum of this many elements is sent by itself, while the backward pass goes on. Smaller ones go together at its end.
_LARGE = 2**20


class GradientSums:
    """Each gradient is added to its sum as it arrives, and is then freed.

    A parameter's sum is also its `main_grad`, which our linear layers add to inside their matrix product.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.sums = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in parameters]
        # A hook on the node runs even if a product has done the adding. A node lives only while something holds it.
        self._nodes = [get_gradient_edge(parameter).node for parameter in parameters]
        self._parameters = parameters
        self._hooks = []
        for number, parameter in enumerate(parameters):
            vars(parameter)["main_grad"] = self.sums[number]
            self._hooks.append(self._nodes[number].register_hook(partial(self._take_gradient, number)))
        self._is_reducing = False
        self._order = FixedOrder(number for number, total in enumerate(self.sums) if total.numel() >= _LARGE)
        self._sending: list[Any] = []

    def _take_gradient(self, number: int, *_: Any) -> None:
        parameter = self._parameters[number]
        if parameter.grad is not None:
            self.sums[number].add_(parameter.grad)
            parameter.grad = None
        if self._is_reducing and parameter.numel() >= _LARGE:
            self._order.arrive(number, partial(self._send, number))

    def _send(self, number: int) -> None:
        self._sending.append(dist.all_reduce(self.sums[number], async_op=True))

    def start_reducing(self) -> None:
        """Call it before the step's last backward pass, and `finish_reducing` after that."""
        self._is_reducing = True

    def finish_reducing(self) -> None:
        """Every sum then covers all ranks."""
        self._is_reducing = False
        self._order.finish(if_missing=self._send)
        if small := [total.view(-1) for total in self.sums if total.numel() < _LARGE]:
            joined = torch.cat(small)
            dist.all_reduce(joined)
            torch._foreach_copy_(small, joined.split([len(total) for total in small]))
        while self._sending:
            self._sending.pop().wait()

    def zero(self) -> None:
        torch._foreach_zero_(self.sums)

    def close(self) -> None:
        """The hooks hold this object, in a cycle that Python's collector cannot see."""
        for hook in self._hooks:
            hook.remove()
