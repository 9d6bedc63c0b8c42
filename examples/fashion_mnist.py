"""Writes Fashion-MNIST (Zalando Research, MIT licence) as InternVL data, for configs/fashion_mnist.yaml.

The four `*-ubyte.gz` files come from Debian's package `dataset-fashion-mnist`, or from
https://github.com/zalandoresearch/fashion-mnist.
"""

import argparse
import gzip
import json
from pathlib import Path

from PIL import Image

NAMES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
SIDE = 28
IMAGES_HEADER_BYTES, LABELS_HEADER_BYTES = 16, 8


def convert(images_file: Path, labels_file: Path, count: int, folder: Path) -> None:
    """Puts the first `count` photos in `folder`, with FOLDER.jsonl and the meta file FOLDER.json beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    annotation = folder.with_suffix(".jsonl")
    with gzip.open(images_file) as images, gzip.open(labels_file) as labels, annotation.open("w") as rows:
        images.seek(IMAGES_HEADER_BYTES)
        labels.seek(LABELS_HEADER_BYTES)
        for number, label in enumerate(labels.read(count)):
            Image.frombytes("L", (SIDE, SIDE), images.read(SIDE * SIDE)).save(folder / f"{number}.png")
            turns = [{"from": "human", "value": "<image>\nWhat is this?"}, {"from": "gpt", "value": NAMES[label]}]
            print(json.dumps({"image": f"{number}.png", "conversations": turns}), file=rows)
    meta = {folder.name: {"root": str(folder), "annotation": str(annotation)}}
    folder.with_suffix(".json").write_text(json.dumps(meta, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    arguments = parser.parse_args()
    for split, prefix, count in (("train", "train", 4000), ("test", "t10k", 300)):
        images, labels = (arguments.source / f"{prefix}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1"))
        for file in (images, labels):
            if not file.is_file():
                parser.error(f"no {file}. Run `apt-get install dataset-fashion-mnist`, or give --source.")
        convert(images, labels, count, arguments.output.absolute() / split)


if __name__ == "__main__":
    main()
