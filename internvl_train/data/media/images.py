"""Reads image files as a person sees them: upright, on white, in 8-bit RGB."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from io import BytesIO
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from internvl_train.data.media.files import MediaFile
from internvl_train.data.media.image_quirks import (
    decode_unended_jpeg,
    grey_to_8_bits,
    late_png_exif,
    refuse_unscaled_colour,
)
from internvl_train.errors import BadSample, RowFault
from internvl_train.io.storage import open_file, read_range, refuse_if_disk_fault
from internvl_train.io.urls import is_remote

# The formats are listed, because Pillow would also open PostScript, by running it.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
MAX_PIXELS = 175_000_000
MAX_FILE_BYTES = 2**30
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
# Pillow looks for the orientation under these.
_METADATA_KEYS = frozenset({"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"})

# `MAX_PIXELS` is the limit, so Pillow's warning about its own would be a second message for one fault.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)
# Editors store their history in one text chunk, often of several MiB. Pillow's limit on all of a file's text stays.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


def refuse_if_huge(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadSample(f"{name} has {width} x {height} pixels, over the limit of {MAX_PIXELS:,}")


@contextmanager
def reporting_unreadable(name: str, noun: str) -> Iterator[None]:
    """Turn an error from opening or decoding a file into a `BadSample`, unless the disk or the system has failed."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise BadSample(f"no {noun} at {name}", RowFault.MISSING_FILE) from None
    except (OSError, ValueError) as error:
        refuse_if_disk_fault(error, name)
        kind = RowFault.FORBIDDEN_FILE if isinstance(error, PermissionError) else RowFault.DAMAGED_FILE
        raise BadSample(f"{name} cannot be read: {error}", kind) from None


@contextmanager
def _open_image(file: MediaFile) -> Iterator[ImageFile.ImageFile]:
    """Yield the image, not yet decoded. A fault in the file, also one that shows later, becomes a `BadSample`."""
    with reporting_unreadable(file.name, "image"):
        try:
            is_in_place = file.content is None and not is_remote(file.name)
            with Image.open(file.name if is_in_place else BytesIO(content_of(file)), formats=FORMATS) as image:
                refuse_if_huge(file.name, image.width, image.height)
                yield image
        except UnidentifiedImageError:
            raise BadSample(
                f"{file.name} is empty, damaged or not one of {', '.join(FORMATS)}", RowFault.DAMAGED_FILE
            ) from None
        except Image.DecompressionBombError:
            raise BadSample(f"{file.name} has more pixels than the limit of {MAX_PIXELS:,}") from None
        except (SyntaxError, RuntimeError, EOFError, struct.error) as error:
            raise BadSample(f"{file.name} cannot be read: {error}", RowFault.DAMAGED_FILE) from None


def content_of(file: MediaFile) -> bytes:
    if file.content is not None:
        return file.content
    if is_remote(file.name):
        return read_range(file.name, 0, MAX_FILE_BYTES)
    with open(file.name, "rb", buffering=0) as opened:  # noqa: PTH123 (A `Path` would take as long as the read.)
        return opened.readall()


def _orientation_of(image: Image.Image, file: MediaFile, holds_only_header: bool = False) -> int:
    """Return the EXIF orientation of an image that is open and not yet decoded."""
    if image.format == "TIFF":  # Pillow rotates it itself.
        return _UPRIGHT
    if isinstance(image, PngImagePlugin.PngImageFile) and "exif" not in image.info:
        with open_file(file.name, _HEADER_BYTES) if holds_only_header else nullcontext(image.fp) as stream:
            assert stream
            exif = late_png_exif(stream, pixels_start=image.tile[0].offset) if image.tile else None
        if exif:
            image.info["exif"] = exif
    if _METADATA_KEYS.isdisjoint(image.info):  # Most files have none.
        return _UPRIGHT
    # The base class's `getexif` is called, since PNG's would decode the file.
    orientation: int = Image.Image.getexif(image).get(ExifTags.Base.Orientation, _UPRIGHT)
    return orientation


class ImageHeader(NamedTuple):
    """A header gives an image's size once it is upright, and the EXIF orientation that makes it so."""

    width: int
    height: int
    orientation: int

    @property
    def is_stored_sideways(self) -> bool:
        return self.orientation in _SIDEWAYS


def read_header(file: MediaFile) -> ImageHeader:
    """Read an image's header. No pixel is decoded."""
    if file.content is None and is_remote(file.name):
        with suppress(BadSample, FileNotFoundError):  # Nearly every header is in the first bytes.
            start = read_range(file.name, 0, _HEADER_BYTES)
            return _read_header(MediaFile(file.name, start), holds_only_header=len(start) == _HEADER_BYTES)
    return _read_header(file, holds_only_header=False)


def _read_header(file: MediaFile, holds_only_header: bool) -> ImageHeader:
    with _open_image(file) as image:
        orientation = _orientation_of(image, file, holds_only_header)
        if orientation in _SIDEWAYS:
            return ImageHeader(image.height, image.width, orientation)
        return ImageHeader(image.width, image.height, orientation)


def image_size(file: MediaFile) -> tuple[int, int]:
    """Return the upright `(width, height)`, from the header alone."""
    return read_header(file)[:2]


def image_suffix(file: MediaFile) -> str:
    """Return the suffix, without a dot, that suits the file's content. A `.jpg` file may hold any format."""
    with _open_image(file) as image:
        image_format = str(image.format)
    return _SUFFIX_OF_FORMAT.get(image_format, image_format.lower())


def on_white(image: Image.Image) -> Image.Image:
    """Return the image in RGBA, with white behind whatever is transparent."""
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def read_image(file: MediaFile) -> Pixels:
    """Decode the image to upright RGB pixels, or raise `BadSample`."""
    with _open_image(file) as opened:
        orientation = _orientation_of(opened, file)
        has_deep_colour = opened.mode.startswith(("RGB", "LA")) and any(";16" in str(tile.args) for tile in opened.tile)
        image = _decode(opened, file)
        if has_deep_colour:
            refuse_unscaled_colour(image, file.name)
        if image.mode.startswith(("I", "F")):
            image = grey_to_8_bits(image, file.name)
        if image.has_transparency_data:
            image = on_white(image)
        if orientation in _TO_UPRIGHT:
            image = image.transpose(_TO_UPRIGHT[orientation])
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _decode(image: Image.Image, file: MediaFile) -> Image.Image:
    try:
        image.load()
    except OSError:
        whole = decode_unended_jpeg(content_of(file)) if image.format == "JPEG" else None
        if whole is None:
            raise
        return whole
    return image


def is_plain_jpeg(file: MediaFile) -> bool:
    """Return whether the file is an upright JPEG in RGB, which any program reads as we do."""
    with _open_image(file) as image:
        return image.format == "JPEG" and image.mode == "RGB" and _orientation_of(image, file) == _UPRIGHT
