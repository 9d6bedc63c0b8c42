import pytest
import torch
import torch.nn.functional as F

from internvl_kernels.head_log_probs import head_log_probs
from internvl_kernels.head_loss import weighted_head_loss


def inputs(positions, device="cpu"):
    torch.manual_seed(0)
    hidden, head = torch.randn(positions, 16, device=device), torch.randn(50, 16, device=device) / 4
    return hidden, head, torch.randint(50, (positions,), device=device), torch.rand(positions, device=device)


def compare(loss_of, tolerance, device="cpu", trained=(True, True)):
    hidden, head, targets, weights = inputs(23, device)
    results = []
    for function in (loss_of, lambda h, w, t, s: (F.cross_entropy(h @ w.T, t, reduction="none") * s).sum()):
        leaves = [tensor.clone().requires_grad_(needed) for tensor, needed in zip((hidden, head), trained, strict=True)]
        loss = function(*leaves, targets, weights)
        results.append([loss, *torch.autograd.grad(loss * 0.37, [leaf for leaf in leaves if leaf.requires_grad])])
    for found, expected in zip(*results, strict=True):
        assert found.dtype == torch.float32
        assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("trained", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("chunk_size", [None, 1, 5, 23])
def test_equals_cross_entropy_of_full_logits(chunk_size, trained):
    compare(lambda *tensors: weighted_head_loss(*tensors, chunk_size=chunk_size)[0], 1e-6, trained=trained)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("chunk_size", [5, 23])
def test_in_bf16(device, chunk_size):
    def loss_of(hidden, head, *rest):
        options = {"chunk_size": chunk_size, "native": device == "cuda"}
        return weighted_head_loss(hidden.bfloat16(), head.bfloat16(), *rest, **options)[0]

    compare(loss_of, 1e-2, device)


@pytest.mark.parametrize("chunk_size", [5, 23])
def test_a_padded_head_adds_its_gradient_to_a_sum(chunk_size):
    hidden, head, targets, weights = inputs(23)
    padded, total = F.pad(head, (0, 0, 0, 14)).requires_grad_(), torch.ones(64, 16)
    loss, _ = weighted_head_loss(
        hidden, padded, targets, weights, vocabulary=50, chunk_size=chunk_size, gradient_sum=total
    )
    (loss * 0.37).backward()
    expected = (F.cross_entropy(hidden @ head.requires_grad_().T, targets, reduction="none") * weights).sum()
    (expected * 0.37).backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(total, 1 + F.pad(head.grad, (0, 0, 0, 14)))
    assert padded.grad is None


def test_the_terms_are_each_positions_weighted_loss():
    hidden, head, targets, weights = inputs(23)
    _, terms = weighted_head_loss(hidden.requires_grad_(), head, targets, weights, chunk_size=5)
    torch.testing.assert_close(terms, F.cross_entropy(hidden @ head.T, targets, reduction="none") * weights)
    assert not terms.requires_grad


def test_no_positions_give_a_zero_gradient_not_none():
    hidden, head, targets, weights = inputs(0)
    loss, _ = weighted_head_loss(hidden.requires_grad_(), head.requires_grad_(), targets, weights)
    loss.backward()
    assert loss == 0
    assert torch.equal(head.grad, torch.zeros_like(head))


@pytest.mark.parametrize("trained", [(True, True), (True, False)])
@pytest.mark.parametrize("chunk_size", [None, 5])
def test_log_probs_equal_those_of_full_logits(chunk_size, trained):
    def loss_of(hidden, head, targets, weights):
        padded = F.pad(head, (0, 0, 0, 14))
        return -(head_log_probs(hidden, padded, targets, vocabulary=50, chunk_size=chunk_size) * weights).sum()

    compare(loss_of, 1e-6, trained=trained)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_log_probs_in_bf16(device):
    def loss_of(hidden, head, targets, weights):
        log_probs = head_log_probs(hidden.bfloat16(), head.bfloat16(), targets, chunk_size=5, native=device == "cuda")
        return -(log_probs * weights).sum()

    compare(loss_of, 1e-2, device)
