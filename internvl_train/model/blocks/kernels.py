"""Which kernels the blocks run, and the two ways to run part of a block: compiled, and recomputed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from internvl_kernels.attention import flash_attention

Function = TypeVar("Function", bound=Callable[..., Any])

COMPILE_OPTIONS = {
    # Mixed-order reductions would be chosen by the pack's size, and compiled again when that changes.
    "triton.mix_order_reduction": False,
    # Dropout then draws the same masks, compiled or not.
    "fallback_random": True,
}


@dataclass(frozen=True)
class Kernels:
    """The kernels that a stage runs. The defaults run anywhere, and no choice changes a result beyond rounding."""

    compiled: bool = False
    triton_loss: bool = False
    # torch's kernels for GPUs in bf16: flash and cuDNN attention, FP8 products, and products that add to an fp32 sum.
    native: bool = False
    # torch's name for a newer flash attention that is installed. It acts inside `attention.flash_attention`.
    flash_version: str | None = None


@contextmanager
def using_kernels(kernels: Kernels) -> Iterator[None]:
    """Wrap a stage in it, for the kernels that are chosen for the whole process."""
    try:
        with flash_attention(kernels.flash_version):
            yield
    finally:
        if kernels.compiled:
            torch.compiler.reset()  # Each stage's variants would count against one limit.


def fused(method: Function) -> Function:
    """Compile a module's method if the module's `kernels` say so, once for all modules of a kind and all pack sizes.

    The first dimension of each tensor argument may vary. Validation is short, and runs uncompiled.
    """

    @wraps(method)
    def run(module: Any, *arguments: Any) -> Any:
        if not (module.kernels.compiled and torch.is_grad_enabled()):
            return method(module, *arguments)
        # torch would compile again for a size of 0 or 1, which is what a pack without images or samples has.
        if any(len(tensor) < 2 for tensor in _tensors_in(arguments)):
            return method(module, *arguments)
        arguments = tuple(map(_hide_base, arguments))
        for tensor in _tensors_in(arguments):
            torch._dynamo.mark_dynamic(tensor, 0)
        return compiled(method)(module, *arguments)

    return cast(Function, run)


def _hide_base(value: Any) -> Any:
    """Return a view as a tensor without a base, or torch would compile once for each. Nothing here writes to it."""
    if isinstance(value, Tensor) and value._base is not None:
        return torch.ops.aten._unsafe_view(value, value.shape)
    return value


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) and value.ndim else []


@cache
def compiled(method: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(method, dynamic=False, fullgraph=True, options=dict(COMPILE_OPTIONS))


def recomputed_if(recompute: bool, function: Function) -> Function:
    """With `recompute`, the function keeps only its inputs, and runs again in the backward pass."""
    if recompute and torch.is_grad_enabled():
        return cast(Function, partial(checkpoint, function, use_reentrant=False))
    return function
