"""Image files as a person sees them: upright, on white, in 8-bit RGB."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from internvl_train.data.sources.containers.record import MAX_ROW_BYTES
from internvl_train.data.sources.sample import File
from internvl_train.errors import BadSample, RowFault
from internvl_train.io.storage import read_range, refuse_if_disk_fault
from internvl_train.io.urls import is_remote, redacted

# A list, because pillow would also open PostScript, by running it.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
MAX_PIXELS = 175_000_000
_HEADER_BYTES = 2**16

Pixels = NDArray[np.uint8]  # [height, width, 3]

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


# Ours is the limit, and one message for it is enough.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def refuse_if_huge(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadSample(f"{redacted(name)} has {width} x {height} pixels, over the limit of {MAX_PIXELS:,}")


def fault_of_unreadable(error: Exception) -> RowFault:
    """Return the kind of fault that it is if opening or decoding a file raised this."""
    return RowFault.FORBIDDEN_FILE if isinstance(error, PermissionError) else RowFault.DAMAGED_FILE


@contextmanager
def _opened(file: File) -> Iterator[tuple[Image.Image, int]]:
    """Yields the image, not yet decoded, and its EXIF orientation."""
    try:
        content = (
            read_range(file.name, 0, MAX_ROW_BYTES) if file.content is None and is_remote(file.name) else file.content
        )
        with Image.open(file.name if content is None else BytesIO(content), formats=FORMATS) as image:
            refuse_if_huge(file.name, *image.size)
            # pillow turns a TIFF itself. PNG's own `getexif` would decode the file, hence the base class's.
            exif = {} if image.format == "TIFF" else Image.Image.getexif(image)
            yield image, exif.get(ExifTags.Base.Orientation, 1)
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


def image_size(file: File) -> tuple[int, int]:
    """The upright `(width, height)`, from the header alone."""
    if file.content is None and is_remote(file.name):
        with suppress(BadSample, FileNotFoundError):  # Nearly every header is in the first bytes.
            return image_size(File(file.name, read_range(file.name, 0, _HEADER_BYTES)))
    with _opened(file) as (image, orientation):
        return (image.height, image.width) if orientation in _SIDEWAYS else image.size


def image_suffix(file: File) -> str:
    """By content, since `.jpg` files hold all kinds."""
    with _opened(file) as (image, _):
        kind = str(image.format)
    return {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2"}.get(kind, kind.lower())


def on_white(image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def read_image(file: File) -> Pixels:
    with _opened(file) as (image, orientation):
        if image.mode == "F":
            raise BadSample(
                f"{redacted(file.name)} holds floating-point pixels of unknown range; save it with 8 or 16 bits"
            )
        if image.mode.startswith("I"):  # `convert` would clip 16-bit grey to white
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = on_white(image)
        if orientation in _TO_UPRIGHT:
            image = image.transpose(_TO_UPRIGHT[orientation])
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))
