"""Normalises uint8 tiles on the device that they are on."""

import torch
from torch import Tensor, nn

from internvl_train.model.formats.layouts import Preprocessing


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(preprocessing.mean)[:, None, None] * 255, persistent=False)
        self.register_buffer("std", torch.tensor(preprocessing.std)[:, None, None] * 255, persistent=False)

    def forward(self, tiles: Tensor) -> Tensor:  # [tiles, 3, size, size], uint8 to fp32
        return (tiles.contiguous() - self.mean).div_(self.std)
