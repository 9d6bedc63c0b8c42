"""Writes Fashion-MNIST (Zalando Research, MIT licence) as InternVL data, for configs/fashion_mnist.yaml.

The four `*-ubyte.gz` files come from Debian's package `dataset-fashion-mnist`, or from
https://github.com/zalandoresearch/fashion-mnist.
"""

import argparse
import gzip
import json
import random
from pathlib import Path
from typing import NamedTuple

from PIL import Image

CLASS_NAMES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
IMAGE_SIZE = 28
# After its header, an IDX file holds one byte for each pixel or label.
IMAGES_HEADER_BYTES = 16
LABELS_HEADER_BYTES = 8


class Split(NamedTuple):
    """A part of the data set, and how many of its first photos are used."""

    name: str
    file_prefix: str
    photos: int


SPLITS = (Split("train", "train", 4000), Split("test", "t10k", 300))


def convert(images_file: Path, labels_file: Path, count: int, folder: Path, scramble: bool = False) -> None:
    """Put the first `count` photos in `folder`, with FOLDER.jsonl and the meta file FOLDER.json beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    pixel_order = list(range(IMAGE_SIZE * IMAGE_SIZE))
    if scramble:
        random.Random(0).shuffle(pixel_order)
    annotation = folder.with_suffix(".jsonl")
    with gzip.open(images_file) as images, gzip.open(labels_file) as labels, annotation.open("w") as rows:
        images.seek(IMAGES_HEADER_BYTES)
        labels.seek(LABELS_HEADER_BYTES)
        for number, label in enumerate(labels.read(count)):
            pixels = images.read(IMAGE_SIZE * IMAGE_SIZE)
            pixels = bytes(pixels[position] for position in pixel_order)
            Image.frombytes("L", (IMAGE_SIZE, IMAGE_SIZE), pixels).save(folder / f"{number}.png")
            turns = [
                {"from": "human", "value": "<image>\nWhat is this?"},
                {"from": "gpt", "value": CLASS_NAMES[label]},
            ]
            print(json.dumps({"image": f"{number}.png", "conversations": turns}), file=rows)
    meta = {folder.name: {"root": str(folder), "annotation": str(annotation)}}
    folder.with_suffix(".json").write_text(json.dumps(meta, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--scramble", action="store_true", help="Shuffle the pixels, alike in every photo.")
    arguments = parser.parse_args()
    for split in SPLITS:
        images_file = arguments.source / f"{split.file_prefix}-images-idx3-ubyte.gz"
        labels_file = arguments.source / f"{split.file_prefix}-labels-idx1-ubyte.gz"
        for file in (images_file, labels_file):
            if not file.is_file():
                parser.error(f"no {file}. Run `apt-get install dataset-fashion-mnist`, or give --source.")
        convert(images_file, labels_file, split.photos, arguments.output.absolute() / split.name, arguments.scramble)


if __name__ == "__main__":
    main()
