"""Images are read as a viewer shows them, and are tiled as upstream InternVL tiles them."""

import csv

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import load_file

from internvl_train.data import tile_grid
from internvl_train.data.media import images
from internvl_train.data.media.files import MediaFile
from internvl_train.data.media.tiles import TileShape, cut_tiles, jpeg_augment
from internvl_train.errors import BadSample
from internvl_train.model.formats.preprocessing import Preprocessing
from tests.builders import REFERENCE, REFERENCES


def image_size(path):
    return images.image_size(MediaFile(str(path)))


def read_image(path):
    return images.read_image(MediaFile(str(path)))


def load_tiles(path, max_tiles, size):
    return cut_tiles(read_image(path), max_tiles, size)


def test_grids_are_upstreams():
    with (REFERENCES / "tile_grids.csv").open() as file:
        cases = [tuple(map(int, case.values())) for case in csv.DictReader(file)]
    assert len(cases) == 408
    assert [tile_grid(*case[:3]) for case in cases] == [case[3:] for case in cases]
    widths, heights, limits, columns, rows = np.array(cases).T
    thumbnails = np.where(columns * rows > 1, 1, 0)
    assert (TileShape(448, 256).count(widths, heights, limits) == columns * rows + thumbnails).all()


def test_tiles_are_upstreams_within_resampling_error():
    mean, std = (torch.tensor(values)[:, None, None] for values in (Preprocessing.mean, Preprocessing.std))
    expected = (load_file(REFERENCE / "expected.safetensors")["multi-image.pixel_values"] * std + mean) * 255
    tiles = torch.cat([load_tiles(REFERENCE / "images" / name, 3, 56) for name in ("a.png", "c.png")])
    assert tiles.dtype == torch.uint8
    assert (tiles - expected.round()).abs().max() <= 2


def test_augmentation_is_seeded_jpeg_noise():
    tiles = load_tiles(REFERENCE / "images" / "a.png", 6, 56)
    first, again, other = (jpeg_augment(tiles, np.random.default_rng(seed)) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert 0 < (first.float() - tiles).abs().mean() < 30


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_are_upright_and_the_header_agrees(tmp_path, suffix, orientation):
    upright = np.zeros((32, 64, 3), np.uint8)
    upright[:16, :16] = 255
    sideways = upright.transpose(1, 0, 2)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [sideways, sideways[::-1], sideways[::-1, ::-1], sideways[:, ::-1]]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"photo.{suffix}"
    Image.fromarray(stored[orientation - 1]).save(path, exif=exif)
    assert image_size(path) == (64, 32)
    assert np.abs(read_image(path).astype(int) - upright).mean() < 2


def palette_image(**info):
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    image.info |= info
    return image


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("RGBA", (8, 8), (255, 0, 0, 0)), "clear.png", (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 128)), "half.png", (127, 127, 127)),
        (Image.new("LA", (8, 8), (0, 0)), "grey.png", (255, 255, 255)),
        (palette_image(), "palette.png", (10, 200, 30)),
        (palette_image(transparency=1), "clear.gif", (255, 255, 255)),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "print.jpg", (0, 255, 255)),
        (Image.new("I;16", (8, 8), 0x8000), "deep.png", (128, 128, 128)),
        (Image.new("1", (8, 8), 1), "scan.png", (255, 255, 255)),
    ],
)
def test_every_mode_has_the_colour_that_a_viewer_shows(tmp_path, image, name, colour):
    image.save(tmp_path / name)
    assert np.abs(read_image(tmp_path / name).astype(int) - colour).max() <= 1


def test_postscript_is_not_opened(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "program.png", "EPS")
    with pytest.raises(BadSample, match="not one of"):
        image_size(tmp_path / "program.png")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 60_000])
@pytest.mark.parametrize("read", [image_size, read_image])
def test_a_decompression_bomb_is_refused_from_its_header(tmp_path, side, read):
    # The file has no pixels at all, so any attempt to decode it would fail with another reason.
    (tmp_path / "bomb.ppm").write_bytes(b"P6 %d %d 255 " % (side, side))
    with pytest.raises(BadSample, match="limit of 175,000,000"):
        read(tmp_path / "bomb.ppm")
