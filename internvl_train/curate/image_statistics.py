"""What the default steps need to know of a picture, from one decoding of it."""

import hashlib
from typing import NamedTuple

import imagehash
import numpy as np
from PIL import Image

# JPEG and a scanner leave this much on an empty page, out of 255.
BLANK_CONTRAST = 12


class Glance(NamedTuple):
    size: tuple[int, int]
    # The widest range of any colour channel.
    contrast: int
    # Of the pixels, so that another lossless file of them is the same picture.
    digest: bytes
    # pHash, in 256 bits: 64 cannot tell one page of text from another.
    sketch: bytes


def glance_at(picture: Image.Image) -> Glance:
    # Halving a large picture evens out its noise, and leaves one small word visible.
    smaller = picture.reduce(2) if min(picture.size) >= 256 else picture
    contrast = max(high - low for low, high in smaller.getextrema())  # type: ignore[misc]
    digest = hashlib.sha256(picture.tobytes())
    digest.update(str(picture.size).encode())
    sketch = np.packbits(imagehash.phash(smaller, hash_size=16).hash).tobytes()
    return Glance(picture.size, int(contrast), digest.digest(), sketch)
