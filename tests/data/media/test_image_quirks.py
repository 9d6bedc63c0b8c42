"""Odd image files give the picture that their author saw, and damaged ones still fail."""

import re
import zlib
from io import BytesIO

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from internvl_train.data.media.files import MediaFile
from internvl_train.data.media.images import image_size, read_image
from internvl_train.errors import BadSample
from tests.data.writers import serving

NOISE = np.random.default_rng(0).integers(0, 256, (150, 250, 3), np.uint8)


def encoded(pixels, image_format, **options):
    Image.fromarray(pixels).save(file := BytesIO(), image_format, **options)
    return file.getvalue()


def decoded(content):
    return read_image(MediaFile("file", content))


@pytest.mark.parametrize(("dtype", "image_format"), [(np.uint16, "PNG"), (np.uint16, "TIFF"), (np.int32, "TIFF")])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_deep_grey_is_scaled_from_the_bits_that_it_uses(dtype, image_format, bits):
    grey = NOISE[..., 0]
    deep = np.round(grey / 255 * (2**bits - 1)).astype(dtype)
    assert np.array_equal(decoded(encoded(deep, image_format))[..., 0], grey)


@pytest.mark.parametrize("level", [-1000, 70_000])
def test_grey_beyond_16_bits_is_refused(level):
    with pytest.raises(BadSample, match="32-bit pixels"):
        decoded(encoded(np.full((8, 8), level, np.int32), "TIFF"))


def test_colour_of_12_bits_in_16_is_refused():
    def as_png(levels):
        encoder = av.CodecContext.create("png", "w")
        encoder.height, encoder.width, encoder.pix_fmt = 150, 250, "rgb48be"
        return bytes(encoder.encode(av.VideoFrame.from_ndarray(levels, "rgb48be"))[0])

    assert np.array_equal(decoded(as_png(NOISE.astype(np.uint16) * 257)), NOISE)
    with pytest.raises(BadSample, match="bit depth of 16"):
        decoded(as_png(NOISE.astype(np.uint16) * 16))


def test_exif_after_a_pngs_pixels_counts_on_disk_in_a_row_and_on_a_server(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 8
    chunk = b"eXIf" + exif.tobytes()[len(b"Exif00") :]
    sideways = encoded(np.rot90(NOISE, -1), "PNG")
    end = sideways.rindex(b"IEND") - 4
    content = sideways[:end] + (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + sideways[end:]
    (tmp_path / "a.png").write_bytes(content)
    with serving(tmp_path) as server:
        for file in (MediaFile(str(tmp_path / "a.png")), MediaFile("a", content), MediaFile(f"{server.url}/a.png")):
            assert image_size(file) == (250, 150)
            assert np.array_equal(read_image(file), NOISE)


def test_pixels_that_spell_the_exif_chunks_name_are_pixels():
    pixels = np.frombuffer(b"\0\0\0\4eXIf" * 8, np.uint8).reshape(4, 16)
    assert np.array_equal(decoded(encoded(pixels, "PNG", compress_level=0))[..., 0], pixels)


def test_a_png_may_hold_long_text():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("history", "undo " * 10**6, zip=True)
    assert np.array_equal(decoded(encoded(NOISE, "PNG", pnginfo=text)), NOISE)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
@pytest.mark.parametrize("pixels", [NOISE, NOISE[..., 0]], ids=["colour", "grey"])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixel_data(pixels, options):
    whole = encoded(pixels, "JPEG", **options)
    for missing in (1, 2):
        assert np.array_equal(decoded(whole[:-missing]), decoded(whole))
    # A cut just before a scan or a restart marker leaves no half-read block to give it away.
    before_markers = [marker.start() for marker in re.finditer(rb"\xff[\xd0-\xd7\xda\xc4]", whole)]
    for length in (*before_markers, *range(700, len(whole) - 8, len(whole) // 15), len(whole) - 8):
        with pytest.raises(BadSample):
            decoded(whole[:length])
