"""Matrix products in FP8 (e4m3), with a scale for each row of both factors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
# A row of zeros must not get a scale of zero.
_SMALLEST_MAXIMUM = 1e-30
# Smaller matrices are never quantized.
_SMALLEST_WEIGHT = 2**19
# Measured on an H100: blocks 896 and 1,024 wide lose as much to quantizing as their products gain.
NARROWEST_ON_A_GPU = 2048


class Quantized(NamedTuple):
    values: Tensor  # [rows, columns], e4m3
    scales: Tensor  # [rows, 1], fp32


def suits_fp8(weight: Tensor) -> bool:
    """Say whether products with this matrix should run in FP8. The kernel takes only multiples of 16.

    A CPU gains nothing at any size. It emulates narrow matrices too, so that a small model can show FP8's effect.
    """
    if torch.cuda.is_available() and min(weight.shape) < NARROWEST_ON_A_GPU:
        return False
    return weight.numel() >= _SMALLEST_WEIGHT and all(size % 16 == 0 for size in weight.shape)


def quantize_rows(matrix: Tensor) -> Quantized:
    scales = matrix.abs().amax(dim=1, keepdim=True).float().clamp(min=_SMALLEST_MAXIMUM) / _LARGEST
    return Quantized((matrix / scales).to(torch.float8_e4m3fn).contiguous(), scales)


def fp8_product(rows: Tensor, weight: Quantized, bias: Tensor | None, native: bool, is_forward: bool) -> Tensor:
    """Return `rows @ weight.T + bias` in the precision of `rows`, which is quantized first."""
    values, scales = quantize_rows(rows)
    if native and len(rows):
        # Fast accumulation saves a seventh of the time, and keeps fewer bits of the sum. Gradients keep them all.
        return torch._scaled_mm(
            values, weight.values.T, scales, weight.scales.T, bias, out_dtype=rows.dtype, use_fast_accum=is_forward
        )
    # bf16 holds every FP8 value exactly.
    product = (values.to(rows.dtype) @ weight.values.to(rows.dtype).T) * scales * weight.scales.T
    return (product if bias is None else product + bias).to(rows.dtype)


def frozen_fp8_linear(
    rows: Tensor, weight: Quantized, transposed: Quantized, bias: Tensor | None, native: bool
) -> Tensor:
    """Apply a frozen linear layer that was quantized ahead: as it is, and transposed for the backward pass."""
    output: Tensor = _FrozenLinear.apply(rows, *weight, *transposed, bias, native)
    return output


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        values: Tensor,
        scales: Tensor,
        transposed_values: Tensor,
        transposed_scales: Tensor,
        bias: Tensor | None,
        native: bool,
    ) -> Tensor:
        ctx.save_for_backward(transposed_values, transposed_scales)
        ctx.native = native
        return fp8_product(rows, Quantized(values, scales), bias, native, is_forward=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows_gradient = fp8_product(gradient, Quantized(*ctx.saved_tensors), None, ctx.native, is_forward=False)
        return rows_gradient, None, None, None, None, None, None
