"""A linear layer that can fold a layer scale into its weight, run in FP8, and add its gradient to an fp32 sum."""

from typing import Any

import torch
from torch import Tensor

from internvl_kernels.fp8 import fp8_product, quantize_rows
from internvl_kernels.products import add_product, product


def linear(
    rows: Tensor,  # [rows, in]
    weight: Tensor,  # [out, in]
    bias: Tensor | None,  # [out]
    scale: Tensor | None = None,  # [out]
    gradient_sum: Tensor | None = None,  # [out, in], fp32
    fp8: bool = False,
    native: bool = False,
) -> Tensor:  # [rows, out]
    """Return `(rows @ weight.T + bias) * scale`.

    The scale is applied to the weight, so the unscaled output is not kept for its gradient. Without a scale, the
    weight's gradient goes straight into `gradient_sum`, if there is one, and autograd gets none. FP8 covers the output
    and the gradient of `rows`.
    """
    if bias is not None and scale is not None:
        bias = bias * scale
    output: Tensor = _Linear.apply(rows, weight, bias, scale, gradient_sum, fp8, native)
    return output


def _scaled(weight: Tensor, scale: Tensor | None) -> Tensor:
    return weight if scale is None else weight * scale[:, None]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: Tensor | None,
        gradient_sum: Tensor | None,
        fp8: bool,
        native: bool,
    ) -> Tensor:
        ctx.needs_rows = weight.requires_grad or (scale is not None and scale.requires_grad)
        ctx.gradient_sum = gradient_sum
        ctx.fp8 = fp8
        ctx.native = native
        # The weight itself is saved, and no copy of it, so that a sharding engine can free it until the backward pass.
        ctx.save_for_backward(rows if ctx.needs_rows else None, weight, scale)
        scaled_weight = _scaled(weight, scale)
        if fp8:
            return fp8_product(rows, quantize_rows(scaled_weight), bias, native, is_forward=True)
        return product(rows, scaled_weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, scale = ctx.saved_tensors
        rows_gradient = weight_gradient = bias_gradient = scale_gradient = None
        if ctx.needs_input_grad[0]:
            transposed = _scaled(weight, scale).T
            if ctx.fp8:
                rows_gradient = fp8_product(gradient, quantize_rows(transposed), None, ctx.native, is_forward=False)
            else:
                rows_gradient = product(gradient, transposed)
        if ctx.needs_input_grad[2]:
            bias_gradient = gradient.sum(dim=0)
        if ctx.needs_rows and scale is None and ctx.gradient_sum is not None:
            add_product(ctx.gradient_sum, gradient.T, rows, ctx.native)
        elif ctx.needs_rows:
            weight_gradient = product(gradient.T, rows.T)
            if scale is not None:
                scale_gradient = (weight_gradient.float() * weight).sum(dim=1).to(scale.dtype)
                weight_gradient = _scaled(weight_gradient, scale)
        return rows_gradient, weight_gradient, bias_gradient, scale_gradient, None, None, None
