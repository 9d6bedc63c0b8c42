"""Decides whether one picture is a part of another: finds where it would lie, and compares the pixels there."""

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

# A line of pixels is inside the border if this share of it differs from the corner by this much, out of 255.
# Both allow for the ripples that JPEG leaves beside an edge.
_BORDER_TOLERANCE = 40
_MIN_SHARE_OF_A_LINE = 0.05
# Features are found at this size of the longer side, to which a small picture is enlarged too.
_SIDE = 512
_MAX_FEATURES = 1000
# A match counts if the next best is this much further away, as in Lowe's paper on SIFT.
_MATCH_RATIO = 0.8
_MIN_MATCHES = 5
# They must share nearly all of one picture, and some of the other: a logo on both is no leak.
_MIN_SHARE_OF_THE_PART = 0.85
_MIN_SHARE_OF_THE_WHOLE = 0.2
# Alignment is never exact, so the pixels are compared after a blur, and not at the very edge.
_BLUR_RADIUS = 3
_MARGIN_IN_RADII = 3
_MAX_PIXEL_DIFFERENCE = 40


def without_border(picture: Image.Image) -> Image.Image:
    """Cut off plain margins. Padding may be on either side, and may lie around a plain background of another colour."""
    for corner in ((0, 0), (-1, -1), (0, 0)):
        plain = Image.new("RGB", picture.size, picture.getpixel(corner))
        differs = np.asarray(ImageChops.difference(picture, plain)).max(2) > _BORDER_TOLERANCE
        (columns,), (rows,) = (np.nonzero(differs.mean(axis) > _MIN_SHARE_OF_A_LINE) for axis in (0, 1))
        if len(columns) and len(rows):
            picture = picture.crop((int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1))
    return picture


def one_is_part_of_other(first: Image.Image, second: Image.Image) -> bool:
    """Return whether the pictures are the same where they overlap, apart from their size and their borders."""
    # The coarser picture sets the detail at which they can be compared.
    coarse, fine = sorted((without_border(first), without_border(second)), key=lambda picture: max(picture.size))
    coarse_pixels = _at_common_size(coarse)
    fine_pixels = _at_common_size(fine)
    transform = _find_transform(fine_pixels, coarse_pixels)
    if transform is None:
        return False
    height, width, _ = coarse_pixels.shape
    aligned = cv2.warpAffine(fine_pixels, transform, (width, height), borderMode=cv2.BORDER_REPLICATE)
    overlap = cv2.warpAffine(np.ones(fine_pixels.shape[:2], np.uint8), transform, (width, height))

    area_of_fine = fine_pixels[..., 0].size * abs(np.linalg.det(transform[:, :2]))
    smaller_share, larger_share = sorted((overlap.sum() / overlap.size, overlap.sum() / area_of_fine))
    if larger_share < _MIN_SHARE_OF_THE_PART or smaller_share < _MIN_SHARE_OF_THE_WHOLE:
        return False
    # An enlarged picture's pixels are wider than ours, and so is their error.
    radius = _BLUR_RADIUS * max(1, _SIDE / max(coarse.size) / 2)
    kernel = np.ones((2 * round(_MARGIN_IN_RADII * radius) + 1,) * 2, np.uint8)
    inner = cv2.erode(overlap, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,)).astype(bool)
    difference = cv2.absdiff(*(cv2.GaussianBlur(pixels, (0, 0), radius) for pixels in (aligned, coarse_pixels)))
    return bool(inner.any() and difference[inner].max() <= _MAX_PIXEL_DIFFERENCE)


def _at_common_size(picture: Image.Image) -> NDArray[np.uint8]:
    scale = _SIDE / max(picture.size)
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    return np.asarray(picture.resize(size, Image.Resampling.BICUBIC))


def _find_transform(source: NDArray[np.uint8], target: NDArray[np.uint8]) -> NDArray[np.float64] | None:
    """Return the affine matrix [2, 3] under which most features of `source` fall on those of `target`, if enough do."""
    sift = cv2.SIFT.create(_MAX_FEATURES, contrastThreshold=0.02)
    source_points, source_features = sift.detectAndCompute(source, None)
    target_points, target_features = sift.detectAndCompute(target, None)
    if min(len(source_points), len(target_points)) < _MIN_MATCHES:
        return None
    nearest_two = cv2.BFMatcher().knnMatch(source_features, target_features, k=2)
    matches = [best for best, second in nearest_two if best.distance < _MATCH_RATIO * second.distance]
    if len(matches) < _MIN_MATCHES:
        return None
    transform, is_inlier = cv2.estimateAffine2D(
        np.array([source_points[match.queryIdx].pt for match in matches]),
        np.array([target_points[match.trainIdx].pt for match in matches]),
    )
    if transform is None or is_inlier.sum() < _MIN_MATCHES or not abs(np.linalg.det(transform[:, :2])) > 0:
        return None
    return np.asarray(transform, np.float64)
