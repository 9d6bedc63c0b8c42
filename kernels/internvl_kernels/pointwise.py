"""The work between a block's matrix products: norms, SwiGLU, the rotary embedding and the residual stream.

Uncompiled, they keep for the backward pass only what compiled code keeps, so one memory estimate holds for both.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    if hidden.is_cuda or torch.compiler.is_compiling():
        return F.rms_norm(hidden, weight.shape, weight, eps)
    normed: Tensor = _RmsNorm.apply(hidden, weight, eps)
    return normed


class _RmsNorm(torch.autograd.Function):
    """torch has a fused kernel only on a GPU. Elsewhere it keeps two fp32 copies of the input."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        inverse_rms = (norm.square() / len(weight) + eps).rsqrt()
        ctx.save_for_backward(hidden, weight, inverse_rms)
        return (hidden * inverse_rms).mul_(weight).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, inverse_rms = ctx.saved_tensors
        normed = hidden * inverse_rms
        products = gradient * normed
        weight_gradient = products.flatten(0, -2).sum(dim=0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        # A change along the input itself is what the norm takes out again.
        along_input = products.mul_(weight).mean(dim=-1, keepdim=True)
        hidden_gradient = normed.mul_(-along_input).addcmul_(gradient, weight).mul_(inverse_rms)
        return hidden_gradient.to(hidden.dtype), weight_gradient, None


def layer_norm(hidden: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    if hidden.is_cuda or hidden.dtype == torch.float32 or torch.compiler.is_compiling():
        return F.layer_norm(hidden, weight.shape, weight, bias, eps)
    normed: Tensor = _LayerNorm.apply(hidden, weight, bias, eps)
    return normed


class _LayerNorm(torch.autograd.Function):
    """On a CPU, torch sums the weight's and the bias's gradients in bf16. Over 6,000 rows that is a third off."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        normed, mean, inverse_std = torch.native_layer_norm(hidden, weight.shape, weight.float(), bias.float(), eps)
        ctx.save_for_backward(hidden, weight, bias, mean, inverse_std)
        return normed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, mean, inverse_std = (tensor.float() for tensor in ctx.saved_tensors)
        gradients = torch.ops.aten.native_layer_norm_backward(
            gradient.float(), hidden, weight.shape, mean, inverse_std, weight, bias, ctx.needs_input_grad[:3]
        )
        return *gradients, None  # Autograd casts each to its input's precision.


def swiglu(gate_up: Tensor) -> Tensor:  # [rows, 2 * width] to [rows, width]
    if torch.compiler.is_compiling():
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up
    gated: Tensor = _Swiglu.apply(gate_up)
    return gated


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        gate, up = gate_up.chunk(2, dim=-1)
        result = torch.empty_like(gate_up)
        gate_gradient, up_gradient = result.chunk(2, dim=-1)
        torch.mul(gradient, up, out=gate_gradient)
        torch.ops.aten.silu_backward(gate_gradient, gate, grad_input=gate_gradient)
        torch.mul(gradient, F.silu(gate), out=up_gradient)
        return result


def rotate(
    heads: Tensor,  # [rows, heads, head size]
    cos: Tensor,  # [rows, 1, head size / 2], fp32
    sin: Tensor,
) -> Tensor:
    """Apply the rotary embedding, which pairs each column of a head's first half with one of its second."""
    first, second = heads.chunk(2, dim=-1)
    halves = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([half.to(heads.dtype) for half in halves], dim=-1)


def pass_through(residual: Tensor) -> Tensor:
    """Return the residual stream as it is, from a compiled region that also reads it.

    The region's backward pass then adds the stream's two gradients inside the norm's kernel. Given the input itself
    back, autograd would add them in a kernel of its own.
    """
    same: Tensor = _PassThrough.apply(residual) if torch.compiler.is_compiling() else residual
    return same


class _PassThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor) -> Tensor:
        return residual.view_as(residual)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
