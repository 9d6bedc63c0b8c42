"""The output head and each target's log-probability in one operation that never holds all the logits.

A preference loss weighs each answer by how all of its tokens came out. So unlike in `head_loss.py`, no gradient can be
taken in the forward pass, and the backward pass makes each chunk's logits again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from internvl_kernels.head_loss import CrossEntropy, default_chunk_size, torch_cross_entropy
from internvl_kernels.products import add_product, product


def head_log_probs(
    hidden: Tensor,  # [positions, width]
    head: Tensor,  # [vocabulary and padding, width]
    targets: Tensor,  # [positions]
    *,
    vocabulary: int | None = None,
    chunk_size: int | None = None,
    cross_entropy: CrossEntropy = torch_cross_entropy,
    gradient_sum: Tensor | None = None,  # as `head`, fp32
    native: bool = False,
) -> Tensor:  # [positions], fp32
    """Return `log_softmax(hidden @ head.T)` at the targets. The options are those of `weighted_head_loss`."""
    chunk_size = chunk_size or default_chunk_size(head)
    log_probs: Tensor = _HeadLogProbs.apply(
        hidden, head, targets, vocabulary or len(head), chunk_size, cross_entropy, gradient_sum, native
    )
    return log_probs


class _HeadLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        vocabulary: int,
        chunk_size: int,
        cross_entropy: CrossEntropy,
        gradient_sum: Tensor | None,
        native: bool,
    ) -> Tensor:
        ctx.chunks = [slice(start, start + chunk_size) for start in range(0, len(hidden), chunk_size)]
        ctx.options = vocabulary, cross_entropy, gradient_sum, native
        ctx.save_for_backward(hidden, head, targets)
        # A log-probability is a cross-entropy with a weight of -1.
        weights = hidden.new_full([len(hidden)], -1, dtype=torch.float32)
        log_probs = torch.empty_like(weights)
        for chunk in ctx.chunks:
            logits = product(hidden[chunk], head)
            log_probs[chunk] = cross_entropy(logits, targets[chunk], weights[chunk], vocabulary)[0]
            del logits  # Or two chunks would exist at once.
        return log_probs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, targets = ctx.saved_tensors
        vocabulary, cross_entropy, gradient_sum, native = ctx.options
        trains_head = ctx.needs_input_grad[1]
        needs_own_sum = trains_head and gradient_sum is None
        if needs_own_sum:
            gradient_sum = torch.zeros_like(head, dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        weights = -gradient
        for chunk in ctx.chunks:
            logit_gradient = cross_entropy(product(hidden[chunk], head), targets[chunk], weights[chunk], vocabulary)[1]
            hidden_gradient[chunk] = product(logit_gradient, head.T)
            if trains_head:
                add_product(gradient_sum, logit_gradient.T, hidden[chunk], native)
            del logit_gradient  # Or two chunks would exist at once.
        return hidden_gradient, gradient_sum if needs_own_sum else None, None, None, None, None, None, None
