"""The norms that the blocks use."""

from typing import Any

from torch import Tensor, nn

from internvl_kernels.pointwise import layer_norm, rms_norm


class RmsNorm(nn.Module):
    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight = norm.weight
        self.eps = norm.variance_epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self.eps)


class LayerNorm(nn.Module):
    def __init__(self, norm: nn.LayerNorm) -> None:
        super().__init__()
        self.weight = norm.weight
        self.bias = norm.bias
        self.eps = norm.eps

    def forward(self, hidden: Tensor) -> Tensor:
        return layer_norm(hidden, self.weight, self.bias, self.eps)


def norm_like(norm: nn.Module | None) -> nn.Module:
    """Return our module for one of transformers' norms, or for the lack of one."""
    if norm is None or isinstance(norm, nn.Identity):
        return nn.Identity()
    return LayerNorm(norm) if isinstance(norm, nn.LayerNorm) else RmsNorm(norm)
