"""How well `curate`'s `similarity` tells a picture's own caption from another's.

    python -m benchmarks.swapped META ...

Each is an InternVL meta file of one source, with one image in each row and a caption as its first answer.
"""

import random
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.curations import curated, rows_of
from benchmarks.made_up import chat_row

MOST_PICTURES = 400


def main(metas: list[Path]) -> None:
    for meta in metas:
        draws, pairs = random.Random(0), [(row["image"], row["conversations"][1]["value"]) for row in rows_of(meta)]
        pairs = draws.sample(pairs, min(len(pairs), MOST_PICTURES))
        swapped = [(image, draws.choice([other for _, other in pairs if other != caption])) for image, caption in pairs]
        rows = [chat_row("Describe the picture.", caption, image=image) for image, caption in pairs + swapped]
        with tempfile.TemporaryDirectory() as folder:
            kept = curated(Path(folder), rows, [{"step": "similarity", "at_least": -1}])["kept"]
        true, false = np.array([row["curation"][0]["score"] for row in kept]).reshape(2, -1)
        area = (np.sign(true[:, None] - false).mean() + 1) / 2
        print(f"{meta}: {len(true)} pictures, AUC {area:.3f}, medians {np.median(true):.3f} and {np.median(false):.3f}")
        for threshold in np.arange(-1, 8) / 100:
            lost, caught = (true < threshold).mean(), (false < threshold).mean()
            print(f"  at {threshold:.2f}: {lost:.1%} of true lost, {caught:.1%} of swapped caught")


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
