"""The head loss's peak memory, forward and backward, beside full logits: 16,384 supervised tokens, 152k words.

python -m benchmarks.head

Full logits need more memory than a small machine has, so both sides are traced with fake tensors.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensorMode

from internvl_kernels.head_loss import weighted_head_loss
from internvl_train.model.estimates.live_bytes import LiveBytes

TOKENS, WIDTH, VOCABULARY = 16384, 896, 151_674


def full_logits(hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return (F.cross_entropy((hidden @ head.T).float(), targets, reduction="none") * weights).sum()


def chunked(hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return weighted_head_loss(hidden, head, targets, weights)[0]


def compare(dtype: torch.dtype) -> str:
    def peak_of(loss_of: Callable[..., Tensor]) -> float:
        with LiveBytes() as live:
            torch.autograd.grad(loss_of(hidden, head, targets, torch.ones(TOKENS)), (hidden, head))
        return live.peak / 2**30

    hidden, head = (torch.randn(rows, WIDTH, dtype=dtype, requires_grad=True) for rows in (TOKENS, VOCABULARY))
    targets = torch.randint(VOCABULARY, (TOKENS,))
    full, ours = peak_of(full_logits), peak_of(chunked)
    name = str(dtype).removeprefix("torch.")
    return f"Head loss in {name}: {ours:.2f} GiB, {ours / full:.3f} of full logits' {full:.2f}"


if __name__ == "__main__":
    with FakeTensorMode():
        for precision in (torch.float32, torch.bfloat16):
            print(compare(precision))
