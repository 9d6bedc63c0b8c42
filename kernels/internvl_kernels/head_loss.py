"""The output head and a weighted cross-entropy in one operation that never holds all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# 512 MiB of fp32 logits: 883 positions of a 152k vocabulary, enough to keep a GPU's matrix units busy.
LOGITS_PER_CHUNK = 2**27

CrossEntropy = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def torch_cross_entropy(
    logits: Tensor,  # [positions, vocabulary]
    targets: Tensor,  # [positions]
    weights: Tensor,  # [positions], fp32
) -> tuple[Tensor, Tensor]:
    """Each position's weighted loss in fp32, and their sum's gradient, which takes the place of the logits."""
    targets, weights, shifted = targets[:, None], weights[:, None], logits.float()
    picked = shifted.sub_(shifted.amax(dim=1, keepdim=True)).gather(1, targets)
    total = shifted.exp_().sum(dim=1, keepdim=True)
    gradient = shifted.mul_(weights / total).scatter_add_(1, targets, -weights)
    return (weights * (total.log() - picked))[:, 0], logits.copy_(gradient)


def weighted_head_loss(
    hidden: Tensor,  # [positions, width]
    head: Tensor,  # [vocabulary, width]
    targets: Tensor,  # [positions]
    weights: Tensor,  # [positions], fp32
    chunk_size: int | None = None,
    cross_entropy: CrossEntropy = torch_cross_entropy,
) -> tuple[Tensor, Tensor]:
    """The sum of `weights * cross_entropy(hidden @ head.T, targets)` in fp32, and its terms, which have no gradient."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.dtype
    chunk_size = chunk_size or max(1, LOGITS_PER_CHUNK // len(head))
    if not torch.is_grad_enabled():  # `needs_input_grad` does not know about `no_grad`
        hidden, head = hidden.detach(), head.detach()
    with torch.autocast(device, enabled=False):
        loss, terms = _WeightedHeadLoss.apply(hidden, head, targets, weights, chunk_size, dtype, cross_entropy)
    return loss, terms


class _WeightedHeadLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that backward only has to scale them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        weights: Tensor,
        chunk_size: int,
        dtype: torch.dtype,
        cross_entropy: CrossEntropy,
    ) -> tuple[Tensor, Tensor]:
        hidden_gradient = torch.empty_like(hidden, dtype=torch.float32) if ctx.needs_input_grad[0] else None
        head_gradient = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        hidden, head = hidden.to(dtype), head.to(dtype)
        terms = hidden.new_empty(len(hidden), dtype=torch.float32)
        logits = hidden.new_empty(min(chunk_size, len(hidden)), len(head))
        for start in range(0, len(hidden), chunk_size):
            chunk = slice(start, start + chunk_size)
            own = torch.mm(hidden[chunk], head.T, out=logits[: len(hidden[chunk])])
            terms[chunk], logit_gradient = cross_entropy(own, targets[chunk], weights[chunk])
            if hidden_gradient is not None:
                hidden_gradient[chunk] = logit_gradient @ head
            if head_gradient is not None and dtype == torch.float32:
                head_gradient.addmm_(logit_gradient.T, hidden[chunk])
            elif head_gradient is not None:
                head_gradient += logit_gradient.T @ hidden[chunk]
        ctx.save_for_backward(hidden_gradient, head_gradient)
        ctx.mark_non_differentiable(terms)
        return terms.sum(), terms

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # In place, as the head's is gigabytes. Autograd refuses a second pass, and casts to each input's dtype.
        scaled = (None if gradient is None else gradient.mul_(loss_gradient) for gradient in ctx.saved_tensors)
        return (*scaled, None, None, None, None, None)
