"""Measures all that the default steps need to know of a picture, so that it is decoded only once."""

import hashlib
from typing import NamedTuple

import imagehash
import numpy as np
from PIL import Image

# JPEG and a scanner leave this much contrast on an empty page, out of 255.
BLANK_CONTRAST = 12

# The perceptual hash (pHash) has 256 bits, since the usual 64 cannot tell one page of text from another.
_PHASH_SIDE = 16
PHASH_BITS = _PHASH_SIDE**2
PHASH_BYTES = PHASH_BITS // 8

_MIN_SIDE_TO_HALVE = 256


class PictureStatistics(NamedTuple):
    """The statistics of one picture."""

    # The width and the height, in pixels.
    size: tuple[int, int]
    # The widest range of any colour channel.
    contrast: int
    # The SHA-256 of the pixels, so that another lossless file of them counts as the same picture.
    digest: bytes
    phash: bytes


def measure_picture(picture: Image.Image) -> PictureStatistics:
    """Return the statistics of an RGB picture."""
    # Halving a large picture evens out its noise, and leaves one small word visible.
    reduced = picture.reduce(2) if min(picture.size) >= _MIN_SIDE_TO_HALVE else picture
    contrast = max(high - low for low, high in reduced.getextrema())  # type: ignore[misc]
    digest = hashlib.sha256(picture.tobytes())
    digest.update(str(picture.size).encode())
    phash = np.packbits(imagehash.phash(reduced, hash_size=_PHASH_SIDE).hash).tobytes()
    return PictureStatistics(size=picture.size, contrast=int(contrast), digest=digest.digest(), phash=phash)
