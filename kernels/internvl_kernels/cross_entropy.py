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
    terms: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position = tl.program_id(0)
    row = logits + position.to(tl.int64) * VOCABULARY
    target, weight = tl.load(targets + position), tl.load(weights + position)

    top, total, picked = -float("inf"), 0.0, 0.0
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < VOCABULARY, other=-float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(values))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))
        top = new_top
        # A load of its own could race with the threads that overwrite it below.
        picked += tl.sum(tl.where(columns == target, values, 0.0))
    tl.store(terms + position, weight * (tl.log(total) + (top - picked)))

    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < VOCABULARY, other=-float("inf")).to(tl.float32)
        gradient = weight * (tl.exp(values - top) / total - tl.where(columns == target, 1.0, 0.0))
        tl.store(row + columns, gradient.to(logits.dtype.element_ty), columns < VOCABULARY)


def triton_cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """As `head_loss.torch_cross_entropy`."""
    logits, terms = logits.contiguous(), logits.new_empty(len(logits), dtype=torch.float32)
    cross_entropy_kernel[(len(logits),)](
        logits, targets.contiguous(), weights.contiguous(), terms, logits.shape[1], BLOCK, num_warps=WARPS
    )
    return terms, logits
