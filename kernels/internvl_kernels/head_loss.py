"""The output head and a weighted cross-entropy in one operation that never holds all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from internvl_kernels.products import add_product, product

# In bf16 that is 1,728 positions of a 152k vocabulary, enough to keep a GPU's matrix units busy.
LOGIT_BYTES_PER_CHUNK = 2**29
# Chunks then start at aligned addresses, so Triton compiles its kernel once.
_CHUNK_MULTIPLE = 64

CrossEntropy = Callable[[Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor]]


def torch_cross_entropy(
    logits: Tensor,  # [positions, vocabulary and padding]
    targets: Tensor,  # [positions]
    weights: Tensor,  # [positions], fp32
    vocabulary: int,
) -> tuple[Tensor, Tensor]:
    """Return each position's weighted loss in fp32, and their sum's gradient, which takes the place of the logits."""
    targets = targets[:, None]
    weights = weights[:, None]
    shifted = logits.float()
    shifted[:, vocabulary:] = -torch.inf
    picked = shifted.sub_(shifted.amax(dim=1, keepdim=True)).gather(1, targets)
    total = shifted.exp_().sum(dim=1, keepdim=True)
    gradient = shifted.mul_(weights / total).scatter_add_(1, targets, -weights)
    return (weights * (total.log() - picked))[:, 0], logits.copy_(gradient)


def default_chunk_size(head: Tensor) -> int:
    """Return how many positions' logits may exist at one time."""
    return _CHUNK_MULTIPLE * max(1, LOGIT_BYTES_PER_CHUNK // (_CHUNK_MULTIPLE * len(head) * head.itemsize))


def weighted_head_loss(
    hidden: Tensor,  # [positions, width]
    head: Tensor,  # [vocabulary and padding, width]
    targets: Tensor,  # [positions]
    weights: Tensor,  # [positions], fp32
    *,
    vocabulary: int | None = None,
    chunk_size: int | None = None,
    cross_entropy: CrossEntropy = torch_cross_entropy,
    gradient_sum: Tensor | None = None,  # as `head`, fp32
    native: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the sum of `weights * cross_entropy(hidden @ head.T, targets)` in fp32, and its terms without a gradient.

    Rows of the head past `vocabulary` are padding, and take no part. The head's gradient goes straight into
    `gradient_sum`, if there is one, and autograd gets none.
    """
    chunk_size = chunk_size or default_chunk_size(head)
    if not torch.is_grad_enabled():  # `needs_input_grad` does not know about `no_grad`.
        hidden = hidden.detach()
        head = head.detach()
    loss, token_losses = _WeightedHeadLoss.apply(
        hidden, head, targets, weights, vocabulary or len(head), chunk_size, cross_entropy, gradient_sum, native
    )
    return loss, token_losses


class _WeightedHeadLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that backward only has to scale them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        weights: Tensor,
        vocabulary: int,
        chunk_size: int,
        cross_entropy: CrossEntropy,
        gradient_sum: Tensor | None,
        native: bool,
    ) -> tuple[Tensor, Tensor]:
        hidden_gradient = torch.empty_like(hidden, dtype=torch.float32) if ctx.needs_input_grad[0] else None
        # With one chunk, the head's gradient can wait for the backward pass, and needs no fp32 sum of its own.
        ctx.is_waiting = ctx.needs_input_grad[1] and len(hidden) <= chunk_size
        sums_chunks = ctx.needs_input_grad[1] and not ctx.is_waiting
        head_gradient = torch.zeros_like(head, dtype=torch.float32) if sums_chunks else None
        logit_gradient = hidden.new_empty(0, len(head))
        token_losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        for start in range(0, len(hidden), chunk_size):
            del logit_gradient  # Or two chunks would exist at once.
            chunk = slice(start, start + chunk_size)
            token_losses[chunk], logit_gradient = cross_entropy(
                product(hidden[chunk], head), targets[chunk], weights[chunk], vocabulary
            )
            if hidden_gradient is not None:
                hidden_gradient[chunk] = product(logit_gradient, head.T)
            if head_gradient is not None:
                add_product(head_gradient, logit_gradient.T, hidden[chunk], native)
        ctx.gradient_sum = gradient_sum
        ctx.native = native
        ctx.save_for_backward(hidden_gradient, head_gradient, hidden, logit_gradient if ctx.is_waiting else None)
        ctx.mark_non_differentiable(token_losses)
        return token_losses.sum(), token_losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_gradient, head_gradient, hidden, logit_gradient = ctx.saved_tensors
        # In place, as the head's is gigabytes. Autograd refuses a second pass, and casts to each input's dtype.
        if hidden_gradient is not None:
            hidden_gradient.mul_(loss_gradient)
        if ctx.is_waiting and ctx.gradient_sum is not None:
            add_product(ctx.gradient_sum, logit_gradient.T, hidden * loss_gradient, ctx.native)
        elif ctx.is_waiting:
            head_gradient = product(logit_gradient.T, (hidden * loss_gradient).T)
        elif head_gradient is not None and ctx.gradient_sum is not None:
            ctx.gradient_sum.addcmul_(head_gradient, loss_gradient)
            head_gradient = None
        elif head_gradient is not None:
            head_gradient.mul_(loss_gradient)
        return hidden_gradient, head_gradient, None, None, None, None, None, None, None
