"""Tiles travel as uint8, and this module normalises them on the device that they arrive at."""

import torch
from torch import Tensor, nn

from internvl_train.model.formats.preprocessing import Preprocessing

# A ViT's mean and standard deviation are given for pixels from 0 to 1.
_UINT8_MAX = 255


class Normalize(nn.Module):
    """This subtracts each colour channel's mean, and divides by its standard deviation."""

    mean: Tensor  # [3, 1, 1]
    std: Tensor  # [3, 1, 1]

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(preprocessing.mean)[:, None, None] * _UINT8_MAX, persistent=False)
        self.register_buffer("std", torch.tensor(preprocessing.std)[:, None, None] * _UINT8_MAX, persistent=False)

    def forward(self, tiles: Tensor) -> Tensor:  # [tiles, 3, size, size], uint8 to fp32
        return (tiles.contiguous() - self.mean).div_(self.std)
