"""The linear layer that all blocks are made of."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from internvl_kernels.fp8 import Quantized, frozen_fp8_linear, quantize_rows, suits_fp8
from internvl_kernels.linear import linear
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.model.weight_map import join_rows


def gradient_sum_of(parameter: Tensor) -> Tensor | None:
    """Return the fp32 sum that an engine lets products add this parameter's gradient to, if it has one."""
    return getattr(parameter, "main_grad", None)


class Linear(nn.Module):
    """One or more linear layers that read the same input, as one product. Each keeps its own LoRA adapter."""

    def __init__(self, layers: Sequence[Any], kernels: Kernels, fp8: bool = False) -> None:
        super().__init__()
        adapted = [layer for layer in layers if hasattr(layer, "base_layer")]
        bases = [layer.base_layer for layer in adapted] or layers
        assert len(bases) == len(layers), "Layers that are joined must all have an adapter, or none."
        self.weight = join_rows([base.weight for base in bases])
        self.bias = None if bases[0].bias is None else join_rows([base.bias for base in bases])
        self.adapters = nn.ModuleList(map(_Adapter, adapted))
        self.native = kernels.native
        self.fp8 = fp8 and suits_fp8(self.weight)
        # The weight, and its transpose, once `quantize_if_frozen` has made them.
        self.quantized: tuple[Quantized, Quantized] | None = None

    def forward(self, hidden: Tensor, scale: Tensor | None = None) -> Tensor:
        """`scale` has a factor for each output column."""
        rows = hidden.flatten(0, -2)
        if self.quantized is not None:
            output = frozen_fp8_linear(rows, *self.quantized, self.bias, self.native)
        elif self.weight.requires_grad:  # It has no adapters then.
            output = linear(rows, self.weight, self.bias, scale, gradient_sum_of(self.weight), self.fp8, self.native)
            scale = None
        else:
            output = linear(rows, self.weight, self.bias, fp8=self.fp8, native=self.native)
        if self.adapters:
            output = output + torch.cat([adapter(rows) for adapter in self.adapters], dim=1)
        if scale is not None:
            output = output * scale
        return output.unflatten(0, hidden.shape[:-1])

    def quantize_if_frozen(self) -> None:
        """Call it once the weight is loaded. The bf16 weight moves to the host, as only saving still reads it."""
        if self.fp8 and not self.weight.requires_grad:
            self.quantized = quantize_rows(self.weight), quantize_rows(self.weight.T)
            self.weight.data = self.weight.data.cpu()


class _Adapter(nn.Module):
    """The change that one of peft's LoRA layers makes to its base layer's output."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.dropout = layer.lora_dropout["default"]
        self.down = layer.lora_A["default"]
        self.up = layer.lora_B["default"]
        self.scaling = layer.scaling["default"]

    def forward(self, rows: Tensor) -> Tensor:
        change: Tensor = self.up(self.down(self.dropout(rows)) * self.scaling)
        return change
