"""The hand-written backward passes, against autograd's of the plain formulas."""

import pytest
import torch
import torch.nn.functional as F

from internvl_kernels.gather import embed, move_rows, share_rows
from internvl_kernels.pointwise import layer_norm, rms_norm, swiglu

SOURCES, DESTINATIONS, SHARED = torch.tensor([3, -1, 0]), torch.tensor([2, -1, -1, 0, -1]), torch.tensor([4, 0, 0, 1])
CASES = {
    "rms_norm": (
        lambda rows, weight: rms_norm(rows, weight, 0.1),
        lambda rows, weight: rows * (rows.square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight,
    ),
    "swiglu": (lambda rows, _: swiglu(rows), lambda rows, _: F.silu(rows[..., :4]) * rows[..., 4:]),
    "move_rows": (
        lambda rows, _: move_rows(rows, SOURCES, DESTINATIONS),
        lambda rows, _: torch.stack([rows[3], 0 * rows[0], rows[0]]),
    ),
    "share_rows": (lambda rows, _: share_rows(rows, SHARED), lambda rows, _: rows[SHARED]),
}


@pytest.mark.parametrize("name", CASES)
def test_it_equals_the_formula(name):
    results = []
    for function in CASES[name]:
        torch.manual_seed(0)
        leaves = torch.randn(5, 3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
        output = function(*leaves)
        results.append(
            [output, *torch.autograd.grad(output, leaves, torch.randn(output.shape), materialize_grads=True)]
        )
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("norm", [layer_norm, lambda rows, weight, bias, eps: rms_norm(rows, weight, eps) + bias])
def test_a_norms_gradients_are_summed_in_fp32(norm):
    torch.manual_seed(0)
    *inputs, upstream = ((torch.randn(shape) + 0.2).bfloat16() for shape in [(6000, 64), 64, 64, (6000, 64)])
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in map(torch.clone, inputs)]
        results.append(torch.autograd.grad(norm(*leaves, 1e-6), leaves, upstream.to(dtype)))
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 1e-2 * expected.norm()


def test_a_shared_rows_gradient_is_summed_in_fp32():
    """In bf16, 256 + 1 is 256."""
    row = torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
    share_rows(row, torch.zeros(512, dtype=torch.int64)).sum().backward()
    assert row.grad == 512


def test_embeddings_add_their_gradient_to_a_sum():
    table, ids, total = torch.randn(6, 4, requires_grad=True), torch.tensor([5, 2, 5, 1]), torch.ones(6, 4)
    found, expected, upstream = embed(ids, table, 2, total), F.embedding(ids, table, 2), torch.randn(4, 4)
    found.backward(upstream)
    assert table.grad is None
    expected.backward(upstream)
    torch.testing.assert_close([found, total], [expected, 1 + table.grad])
