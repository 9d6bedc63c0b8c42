"""The rules on a sample's pictures, which are its images and a few frames of each video."""

import re
from typing import ClassVar

import numpy as np
from PIL import Image

from internvl_train.config.field_types import Count, NonNegative
from internvl_train.curate.image_statistics import BLANK_CONTRAST
from internvl_train.curate.item import Item
from internvl_train.curate.step import Step
from internvl_train.curate.verdicts import SKIP, Verdict, drop, keep

_TILE_SIDE = 448
_ASKS_FOR_A_COLOUR = re.compile(
    r"\b(?:what|which) colou?r is (?:this|it|shown|(?:this|the) (?:image|picture))\W*$|(?:这|图片?)是什么颜色",
    re.IGNORECASE,
)
_SAYS_BLANK = re.compile(
    # "The page appears to be blank", "the image is entirely black"
    r"\b(?:image|picture|page|photo|screen|video) (?:is|appears(?: to be)?) "
    r"(?:(?:\w+ ){0,2}(?:blank|empty)|(?:completely|entirely|all|solid) \w+)\b"
    # "A blank page", "a solid red colour"
    r"|\b(?:blank|(?:solid|plain|uniform) \w+) (?:image|picture|page|screen|colou?r)\b"
    # "No text", and the Chinese for "blank", "solid colour", "all black" and "all white"
    r"|\bno (?:visible )?text\b|空白|纯色|全[黑白]",
    re.IGNORECASE,
)


class Tiny(Step):
    """Drops a sample with a tiny picture, or a document with only tiny ones. The score is the shortest side."""

    # The defaults are low, since one line of a formula is low and wide, and MNIST has 28 pixels.
    min_short_side: Count = 5
    min_long_side: Count = 17

    NEEDS_TEXT: ClassVar[bool] = False

    def examine(self, item: Item) -> Verdict:
        if not item.has_media:
            return SKIP
        sizes = [statistics.size for statistics in item.picture_statistics]
        tiny_sizes = [size for size in sizes if min(size) < self.min_short_side or max(size) < self.min_long_side]
        shortest_side = min(min(size) for size in sizes)
        # An icon does not spoil a whole web page.
        if tiny_sizes and (len(tiny_sizes) == len(sizes) or not item.sample.is_document):
            width, height = tiny_sizes[0]
            return drop(f"an image has only {width} x {height} pixels", shortest_side)
        return keep(shortest_side)


class Blank(Step):
    """Drops a sample whose pictures are each one colour, unless its text is about that. The score is the contrast.

    One empty page among others, or a fade to black, is not a fault.
    """

    contrast: Count = BLANK_CONTRAST

    NEEDS_TEXT: ClassVar[bool] = False

    def examine(self, item: Item) -> Verdict:
        if not item.has_media:
            return SKIP
        contrast = max(statistics.contrast for statistics in item.picture_statistics)
        if contrast > self.contrast:
            return keep(contrast)
        if any(map(_SAYS_BLANK.search, item.answers)) or any(map(_ASKS_FOR_A_COLOUR.search, item.questions)):
            return keep(contrast)
        return drop("the picture is all one colour", contrast)


class Blurred(Step):
    """Drops a sample with no sharp picture. The score is the variance of the sharpest picture's Laplacian.

    It is off by default: soft clip art, skies, scans and enlarged small pictures have no sharp edges either.
    """

    at_least: NonNegative = 100

    NEEDS_TEXT: ClassVar[bool] = False

    def examine(self, item: Item) -> Verdict:
        if not item.has_media:
            return SKIP
        sharpness = max(map(_laplacian_variance, item.pictures()))
        if sharpness < self.at_least:
            return drop(f"the Laplacian's variance is {sharpness:.3g}", sharpness)
        return keep(sharpness)


def _laplacian_variance(picture: Image.Image) -> float:
    """Measure sharpness at the size of one tile, so that a sharp photo of many pixels does not pass for blurred."""
    grey = picture.convert("L")
    grey.thumbnail((_TILE_SIDE, _TILE_SIDE))
    padded = np.pad(np.asarray(grey, np.float32), 1, "edge")  # [height + 2, width + 2]
    four_neighbours = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    laplacian = four_neighbours - 4 * padded[1:-1, 1:-1]
    return float(laplacian.var())
