"""The steps that look at pictures: `ocr`, `face_blur`, `concept_balance`, and `duplicates` with `image_model`."""

import json
import random
import tarfile
import time
from collections import Counter
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from transformers import AutoImageProcessor, AutoModel

from benchmarks.made_up import write_jsonl
from benchmarks.making.common import (
    EMBEDDER,
    PHOTOS,
    SAMPLES,
    beside_library,
    curated_anew,
    description_of,
    opened,
    question_about,
    stamps,
)

FONTS = Path("/usr/share/fonts/truetype/dejavu")
# Each of these shows one face from the front or the side.
PORTRAITS = [SAMPLES / name for name in ("messi5.jpg", "basketball1.png", "left06.jpg", "right06.jpg")]


def ocr(folder: Path) -> None:
    """Print the stamps' descriptions on photos, and count those that are read back exactly."""
    from rapidocr import RapidOCR

    draws = random.Random(0)
    texts = sorted({text for stamp in stamps() if (text := description_of(stamp)) and 10 < len(text) < 30})
    rows = []
    for number, photo in enumerate(PHOTOS):
        picture = opened(photo).resize((640, 480))
        lines = draws.sample(texts, 3)
        for position, line in enumerate(lines):
            font = ImageFont.truetype(draws.choice(sorted(FONTS.glob("*.ttf"))), draws.randint(16, 32))
            corner = (draws.randint(10, 60), 40 + 150 * position)
            ImageDraw.Draw(picture).text(corner, line, "white", font, stroke_width=2, stroke_fill="black")
        picture.save(folder / f"{number}.jpg", quality=85)
        rows.append(question_about(folder / f"{number}.jpg", meta=lines))
    engine = RapidOCR(params={"Global.log_level": "error"})
    kept = beside_library(folder, rows, ["ocr"], lambda: [engine(row["image"]) for row in rows])["kept"]
    exact = sum(line in [read["text"] for read in row.get("ocr", [])] for row in kept for line in row["meta"])
    with_text = sum("Text in the image" in json.dumps(row.get("messages", "")) for row in kept)
    print(f"{exact} of {3 * len(rows)} lines are read exactly. {with_text} of {len(kept)} questions have the text.")


def faces(folder: Path) -> None:
    """Beside the few portraits, put each of scikit-image's 100 faces from LFW on a photo, at 30 to 120 pixels."""
    from facenet_pytorch import MTCNN
    from skimage.data import lfw_subset

    draws = random.Random(0)
    photos = [photo for photo in PHOTOS if photo not in PORTRAITS]
    paths_by_kind = {"portrait": PORTRAITS, "pasted face": [], "photo without one": photos}
    paths_by_kind["stamp"] = [stamp for stamp in stamps() if "people" not in stamp.parts][::4]
    for number, face in enumerate(lfw_subset()[:100]):
        picture = opened(SAMPLES / "home.jpg")
        side = draws.randint(30, 120)
        corner = (draws.randint(0, 380), draws.randint(0, 250))
        picture.paste(Image.fromarray((255 * face).astype("uint8")).resize((side, side)), corner)
        picture.save(folder / f"{number}.jpg", quality=90)
        paths_by_kind["pasted face"].append(folder / f"{number}.jpg")
    rows = [question_about(path, meta=kind) for kind, paths in paths_by_kind.items() for path in paths]
    detector = MTCNN(keep_all=True)

    def detect_all() -> None:
        for row in rows:
            if min((picture := opened(row["image"])).size) > 20:
                detector.detect(picture)

    beside_library(folder, rows, ["face_blur"], detect_all)
    blurred = Counter[str]()
    with tarfile.open(max(folder.glob("run-*")) / "out/kept/all/000000.tar") as archive:
        for member in archive:
            if member.name.endswith(".json") and (file := archive.extractfile(member)):
                row = json.load(file)
                blurred[row["meta"]] += row["curation"][-1]["score"] > 0
    print("Blurred:", ", ".join(f"{kind} {blurred[kind]} of {len(paths)}" for kind, paths in paths_by_kind.items()))


def concepts(folder: Path) -> None:
    """Mix 150 variants of one logo among the stamps and the photos."""
    draws = random.Random(0)
    logo = opened(SAMPLES / "opencv-logo.png")
    rows = [question_about(path, id="other") for path in (*stamps(), *PHOTOS)]
    for number in range(150):
        variant = logo.rotate(draws.uniform(-8, 8), fillcolor="white", expand=True)
        variant = ImageOps.expand(variant, draws.randint(0, 120), "white")
        variant.thumbnail((side := draws.randint(120, 500), side))
        variant.save(folder / f"{number}.jpg", quality=draws.randint(40, 95))
        rows.append(question_about(folder / f"{number}.jpg", id="logo"))

    @torch.inference_mode()
    def embed_all() -> None:
        model = AutoModel.from_pretrained(EMBEDDER)
        processor = AutoImageProcessor.from_pretrained(EMBEDDER)
        for start in range(0, len(rows), 32):
            model(**processor([opened(row["image"]) for row in rows[start : start + 32]], return_tensors="pt"))

    result = beside_library(folder, rows, ["concept_balance"], embed_all, repeats=1)
    print(
        f"Dropped: {dict(Counter(row['id'] for row in result['rejected']))} of 150 logos and {len(rows) - 150} others."
    )


def _cropped(picture: Image.Image, draws: random.Random) -> Image.Image:
    left, top, right, bottom = (draws.uniform(0.02, 0.2) for _ in range(4))
    width, height = picture.size
    return picture.crop(
        (round(left * width), round(top * height), round((1 - right) * width), round((1 - bottom) * height))
    )


def _padded(picture: Image.Image, draws: random.Random) -> Image.Image:
    left, top, right, bottom = (round(draws.uniform(0, 0.3) * max(picture.size)) for _ in range(4))
    return ImageOps.expand(picture, (left, top, right, bottom), draws.choice(["black", "white", "grey"]))


def leaks(folder: Path) -> None:
    """The test set is the photos and every tenth stamp. Training has edited copies, and a third of the other stamps."""
    draws = random.Random(0)
    test_pictures = {"photo": PHOTOS, "stamp": stamps()[::10]}
    innocent = [stamp for stamp in stamps() if stamp not in test_pictures["stamp"]][::3]
    rows = [question_about(stamp, id="other stamp") for stamp in innocent]
    for kind, paths in test_pictures.items():
        for path in paths:
            for edit in (_cropped, _padded):
                copy = edit(opened(path), draws)
                scale = draws.uniform(0.6, 1)
                name = folder / f"{len(rows)}.jpg"
                copy.resize((max(1, round(copy.width * scale)), max(1, round(copy.height * scale)))).save(
                    name, quality=85
                )
                rows.append(question_about(name, id=f"{edit.__name__[1:]} {kind}"))
    test_set = write_jsonl(
        folder / "test.jsonl", [question_about(path) for paths in test_pictures.values() for path in paths]
    )
    totals = Counter(row["id"] for row in rows)
    for model in (None, EMBEDDER):
        start = time.perf_counter()
        result = curated_anew(folder, rows, [{"step": "duplicates", "test_sets": str(test_set), "image_model": model}])
        found = Counter(row["id"] for row in result["rejected"] if row["step"].endswith("leaks"))
        counts = ", ".join(f"{kind} {found[kind]} of {total}" for kind, total in totals.items())
        print(f"image_model {model}: {counts}, in {time.perf_counter() - start:.1f} s")
