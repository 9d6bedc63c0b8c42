"""One core's time from a JPEG file to a pack's tiles, beside upstream's way with pillow.

python -m benchmarks.images
"""

import random
import tempfile
from functools import partial
from io import BytesIO
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import normalize, to_tensor

from benchmarks.made_up import jpeg
from benchmarks.timing import median_seconds
from internvl_train.data.media.files import MediaFile
from internvl_train.data.media.images import read_image
from internvl_train.data.media.tile_grids import tile_grid
from internvl_train.data.media.tiles import JPEG_QUALITIES, cut_tiles, jpeg_augment
from internvl_train.model.formats.preprocessing import Preprocessing

SIZES = [(640, 480), (1700, 2200), (4032, 3024)]
SIDE, MAX_TILES = 448, 12


def upstream(path: Path, augment: bool) -> Tensor:
    image = Image.open(path).convert("RGB")
    columns, rows = tile_grid(*image.size, MAX_TILES)
    grid = image.resize((columns * SIDE, rows * SIDE))
    corners = [(column * SIDE, row * SIDE) for row in range(rows) for column in range(columns)]
    tiles = [*(grid.crop((x, y, x + SIDE, y + SIDE)) for x, y in corners), image.resize((SIDE, SIDE))]
    tensors = []
    for tile in tiles:
        if augment:
            tile.save(file := BytesIO(), "JPEG", quality=random.choice(JPEG_QUALITIES))
            tile = Image.open(file)
        tensors.append(normalize(to_tensor(tile), Preprocessing.mean, Preprocessing.std))
    return torch.stack(tensors)


def ours(path: Path, augment: bool) -> Tensor:
    """They are normalised on the GPU."""
    tiles = cut_tiles(read_image(MediaFile(str(path))), MAX_TILES, SIDE)
    return jpeg_augment(tiles, np.random.default_rng()) if augment else tiles


def main() -> None:
    torch.set_num_threads(1)
    ratios: dict[bool, list[float]] = {False: [], True: []}
    print("| Image | Upstream, ms | Ours | Upstream, augmenting | Ours |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for width, height in SIZES:
            path, cells = Path(folder) / "image.jpg", [f"{width} x {height}"]
            path.write_bytes(jpeg(width, height))
            for augment, measured in ratios.items():
                seconds = median_seconds({way.__name__: partial(way, path, augment) for way in (upstream, ours)}, 15)
                measured.append(seconds["upstream"] / seconds["ours"])
                cells += [f"{one * 1000:.0f}" for one in seconds.values()]
            print(f"| {' | '.join(cells)} |")
    print("Geometric mean: {:.2f} times, and {:.2f} when augmenting".format(*map(geometric_mean, ratios.values())))


if __name__ == "__main__":
    main()
