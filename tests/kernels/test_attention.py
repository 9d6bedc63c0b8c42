import pytest
import torch

from internvl_kernels import Boundaries, attention, varlen_attention

LENGTHS = [5, 1, 70, 18]


def dense_attention(query, key, value, scale, window):
    sample = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS)).to(query.device)
    place = torch.arange(len(sample), device=query.device)
    distance = place[:, None] - place
    allowed = (sample[:, None] == sample) & (distance >= 0) & (distance < (window or len(sample)))
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~allowed, -torch.inf).softmax(-1), value)


def compare(function, device, dtype, key_heads, window, tolerance):
    torch.manual_seed(0)
    inputs = [torch.randn(sum(LENGTHS), heads, 64).to(device, dtype) for heads in (4, key_heads, key_heads)]
    upstream = torch.randn(sum(LENGTHS), 4, 64, device=device)
    ours = [tensor.clone().requires_grad_() for tensor in inputs]
    plain = [tensor.float().requires_grad_() for tensor in inputs]
    found = function(*ours, Boundaries.of(LENGTHS, device), 0.1, window).float()
    expected = dense_attention(*plain, 0.1, window)
    found.backward(upstream)
    expected.backward(upstream)
    for one, other in [(found, expected), *((a.grad, b.grad) for a, b in zip(ours, plain, strict=True))]:
        assert (one - other).norm() < tolerance * other.norm()


@pytest.mark.parametrize("window", [None, 7, 70])
@pytest.mark.parametrize("key_heads", [4, 2])
def test_equals_the_dense_formula(key_heads, window):
    compare(varlen_attention, "cpu", torch.float32, key_heads, window, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["torch_varlen", "flash_attn_varlen"])
@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("key_heads", [4, 2])
def test_gpu_kernels_equal_the_dense_formula(kernel, key_heads, window):
    if kernel == "flash_attn_varlen":
        pytest.importorskip("flash_attn")
    compare(getattr(attention, kernel), "cuda", torch.bfloat16, key_heads, window, 2e-2)


@pytest.mark.parametrize("window", [None, 7])
def test_torch_accepts_our_call_of_its_cuda_kernel(window):
    query, key = (torch.empty(sum(LENGTHS), heads, 64, device="meta", requires_grad=True) for heads in (4, 2))
    output = attention.torch_varlen(query, key, key, Boundaries.of(LENGTHS, "meta"), 0.1, window)
    output.sum().backward()
    assert (output.shape, key.grad.shape) == (query.shape, key.shape)
