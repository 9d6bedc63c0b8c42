"""Makes a page look as other scanners, copiers and years would leave it, for `data_augment: document`."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageOps
from torch import Tensor

# Each effect is drawn by itself, so about a third of the visits see the page as it is.
_CHANCE_OF_STAINS = 0.3
_CHANCE_OF_GREY = 0.2
_CHANCE_OF_INVERSION = 0.1
_CHANCE_OF_NOISE = 0.3

# Stains are drawn on a sheet of this many pixels a side, which is then stretched over the page.
_SHEET_SIZE = 96
_MAX_STAINS = 3
_STAIN_RADII = (4, 20)
# A stain lets through at least this share of red, green and blue. It is brownish, and the text under it stays legible.
_DARKEST_STAIN = np.array([0.8, 0.7, 0.55])
# The noise's standard deviation, out of 255.
_NOISE_LEVELS = (3, 12)


def age_page(pixels: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:  # [height, width, 3]
    """Stain, grey or invert the whole page, so that its tiles and its thumbnail agree."""
    has_stains, is_grey, is_inverted = rng.random(3) < (_CHANCE_OF_STAINS, _CHANCE_OF_GREY, _CHANCE_OF_INVERSION)
    if not (has_stains or is_grey or is_inverted):
        return pixels
    page = Image.fromarray(pixels)
    if has_stains:
        page = ImageChops.multiply(page, _stains(rng).resize(page.size, Image.Resampling.BILINEAR))
    if is_grey:
        page = page.convert("L").convert("RGB")
    if is_inverted:
        page = ImageOps.invert(page)
    return np.array(page)


def add_noise(tiles: Tensor, rng: np.random.Generator) -> Tensor:  # [tiles, 3, size, size], uint8
    """Add grain. It goes on the tiles, since scaling a large scan down would average it away."""
    if rng.random() >= _CHANCE_OF_NOISE:
        return tiles
    count, _, height, width = tiles.shape
    noise = rng.standard_normal((count, 1, height, width), np.float32) * np.float32(rng.uniform(*_NOISE_LEVELS))
    return (tiles.short() + torch.from_numpy(noise).round().short()).clamp_(0, 255).byte()


def _stains(rng: np.random.Generator) -> Image.Image:
    """Return a white sheet with a few soft blots."""
    sheet = Image.new("RGB", (_SHEET_SIZE, _SHEET_SIZE), "white")
    for _ in range(rng.integers(1, _MAX_STAINS, endpoint=True)):
        centre = rng.uniform(0, _SHEET_SIZE, 2)
        radii = rng.uniform(*_STAIN_RADII, 2)
        colour = 255 * (1 - rng.uniform(0.3, 1) * (1 - _DARKEST_STAIN))
        ImageDraw.Draw(sheet).ellipse([*(centre - radii), *(centre + radii)], tuple(colour.astype(int).tolist()))
    return sheet.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 3)))
