"""This is what an engine needs of a model that is built from our blocks, whatever that model computes."""

import torch
from torch import nn

from internvl_train.model.blocks.linear import Linear
from internvl_train.model.weight_map import WeightMap


class BlockModel(nn.Module):
    """Its weights are still in their files until an engine loads them through `weights`."""

    weights: WeightMap
    # DeepSpeed sizes its buffers for layers of this width.
    width: int

    def sharding_units(self) -> list[nn.Module]:
        """Return the modules whose weights a sharding engine gathers together, inner ones first.

        The module that the engine wraps holds all other weights.
        """
        raise NotImplementedError

    def load_unsharded(self, device: torch.device, dtype: torch.dtype) -> None:
        """Read every weight from its file onto the device, unsharded."""
        for name, parameter in self.named_parameters():
            parameter.data = torch.empty(parameter.shape, dtype=dtype, device=device)
            self.weights.load(name, start=0, into=parameter.data.view(-1), dtype=dtype)
        self.to(device)  # This moves the buffers.

    def quantize_frozen(self) -> None:
        """Under FP8, quantize the frozen weights once and for all. They must be unsharded on this rank."""
        for module in self.modules():
            if isinstance(module, Linear):
                module.quantize_if_frozen()
