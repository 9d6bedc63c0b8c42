"""Fuses a layer's norms, rotary embedding, activation and layer scale with `torch.compile`, once for all sizes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_config


class Fused:
    """`forward` takes the hidden states first. Layers of one kind share their compiled code."""

    def __init__(self, forward: Callable[..., Tensor], size_dimension: int) -> None:
        self._plain, self._size_dimension = forward, size_dimension
        # Mixed-order reductions would be chosen by the pack's size, and compiled again when that changes.
        self._compiled = torch.compile(forward, dynamic=True, options={"triton.mix_order_reduction": False})

    def __call__(self, hidden: Tensor, *arguments: Any, **options: Any) -> Tensor:
        # torch would compile again for a size of 1, which is what a pack without images or samples has.
        if hidden.shape[self._size_dimension] == 1:
            return self._plain(hidden, *arguments, **options)
        # By default, sizes that are equal in the first pack are taken to be always so, and DDP splits the graph.
        with shape_config.patch(use_duck_shape=False), torch._dynamo.config.patch(optimize_ddp=False):  # type: ignore[attr-defined]
            return self._compiled(hidden, *arguments, **options)
