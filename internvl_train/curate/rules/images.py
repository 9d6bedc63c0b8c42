"""Rules on pictures."""

import re

import numpy as np
from PIL import Image

from internvl_train.config.schema import Count, NonNegative
from internvl_train.curate.image_statistics import BLANK_CONTRAST
from internvl_train.curate.item import Item
from internvl_train.curate.step import SKIP, Step, Verdict, drop, keep

_SHARPNESS_SIDE = 448
_ASKS_FOR_A_COLOUR = re.compile(
    r"\b(?:what|which) colou?r is (?:this|it|shown|(?:this|the) (?:image|picture))\W*$|(?:这|图片?)是什么颜色",
    re.IGNORECASE,
)
_SAYS_BLANK = re.compile(
    r"\b(?:image|picture|page|photo|screen|video) (?:is|appears(?: to be)?) "
    r"(?:(?:\w+ ){0,2}(?:blank|empty)|(?:completely|entirely|all|solid) \w+)\b"
    r"|\b(?:blank|(?:solid|plain|uniform) \w+) (?:image|picture|page|screen|colou?r)\b"
    r"|\bno (?:visible )?text\b|空白|纯色|全[黑白]",
    re.IGNORECASE,
)


class Tiny(Step):
    # One line of a formula is low and wide, and MNIST has 28 pixels.
    min_short_side: Count = 5
    min_long_side: Count = 17

    def examine(self, item: Item) -> Verdict:
        if not item.has_media:
            return SKIP
        sizes = [glance.size for glance in item.glances]
        tiny = [size for size in sizes if min(size) < self.min_short_side or max(size) < self.min_long_side]
        score = min(map(min, sizes))
        # An icon does not spoil a whole web page.
        if tiny and (len(tiny) == len(sizes) or not item.sample.is_document):
            return drop(f"an image has only {tiny[0][0]} x {tiny[0][1]} pixels", score)
        return keep(score)


class Blank(Step):
    """One empty page among others, or a fade to black, is not a fault."""

    contrast: Count = BLANK_CONTRAST

    def examine(self, item: Item) -> Verdict:
        if not item.has_media:
            return SKIP
        contrast = max(glance.contrast for glance in item.glances)
        if contrast > self.contrast:
            return keep(contrast)
        is_meant = any(map(_SAYS_BLANK.search, item.answers)) or any(map(_ASKS_FOR_A_COLOUR.search, item.questions))
        return keep(contrast) if is_meant else drop("the picture is all one colour", contrast)


class Blurred(Step):
    """Off by default: soft clip art, skies, scans and enlarged small pictures have no sharp edges either."""

    at_least: NonNegative = 100

    def examine(self, item: Item) -> Verdict:
        if not item.has_media:
            return SKIP
        score = max(map(_laplacian_variance, item.pictures()))
        return drop(f"the Laplacian's variance is {score:.3g}", score) if score < self.at_least else keep(score)


def _laplacian_variance(picture: Image.Image) -> float:
    """At the size of one tile, so that a sharp photo of many pixels does not pass for a blurred one."""
    grey = picture.convert("L")
    grey.thumbnail((_SHARPNESS_SIDE, _SHARPNESS_SIDE))
    pixels = np.pad(np.asarray(grey, np.float32), 1, "edge")
    around = pixels[:-2, 1:-1] + pixels[2:, 1:-1] + pixels[1:-1, :-2] + pixels[1:-1, 2:]
    return float((around - 4 * pixels[1:-1, 1:-1]).var())
