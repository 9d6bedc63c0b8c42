import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from internvl_kernels.attention import (
    SampleBoundaries,
    flash_attention,
    installed_flash_attention,
    segment_attention,
    tile_attention,
    varlen_attention,
)

LENGTHS = [5, 1, 70, 18]


def dense_attention(query, key, value, scale, window):
    sample = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS)).to(query.device)
    place = torch.arange(len(sample), device=query.device)
    distance = place[:, None] - place
    allowed = (sample[:, None] == sample) & (distance >= 0) & (distance < (window or len(sample)))
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~allowed, -torch.inf).softmax(-1), value)


def boundaries(device):
    return SampleBoundaries(tuple(LENGTHS), torch.tensor([0, 5, 6, 76, 94], dtype=torch.int32, device=device))


def compare(device, dtype, key_heads, window, tolerance):
    torch.manual_seed(0)
    inputs = [torch.randn(sum(LENGTHS), heads, 64).to(device, dtype) for heads in (4, key_heads, key_heads)]
    upstream = torch.randn(sum(LENGTHS), 4, 64, device=device)
    ours = [tensor.clone().requires_grad_() for tensor in inputs]
    plain = [tensor.float().requires_grad_() for tensor in inputs]
    found = varlen_attention(*ours, boundaries(device), 0.1, window, native=device == "cuda").float()
    expected = dense_attention(*plain, 0.1, window)
    found.backward(upstream)
    expected.backward(upstream)
    for one, other in [(found, expected), *((a.grad, b.grad) for a, b in zip(ours, plain, strict=True))]:
        assert (one - other).norm() < tolerance * other.norm()


@pytest.mark.parametrize("window", [None, 7, 70])
@pytest.mark.parametrize("key_heads", [4, 2])
def test_equals_the_dense_formula(key_heads, window):
    compare("cpu", torch.float32, key_heads, window, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("newest", [False, True])
@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("key_heads", [4, 2])
def test_gpu_kernels_equal_the_dense_formula(newest, key_heads, window):
    version = installed_flash_attention(torch.device("cuda")) if newest else None
    if newest and not version:
        pytest.skip("needs flash-attn 3 or 4")
    with flash_attention(version):
        compare("cuda", torch.bfloat16, key_heads, window, 2e-2)


@pytest.mark.parametrize(("window", "expected"), [(None, (True, -1, 0)), (7, (False, 6, 0))])
def test_the_cuda_kernel_gets_grouped_heads_and_the_same_mask_in_both_directions(window, expected):
    calls = []

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if "_flash_attention" in function.__name__:
                given = dict(zip((one.name for one in function._schema.arguments), arguments, strict=False)) | options
                mask = given["is_causal"], given["window_size_left"], given["window_size_right"]
                calls.append((given["key"].shape[1], given["max_q"], given["scale"], mask))
            return function(*arguments, **options or {})

    with FakeTensorMode(), Calls():
        query, key = (torch.empty(sum(LENGTHS), heads, 64, requires_grad=True) for heads in (4, 2))
        varlen_attention(query, key, key, boundaries("cpu"), 0.1, window, native=True).sum().backward()
    assert calls == [(2, 70, 0.1, expected)] * 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_attention_inside_tiles_equals_the_formula(device):
    dtype, tolerance = (torch.bfloat16, 2e-2) if device == "cuda" else (torch.float32, 1e-5)
    torch.manual_seed(0)
    qkv = torch.randn(3, 1025, 3, 128, device=device).to(dtype).requires_grad_()
    upstream = torch.randn(3, 1025, 128, device=device)
    query, key, value = qkv.float().unflatten(3, (2, 64)).unbind(2)
    scores = torch.einsum("tqhd,tkhd->thqk", query, key) / 8
    expected = torch.einsum("thqk,tkhd->tqhd", scores.softmax(-1), value).flatten(2)
    found = tile_attention(*qkv.unbind(2), heads=2, native=device == "cuda").float()
    gradients = [torch.autograd.grad(output, qkv, upstream)[0].float() for output in (found, expected)]
    for one, other in [(found, expected), gradients]:
        assert (one - other).norm() < tolerance * other.norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_attention_inside_segments_equals_the_formula(device):
    dtype, tolerance = (torch.bfloat16, 2e-2) if device == "cuda" else (torch.float32, 1e-5)
    torch.manual_seed(0)
    lengths = torch.tensor([4, 64, 64, 64, 12, 4], device=device)
    qkv = torch.randn(3, int(lengths.sum()), 2, 80, device=device).to(dtype).requires_grad_()
    query, key, value = qkv.float()
    segment = torch.repeat_interleave(lengths)
    scores = torch.einsum("qhd,khd->hqk", query, key).masked_fill(segment[:, None] != segment, -torch.inf)
    expected = torch.einsum("hqk,khd->qhd", (scores / 80**0.5).softmax(-1), value)
    segments = SampleBoundaries(tuple(lengths.tolist()), torch.cat([lengths[:1] * 0, lengths.cumsum(0)]).int())
    found = segment_attention(*qkv, segments, native=device == "cuda").float()
    upstream = torch.randn_like(expected)
    gradients = [torch.autograd.grad(output, qkv, upstream)[0].float() for output in (found, expected)]
    for one, other in [(found, expected), gradients]:
        assert (one - other).norm() < tolerance * other.norm()


def test_an_empty_flash_attn_package_is_not_taken_for_a_kernel(tmp_path, monkeypatch):
    """flash-attn 4 installs only `flash_attn/cute/`, and runs on no GPU before Hopper."""
    (tmp_path / "flash_attn" / "cute").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert installed_flash_attention(torch.device("cuda")) is None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("window", [None, 7])
def test_a_sample_with_fewer_queries_than_keys_gives_the_last_rows_of_the_dense_formula(device, window):
    dtype, tolerance = (torch.bfloat16, 2e-2) if device == "cuda" else (torch.float32, 1e-5)
    torch.manual_seed(0)
    inputs = [torch.randn(sum(LENGTHS), heads, 64).to(device, dtype).requires_grad_() for heads in (4, 2, 2)]
    asking = [*range(6), *range(66, 76), 93]
    queries = SampleBoundaries((5, 1, 10, 1), torch.tensor([0, 5, 6, 16, 17], dtype=torch.int32, device=device))
    options = {"native": device == "cuda", "key_boundaries": boundaries(device)}
    found = varlen_attention(inputs[0][asking], *inputs[1:], queries, 0.1, window, **options).float()
    expected = dense_attention(*(tensor.float() for tensor in inputs), 0.1, window)[asking]
    upstream = torch.randn_like(expected)
    gradients = (torch.autograd.grad(output, inputs, upstream) for output in (found, expected))
    for one, other in [(found, expected), *zip(*gradients, strict=True)]:
        assert (one.float() - other.float()).norm() < tolerance * other.float().norm()
