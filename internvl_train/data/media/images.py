"""Reads image files as a person sees them: upright, on white, in 8-bit RGB."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from internvl_train.data.sources.containers.record import MAX_ROW_BYTES
from internvl_train.data.sources.sample import MediaFile
from internvl_train.errors import BadSample, RowFault
from internvl_train.io.storage import read_range, refuse_if_disk_fault
from internvl_train.io.urls import is_remote, redacted

# The formats are listed, because Pillow would also open PostScript, by running it.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
MAX_PIXELS = 175_000_000
_HEADER_BYTES = 2**16
# Every other format's suffix is its name in lower case.
_SUFFIX_OF_FORMAT = {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2"}

Pixels = NDArray[np.uint8]  # [height, width, 3]

# These numbers are the values of the EXIF orientation tag.
_UPRIGHT = 1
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

# `MAX_PIXELS` is the limit, so Pillow's warning about its own would be a second message for one fault.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def refuse_if_huge(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadSample(f"{redacted(name)} has {width} x {height} pixels, over the limit of {MAX_PIXELS:,}")


def fault_of_unreadable(error: Exception) -> RowFault:
    """Return the kind of fault for an error that opening or decoding a file raised."""
    return RowFault.FORBIDDEN_FILE if isinstance(error, PermissionError) else RowFault.DAMAGED_FILE


@contextmanager
def _open_image(file: MediaFile) -> Iterator[tuple[Image.Image, int]]:
    """Yield the image, not yet decoded, and its EXIF orientation. A fault in the file becomes a `BadSample`."""
    try:
        content = file.content
        if content is None and is_remote(file.name):
            content = read_range(file.name, 0, MAX_ROW_BYTES)
        with Image.open(file.name if content is None else BytesIO(content), formats=FORMATS) as image:
            refuse_if_huge(file.name, image.width, image.height)
            # Pillow rotates a TIFF itself. The base class's `getexif` is called, since PNG's would decode the file.
            exif = {} if image.format == "TIFF" else Image.Image.getexif(image)
            yield image, exif.get(ExifTags.Base.Orientation, _UPRIGHT)
    except (FileNotFoundError, NotADirectoryError):
        raise BadSample(f"no image at {redacted(file.name)}", RowFault.MISSING_FILE) from None
    except UnidentifiedImageError:
        raise BadSample(
            f"{redacted(file.name)} is empty, damaged or not one of {', '.join(FORMATS)}", RowFault.DAMAGED_FILE
        ) from None
    except Image.DecompressionBombError:
        raise BadSample(f"{redacted(file.name)} has more pixels than the limit of {MAX_PIXELS:,}") from None
    except (OSError, ValueError, SyntaxError, RuntimeError, EOFError, struct.error) as error:
        refuse_if_disk_fault(error, file.name)
        raise BadSample(f"{redacted(file.name)} cannot be read: {error}", fault_of_unreadable(error)) from None


def image_size(file: MediaFile) -> tuple[int, int]:
    """Return the upright `(width, height)`, from the header alone."""
    if file.content is None and is_remote(file.name):
        with suppress(BadSample, FileNotFoundError):  # Nearly every header is in the first bytes.
            return image_size(MediaFile(file.name, read_range(file.name, 0, _HEADER_BYTES)))
    with _open_image(file) as (image, orientation):
        return (image.height, image.width) if orientation in _SIDEWAYS else image.size


def image_suffix(file: MediaFile) -> str:
    """Return the suffix, without a dot, that suits the file's content. A `.jpg` file may hold any format."""
    with _open_image(file) as (image, _):
        image_format = str(image.format)
    return _SUFFIX_OF_FORMAT.get(image_format, image_format.lower())


def on_white(image: Image.Image) -> Image.Image:
    """Return the image in RGBA, with white behind whatever is transparent."""
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def read_image(file: MediaFile) -> Pixels:
    """Decode the image to upright RGB pixels, or raise `BadSample`."""
    with _open_image(file) as (image, orientation):
        if image.mode == "F":
            raise BadSample(
                f"{redacted(file.name)} holds floating-point pixels of unknown range; save it with 8 or 16 bits"
            )
        if image.mode.startswith("I"):
            # `convert` would clip 16-bit grey to white, so the high byte is taken.
            grey = np.asarray(image).clip(0, np.iinfo(np.uint16).max)
            image = Image.fromarray((grey >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = on_white(image)
        if orientation in _TO_UPRIGHT:
            image = image.transpose(_TO_UPRIGHT[orientation])
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))
