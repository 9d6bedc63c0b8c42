"""This keeps fp32 sums of gradients that arrive in any precision, and sums them over the ranks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from internvl_train.train.engines.fixed_order import FixedOrder

# A sum of this many elements is sent by itself, while the backward pass goes on. Smaller ones go together at its end.
_LARGE_NUMEL = 2**20


def _is_large(tensor: Tensor) -> bool:
    return tensor.numel() >= _LARGE_NUMEL


class GradientSums:
    """This adds each gradient to its sum as it arrives, and then frees it.

    A parameter's sum is also its `main_grad`, which our linear layers add to inside their matrix product.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.sums = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in parameters]
        self._parameters = parameters
        # A hook on the node runs even if a product has done the adding. A node lives only while something holds it.
        self._nodes = [get_gradient_edge(parameter).node for parameter in parameters]
        self._hooks = []
        for index, parameter in enumerate(parameters):
            vars(parameter)["main_grad"] = self.sums[index]
            self._hooks.append(self._nodes[index].register_hook(partial(self._on_gradient, index)))
        self._is_reducing = False
        self._order = FixedOrder(index for index, gradient_sum in enumerate(self.sums) if _is_large(gradient_sum))
        self._all_reduces: list[Any] = []

    def _on_gradient(self, index: int, *_: Any) -> None:
        parameter = self._parameters[index]
        if parameter.grad is not None:
            self.sums[index].add_(parameter.grad)
            parameter.grad = None
        if self._is_reducing and _is_large(parameter):
            self._order.arrive(index, partial(self._start_all_reduce, index))

    def _start_all_reduce(self, index: int) -> None:
        self._all_reduces.append(dist.all_reduce(self.sums[index], async_op=True))

    def start_reducing(self) -> None:
        """Send each large sum as soon as it is complete. Call this before the step's last backward pass."""
        self._is_reducing = True

    def finish_reducing(self) -> None:
        """Send the rest after the step's last backward pass, and wait until every sum covers all ranks."""
        self._is_reducing = False
        self._order.finish(if_missing=self._start_all_reduce)
        small_sums = [gradient_sum.view(-1) for gradient_sum in self.sums if not _is_large(gradient_sum)]
        if small_sums:
            bucket = torch.cat(small_sums)
            dist.all_reduce(bucket)
            torch._foreach_copy_(small_sums, bucket.split([len(gradient_sum) for gradient_sum in small_sums]))
        while self._all_reduces:
            self._all_reduces.pop().wait()

    def zero(self) -> None:
        torch._foreach_zero_(self.sums)

    def close(self) -> None:
        """Remove the hooks. They hold this object, in a cycle that Python's collector cannot see."""
        for hook in self._hooks:
            hook.remove()
