"""The head loss's peak memory, forward and backward, beside full logits: 16,384 supervised tokens, 152k words.

python -m benchmarks.head

Full logits need more memory than a small machine has, so both sides are traced with fake tensors.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensorMode

from benchmarks.tracing import peak_bytes
from internvl_kernels import weighted_head_loss

TOKENS, WIDTH, VOCABULARY = 16384, 896, 151_674


def full_logits(hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return (F.cross_entropy((hidden @ head.T).float(), targets, reduction="none") * weights).sum()


def chunked(hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return weighted_head_loss(hidden, head, targets, weights)[0]


def compare(device: str, dtype: torch.dtype, peak_of: Callable[[Callable[[], object]], int]) -> str:
    def run(loss_of: Callable[..., Tensor]) -> None:
        torch.autograd.grad(loss_of(hidden, head, targets, torch.ones(TOKENS, device=device)), (hidden, head))

    hidden, head = (
        torch.randn(rows, WIDTH, device=device, dtype=dtype, requires_grad=True) for rows in (TOKENS, VOCABULARY)
    )
    targets = torch.randint(VOCABULARY, (TOKENS,), device=device)
    full, own = (peak_of(partial(run, loss_of)) / 2**30 for loss_of in (full_logits, chunked))
    return (
        f"Head loss in {str(dtype).removeprefix('torch.')}: {own:.2f} GiB, {own / full:.3f} of full logits' {full:.2f}"
    )


if __name__ == "__main__":
    with FakeTensorMode():
        for precision in (torch.float32, torch.bfloat16):
            print(compare("cpu", precision, peak_bytes))
