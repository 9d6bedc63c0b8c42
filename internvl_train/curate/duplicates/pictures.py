"""Decides whether two pictures are the same one, scaled or compressed differently."""

import numpy as np
from PIL import Image, ImageFilter

# Pictures are compared if their pHashes differ in at most this many of 256 bits. The bound is loose, since clip art
# has many bits that a little noise flips, and the pixels have the last word.
MAX_PHASH_DISTANCE = 72

_MAX_COMPARED_SIDE = 2048
# This is out of 255, at the worst pixel. One other word on a page, or one object of another colour, differs by more.
_MAX_PIXEL_DIFFERENCE = 24
# JPEG keeps colour at half the resolution, and coarsely, so colour is blurred more than brightness.
_BLUR_RADIUS_BY_CHANNEL = {"Y": 1, "Cb": 3, "Cr": 3}


def is_same_picture(first: Image.Image, second: Image.Image) -> bool:
    """Return whether the pictures agree in brightness and colour everywhere, once they have the same size."""
    size = _common_size(first, second)
    first = first.resize(size, Image.Resampling.BICUBIC).convert("YCbCr")
    second = second.resize(size, Image.Resampling.BICUBIC).convert("YCbCr")
    return all(
        _largest_difference(first.getchannel(channel), second.getchannel(channel), radius) <= _MAX_PIXEL_DIFFERENCE
        for channel, radius in _BLUR_RADIUS_BY_CHANNEL.items()
    )


def _common_size(first: Image.Image, second: Image.Image) -> tuple[int, int]:
    width = min(first.width, second.width)
    height = min(first.height, second.height)
    scale = min(1, _MAX_COMPARED_SIDE / max(width, height))
    return max(1, round(scale * width)), max(1, round(scale * height))


def _largest_difference(first_channel: Image.Image, second_channel: Image.Image, blur_radius: float) -> int:
    blur = ImageFilter.GaussianBlur(blur_radius)
    first_pixels = np.asarray(first_channel.filter(blur), np.int16)
    second_pixels = np.asarray(second_channel.filter(blur), np.int16)
    return int(np.abs(first_pixels - second_pixels).max())
