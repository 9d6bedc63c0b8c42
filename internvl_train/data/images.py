"""Image files as a person sees them: upright, on white, in 8-bit RGB."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from internvl_train.errors import BadSample

# A list, because pillow would also open PostScript, by running it.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
NO_IMAGE = "no image at"

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Image.Image, int]]:
    """Yields the image, not yet decoded, and its EXIF orientation."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            # pillow turns a TIFF itself. PNG's own `getexif` would decode the file, hence the base class's.
            exif = {} if image.format == "TIFF" else Image.Image.getexif(image)
            yield image, exif.get(ExifTags.Base.Orientation, 1)
    except (FileNotFoundError, NotADirectoryError):
        raise BadSample(f"{NO_IMAGE} {path}") from None
    except UnidentifiedImageError:
        raise BadSample(f"{path} is empty, damaged or not one of {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadSample(f"{path} cannot be read: {error}") from None


def image_size(path: Path) -> tuple[int, int]:
    """The upright `(width, height)`, from the header alone."""
    with _opened(path) as (image, orientation):
        return (image.height, image.width) if orientation in _SIDEWAYS else image.size


def read_image(path: Path) -> NDArray[np.uint8]:  # [height, width, 3]
    with _opened(path) as (image, orientation):
        if image.mode == "F":
            raise BadSample(f"{path} holds floating-point pixels of unknown range; save it with 8 or 16 bits")
        if image.mode.startswith("I"):  # `convert` would clip 16-bit grey to white
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if orientation in _TO_UPRIGHT:
            image = image.transpose(_TO_UPRIGHT[orientation])
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))
