"""The linear layer and its products, against plain formulas."""

import pytest
import torch
import torch.nn.functional as F

from internvl_kernels import products
from internvl_kernels.fp8 import frozen_fp8_linear, quantize_rows, suits_fp8
from internvl_kernels.linear import linear

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def inputs(rows=37, width=48, outputs=32, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    shapes = [(rows, width), (outputs, width), (outputs,), (outputs,), (rows, outputs)]
    *leaves, upstream = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    return [leaf.requires_grad_() for leaf in leaves], upstream


def error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def errors(function, leaves, upstream):
    """Of the output and of each leaf's gradient. A fourth leaf scales the output."""
    plain = [leaf.detach().float().requires_grad_() for leaf in leaves]
    expected = F.linear(*plain[:3]) * (plain[3] if len(plain) > 3 else 1)
    found = function(*leaves)
    gradients = torch.autograd.grad(found, leaves, upstream), torch.autograd.grad(expected, plain, upstream.float())
    return [error(found, expected), *map(error, *gradients)]


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("onednn", [False, True])
def test_it_equals_the_formula(monkeypatch, scaled, onednn):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(products, "PREFERS_ONEDNN", onednn)
    leaves, upstream = inputs(300, 400, 350)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert max(errors(linear, leaves[: 3 + scaled], upstream)) < 1e-6
    assert sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == 3 * onednn


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(37, 48, 32), (300, 400, 352)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 4e-3)])
def test_the_weights_gradient_is_added_to_its_sum(device, shape, dtype, tolerance):
    (rows, weight, bias, _), upstream = inputs(*shape, device, dtype)
    total = torch.full(weight.shape, 10.0, device=device)
    native = device == "cuda" and dtype == torch.bfloat16
    for _ in range(2):
        linear(rows, weight, bias, gradient_sum=total, native=native).backward(upstream)
    assert weight.grad is None
    assert error(total - 10, 2 * upstream.float().T @ rows.float()) < tolerance


def test_a_frozen_weight_keeps_no_input():
    (rows, weight, bias, _), _ = inputs()
    output = linear(rows, weight.detach(), bias.detach())
    assert output.grad_fn.saved_tensors[0] is None


@pytest.mark.parametrize("device", DEVICES)
def test_fp8_rounds_the_output_and_the_inputs_gradient_and_no_more(device):
    leaves, upstream = inputs(device=device, dtype=torch.bfloat16)
    output, rows, *others = errors(lambda *given: linear(*given, fp8=True, native=device == "cuda"), leaves, upstream)
    # e4m3 has three bits after the point, which is an error of about 2.6% in each factor.
    assert 0.02 < output < 0.05
    assert 0.02 < rows < 0.05
    assert max(others) < 0.01


@pytest.mark.parametrize("device", DEVICES)
def test_a_weight_that_was_quantized_ahead_gives_the_same(device):
    (rows, weight, bias, _), upstream = inputs(device=device, dtype=torch.bfloat16)
    weight, bias, native = weight.detach(), bias.detach(), device == "cuda"
    ahead = frozen_fp8_linear(rows, quantize_rows(weight), quantize_rows(weight.T), bias, native)
    each_time = linear(rows, weight, bias, fp8=True, native=native)
    assert torch.equal(ahead, each_time)
    assert torch.equal(*(torch.autograd.grad(output, rows, upstream)[0] for output in (ahead, each_time)))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="needs torch's own FP8 product on a CPU")
def test_the_emulation_equals_torchs_fp8_product():
    (rows, weight, bias, _), _ = inputs(dtype=torch.bfloat16)
    with torch.no_grad():
        assert error(*(linear(rows, weight, bias, fp8=True, native=native) for native in (True, False))) < 5e-3


def test_each_row_has_its_own_scale():
    matrix = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1e-12], [1], [1e12], [0]])
    values, scales = quantize_rows(matrix.bfloat16())
    restored = values.float() * scales
    assert max(map(error, restored[:3], matrix[:3])) < 0.04
    assert not restored[3].any()


def test_only_large_aligned_weights_suit_fp8():
    shapes = [(1024, 1024), (512, 512), (1024, 1032)]
    assert [suits_fp8(torch.empty(shape, device="meta")) for shape in shapes] == [True, False, False]


def test_on_a_gpu_only_wide_weights_suit_fp8(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    shapes = [(4096, 1024), (896, 4864), (2048, 2048)]
    assert [suits_fp8(torch.empty(shape, device="meta")) for shape in shapes] == [False, False, True]
