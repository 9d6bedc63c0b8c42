"""Run as a program under TRITON_INTERPRET=1, which must be set before Triton is imported, it checks on the CPU."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from internvl_kernels.head_loss import torch_cross_entropy, weighted_head_loss

triton = pytest.importorskip("triton")
from internvl_kernels.cross_entropy import BLOCK, WARPS, cross_entropy_kernel, triton_cross_entropy  # noqa: E402

TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}


def check_against_the_formula(cross_entropy, device, dtype):
    torch.manual_seed(0)
    for vocabulary, padding in ((7, 0), (BLOCK, 0), (BLOCK, 64), (BLOCK + 1, 0), (151_674, 6)):
        # Rows far from zero would overflow or vanish without the running maximum.
        offsets = torch.tensor([0, 300, -300, 0, 0, 0])[:, None]
        whole = (torch.randn(7, vocabulary + padding) * 4 + F.pad(offsets, (0, 0, 0, 1))).to(device, dtype)
        logits, after = whole[:6], whole[6].clone()
        logits[3, vocabulary - 1] = 60
        logits[:, vocabulary:] = 500
        targets = torch.tensor([0, vocabulary - 1, min(BLOCK, vocabulary) - 1, 2, 3, 4], device=device)
        weights = torch.tensor([1, 0.5, 0.01, 2, 0, 0.3], device=device)
        plain = logits.float().clone().requires_grad_()
        expected = F.cross_entropy(plain[:, :vocabulary], targets, reduction="none") * weights
        expected.sum().backward()

        terms, gradient = cross_entropy(logits, targets, weights, vocabulary)
        torch.testing.assert_close(terms, expected.detach(), rtol=1e-5, atol=1e-6)
        assert gradient.data_ptr() == logits.data_ptr()
        assert not gradient[:, vocabulary:].any()
        assert torch.equal(whole[6], after)
        assert ((gradient - plain.grad).norm(dim=1) <= TOLERANCES[dtype] * plain.grad.norm(dim=1)).all()

    for poison in (torch.nan, torch.inf):
        logits = torch.zeros(1, 9, device=device, dtype=dtype).index_fill_(1, targets[3], poison)
        assert not cross_entropy(logits, targets[:1], weights[:1], 9)[0].isfinite()


def check_in_the_head(device):
    hidden, head = (torch.randn(rows, 16, device=device, requires_grad=True) for rows in (11, 50))
    targets, weights = torch.randint(50, (11,), device=device), torch.rand(11, device=device)
    ours = weighted_head_loss(hidden, head, targets, weights, chunk_size=4, cross_entropy=triton_cross_entropy)[0]
    plain = (F.cross_entropy(hidden @ head.T, targets, reduction="none") * weights).sum()
    results = ([loss, *torch.autograd.grad(loss * 0.3, (hidden, head))] for loss in (ours, plain))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_torch_version(dtype):
    check_against_the_formula(torch_cross_entropy, "cpu", dtype)


@pytest.mark.slow
def test_the_kernel_under_the_interpreter():
    subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True, timeout=300)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_the_kernel_compiles_for_the_h100(dtype, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"VOCABULARY": 151_674, "ROW_LENGTH": 151_680, "BLOCK": BLOCK}
    signature = {"logits": f"*{dtype}", "targets": "*i64", "weights": "*fp32", "token_losses": "*fp32"}
    source = ASTSource(cross_entropy_kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": WARPS})
    assert ".target sm_90" in kernel.asm["ptx"]
    assert kernel.asm["cubin"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_kernel_on_a_gpu(dtype):
    check_against_the_formula(triton_cross_entropy, "cuda", dtype)
    check_in_the_head("cuda")


if __name__ == "__main__":
    # The interpreter has no true bf16.
    check_against_the_formula(triton_cross_entropy, "cpu", torch.float32)
    check_against_the_formula(triton_cross_entropy, "cpu", torch.float16)
    check_in_the_head("cpu")
