"""The two forms of matrix product that training spends its time in."""

import torch
import torch.nn.functional as F
from torch import Tensor

# torch multiplies fp32 matrices with MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN is twice as fast there.
PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
)
# oneDNN takes a millisecond to set up each new shape, and cannot add to a sum, so small products stay with MKL.
_FEWEST_MULTIPLICATIONS = 2**25
_SHORTEST_INNER_DIMENSION = 256


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `rows @ weight.T + bias`, without a gradient."""
    if _may_use_onednn(rows):
        output: Tensor = _cpu_product(rows, weight, bias)
        return output
    return F.linear(rows, weight, bias)


# An operator of its own, so that compiled code writes to `total` and makes no copy of it.
@torch.library.custom_op("internvl_kernels::add_product", mutates_args=["total"])
def add_product(total: Tensor, left: Tensor, right: Tensor, native: bool) -> None:
    """Add `left @ right` to an fp32 sum. The native kernel does so without storing or rounding the product."""
    if not len(right):  # A blank pack has no targets, and no kernel needs to know of that.
        return
    if native:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif left.dtype == total.dtype and not (_may_use_onednn(left) and _is_large(left, right.T)):
        total.addmm_(left, right)
    else:
        total.add_(product(left, right.T))


def _may_use_onednn(rows: Tensor) -> bool:
    return PREFERS_ONEDNN and rows.is_cpu and rows.dtype == torch.float32


def _is_large(rows: Tensor, weight: Tensor) -> bool:
    return len(rows) * weight.numel() >= _FEWEST_MULTIPLICATIONS and rows.shape[1] >= _SHORTEST_INNER_DIMENSION


# An operator of its own, so that compiled code does not depend on the choice, which depends on the pack's size.
@torch.library.custom_op("internvl_kernels::cpu_product", mutates_args=[])
def _cpu_product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_dense = weight.is_contiguous() or weight.T.is_contiguous()
    # Generation multiplies few rows, but in the same shapes for token after token, so the setup pays there too.
    is_generating = torch.is_inference_mode_enabled() and rows.shape[1] >= _SHORTEST_INNER_DIMENSION
    if not (is_dense and (is_generating or _is_large(rows, weight))):
        return F.linear(rows, weight, bias)
    output: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return output


@_cpu_product.register_fake
def _(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[0])
