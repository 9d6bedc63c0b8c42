"""A weighted cross-entropy in Triton: it reads each logit twice, and overwrites it with its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 8192, 16


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    token_losses: tl.tensor,
    VOCABULARY: tl.constexpr,
    ROW_LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position = tl.program_id(0)
    row = logits + position.to(tl.int64) * ROW_LENGTH
    target = tl.load(targets + position)
    weight = tl.load(weights + position)

    top, total, picked = -float("inf"), 0.0, 0.0
    for start in range(0, ROW_LENGTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        # Masked by the padded length, which is aligned, the load is a wide one.
        values = tl.load(row + columns, columns < ROW_LENGTH, other=0.0).to(tl.float32)
        values = tl.where(columns < VOCABULARY, values, -float("inf"))
        new_top = tl.maximum(top, tl.max(values))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))
        top = new_top
        # A load of its own could race with the threads that overwrite it below.
        picked += tl.sum(tl.where(columns == target, values, 0.0))
    tl.store(token_losses + position, weight * (tl.log(total) + (top - picked)))

    for start in range(0, ROW_LENGTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < ROW_LENGTH, other=0.0).to(tl.float32)
        values = tl.where(columns < VOCABULARY, values, -float("inf"))
        gradient = weight * (tl.exp(values - top) / total - tl.where(columns == target, 1.0, 0.0))
        tl.store(row + columns, gradient.to(logits.dtype.element_ty), columns < ROW_LENGTH)


def triton_cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Do what `head_loss.torch_cross_entropy` does."""
    logits = logits.contiguous()
    token_losses = logits.new_empty(len(logits), dtype=torch.float32)
    cross_entropy_kernel[(len(logits),)](
        logits,
        targets.contiguous(),
        weights.contiguous(),
        token_losses,
        vocabulary,
        logits.shape[1],
        BLOCK,
        num_warps=WARPS,
    )
    return token_losses, logits
