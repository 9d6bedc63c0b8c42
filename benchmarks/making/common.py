"""The real files, and the timing that these benchmarks share."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.curations import Row, curated
from internvl_train.data.media.files import MediaFile
from internvl_train.data.media.images import read_image

STAMPS = Path("/usr/share/tuxpaint/stamps")
OPENCV = Path("/usr/share/doc/opencv-doc")
SAMPLES = OPENCV / "examples/data"
PHOTO_NAMES = (
    "aero1.jpg aloeL.jpg apple.jpg baboon.jpg basketball1.png board.jpg box_in_scene.png building.jpg butterfly.jpg "
    "chicky_512.png fruits.jpg graf1.png home.jpg left.jpg leuvenA.jpg messi5.jpg orange.jpg rubberwhale1.png "
    "smarties.png squirrel_cls.jpg starry_night.jpg stuff.jpg sudoku.png"
)
PHOTOS = [SAMPLES / name for name in PHOTO_NAMES.split()]
EMBEDDER = "facebook/dinov2-small"

_run_numbers = itertools.count()


def stamps() -> list[Path]:
    return sorted(path for path in STAMPS.rglob("*.png") if path.with_suffix(".txt").exists())


def description_of(stamp: Path, language: str | None = None) -> str | None:
    """A stamp's text file has its English description, and then lines like `de.utf8=...`."""
    english, *others = stamp.with_suffix(".txt").read_text(encoding="utf-8").splitlines() or [""]
    translations = dict(line.split(".utf8=", 1) for line in others if ".utf8=" in line)
    return (translations.get(language) if language else english) or None


def opened(path: Path | str) -> Image.Image:
    return Image.fromarray(read_image(MediaFile(str(path))))


def question_about(image: Path, **fields: Any) -> Row:
    return {"image": str(image), "question": "What is this?", "answer": image.stem, **fields}


def curated_anew(folder: Path, rows: list[Row], steps: list[Any]) -> dict[str, list[Row]]:
    """Curate with nothing stored."""
    run_folder = folder / f"run-{next(_run_numbers)}"
    run_folder.mkdir()
    return curated(run_folder, rows, steps)


def beside_library(
    folder: Path, rows: list[Row], steps: list[Any], library: Callable[[], object], repeats: int = 2
) -> dict[str, list[Row]]:
    """Time a whole curation and a plain loop over the library in turn, print their best, and return the result."""
    ours = []
    theirs = []
    for _ in range(repeats):
        start = time.perf_counter()
        library()
        theirs.append(time.perf_counter() - start)
        start = time.perf_counter()
        result = curated_anew(folder, rows, steps)
        ours.append(time.perf_counter() - start)
    added = min(ours) / min(theirs) - 1
    print(f"{len(rows)} rows: {min(ours):.2f} s, and the library alone {min(theirs):.2f} s ({added:+.0%})")
    return result
