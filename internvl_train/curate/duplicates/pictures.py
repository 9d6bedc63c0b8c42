"""When two pictures are one, scaled or compressed differently."""

import numpy as np
from PIL import Image, ImageFilter

# Of pHash's 256. Loose, since clip art has many bits that a little noise flips, and the pixels have the last word.
MOST_DIFFERING_BITS = 72

_LONGEST_SIDE = 2048
# Out of 255, at the worst place. One other word on a page, or one object of another colour, is more than this.
_BRIGHTNESS, _COLOUR = 24, 24


def is_same_picture(one: Image.Image, other: Image.Image) -> bool:
    width, height = map(min, one.size, other.size)
    shrink = min(1, _LONGEST_SIDE / max(width, height))
    size = (max(1, round(shrink * width)), max(1, round(shrink * height)))
    first, second = (
        picture.resize(size, Image.Resampling.BICUBIC).convert("YCbCr").split() for picture in (one, other)
    )
    # JPEG keeps colour at half the resolution, and coarsely.
    limits = ((1, _BRIGHTNESS), (3, _COLOUR), (3, _COLOUR))
    return all(_difference(a, b, radius) <= most for a, b, (radius, most) in zip(first, second, limits, strict=True))


def _difference(one: Image.Image, other: Image.Image, radius: float) -> int:
    first, second = (np.asarray(channel.filter(ImageFilter.GaussianBlur(radius)), np.int16) for channel in (one, other))
    return int(np.abs(first - second).max())
