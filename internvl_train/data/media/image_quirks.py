"""Reads the image files that viewers show well and that Pillow alone does not."""

import re
import zlib
from io import SEEK_END, BytesIO
from typing import IO

import numpy as np
from PIL import Image

from internvl_train.errors import BadSample

# EXIF data has at most 64 KiB, and a few small chunks may follow it.
_PNG_TAIL_BYTES = 2**16 + 2**12
_PNG_CHUNK_FRAME = 12
# Sensors and scanners give so many bits, and store them in 16 or 32 without scaling them.
_BIT_DEPTHS = (8, 10, 12, 14, 16)

_JPEG_END = b"\xff\xd9"
_JPEG_RESTARTS = [bytes([0xFF, code]) for code in range(0xD0, 0xD8)]
_JPEG_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")
_JPEG_PROGRESSIVE_FRAME = b"\xff\xc2\x00"
_COEFFICIENTS_PER_BLOCK = 64
_FILLER_BYTES = 64


def late_png_exif(file: IO[bytes], pixels_start: int) -> bytes | None:
    """Return the EXIF data that follows a PNG's pixels. Pillow finds it only by decoding them.

    A chunk is its length, its type, its data, and a checksum of the type and the data. All but the data have 4 bytes.
    """
    size = file.seek(0, SEEK_END)
    if _ends_with_its_pixels(file, first_chunk=pixels_start - 8, end_chunk=size - _PNG_CHUNK_FRAME):
        return None
    file.seek(max(0, size - _PNG_TAIL_BYTES))
    tail = file.read()
    type_start = tail.rfind(b"eXIf")
    if type_start < 4:
        return None
    data_start = type_start + 4
    data_stop = data_start + int.from_bytes(tail[type_start - 4 : type_start])
    checksum = zlib.crc32(tail[type_start:data_stop]).to_bytes(4)
    return tail[data_start:data_stop] if tail[data_stop : data_stop + 4] == checksum else None


def _ends_with_its_pixels(file: IO[bytes], first_chunk: int, end_chunk: int) -> bool:
    """Tell in two small reads that no chunk follows the pixels. Writers cut those into chunks of one length."""
    file.seek(first_chunk)
    stride = int.from_bytes(file.read(4)) + _PNG_CHUNK_FRAME
    last_chunk = first_chunk + max(0, end_chunk - 1 - first_chunk) // stride * stride
    file.seek(last_chunk)
    header = file.read(8)
    return header[4:] == b"IDAT" and last_chunk + int.from_bytes(header[:4]) + _PNG_CHUNK_FRAME == end_chunk


def grey_to_8_bits(image: Image.Image, name: str) -> Image.Image:
    """Scale a grey image of 16 or 32 bits from the fewest bits that hold its brightest pixel. `convert` would clip."""
    if image.mode == "F":
        raise BadSample(f"{name} holds floating-point pixels of unknown range; save it with 8 or 16 bits")
    levels = np.asarray(image)
    darkest = int(levels.min())
    brightest = int(levels.max())
    if darkest < 0 or brightest.bit_length() > _BIT_DEPTHS[-1]:
        raise BadSample(f"{name} has 32-bit pixels from {darkest} to {brightest}; save it with a bit depth of 8 or 16")
    depth = next(depth for depth in _BIT_DEPTHS if brightest.bit_length() <= depth)
    return Image.fromarray((levels >> (depth - 8)).astype(np.uint8))


def refuse_unscaled_colour(image: Image.Image, name: str) -> None:
    """Refuse colour of 10 or 12 bits that is stored in 16. Pillow keeps only the high byte, which is nearly black."""
    brightest = int(np.asarray(image.convert("RGB")).max())
    if 0 < brightest < 2 ** (12 - 8):
        raise BadSample(f"{name} has a bit depth of 16, but uses at most 12 bits, and is nearly black; save it with 8")


def decode_unended_jpeg(content: bytes) -> Image.Image | None:
    """Return the pixels of a JPEG that lacks only its end marker, or None if it lacks pixel data too.

    The decoder would fill in what is missing without a word. So the file is ended in two ways, with different filler
    bytes. If both give the same pixels, the decoder needed none of the filler.
    """
    content = content.removesuffix(b"\xff")  # This would be half of the end marker.
    versions = []
    for filler_byte in (b"\x00", b"\x95"):
        filler = filler_byte * _FILLER_BYTES
        # A file may be cut just before a restart marker, and the decoder then looks for that one.
        ending = filler + b"".join(restart + filler for restart in _JPEG_RESTARTS) + _JPEG_END
        image = Image.open(BytesIO(content + ending), formats=["JPEG"])
        image.load()
        versions.append(image)
    first, second = versions
    if first.tobytes() != second.tobytes():
        return None
    if first.info.get("progressive") and not _has_all_scans(content, len(first.getbands())):
        return None
    return first


def _has_all_scans(content: bytes, components: int) -> bool:
    """Return whether a progressive JPEG has a scan for the last bit of every coefficient of every component."""
    finished_coefficients = 0
    # The search starts at the last frame, because a thumbnail is a JPEG within the header.
    for scan in _JPEG_SCAN.finditer(content, content.rfind(_JPEG_PROGRESSIVE_FRAME)):
        header = content[scan.end() : scan.end() + scan[0][-1] - 2]
        components_in_scan, *_, first, last, bit_positions = header
        lowest_bit = bit_positions & 0x0F
        if lowest_bit == 0:
            finished_coefficients += components_in_scan * (last - first + 1)
    return finished_coefficients == components * _COEFFICIENTS_PER_BLOCK
