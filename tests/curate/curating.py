"""Runs curations, and makes what they read."""

import json
import random
from io import BytesIO

import numpy as np
import yaml
from PIL import Image, ImageDraw, ImageFont

from internvl_train import api
from internvl_train.cli.summaries import print_curation
from tests.builders import read_lines, write_source

SYLLABLES = [start + vowel for start in "bdfgklmnprstvz" for vowel in "aeiou"]
LOOP = "The cat sat on the mat. " * 9


def write_curation(folder, sources, steps=None, **settings):
    """`sources` may be the rows of a single one, whose root is `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(sources, list):
        sources = {"s": write_source(folder / "rows.jsonl", sources, folder)}
    config = {"sources": sources, "output_dir": str(folder / "out"), "cache_dir": str(folder / "cache"), **settings}
    (folder / "curate.yaml").write_text(
        yaml.safe_dump(config | ({} if steps is None else {"steps": steps}), sort_keys=False)
    )
    return folder / "curate.yaml"


def run(config, *overrides):
    result = api.curate(config, overrides)
    print_curation(result)
    return result.review_page.parent


def curated(folder, sources, steps=None, **settings):
    return run(write_curation(folder, sources, steps, **settings))


def rejected(output, name="rejected.jsonl"):
    """The step that stopped each row, by its number."""
    return {line["row"]: line["step"] for line in read_lines(output / name)}


def kept(output, source="s"):
    return [json.loads(line) for line in (output / "kept" / f"{source}.jsonl").read_bytes().splitlines()]


def scores(output, step):
    return [next((one.get("score") for one in row["curation"] if one["step"] == step), None) for row in kept(output)]


def results(output):
    """Every file that users get. The page names its folder."""
    files = (path for path in output.rglob("*") if path.is_file() and not str(path.relative_to(output)).startswith("."))
    return {
        str(path.relative_to(output)): path.read_bytes()
        .replace(bytes(output), b"")
        .replace(output.name.encode() + b": review", b"")
        for path in files
    }


def prose(seed, words=40):
    draws = random.Random(seed)
    return " ".join("".join(draws.choices(SYLLABLES, k=3)) for _ in range(words))


def photo(seed, size=(96, 64)):
    noise = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)


def disc(colour):
    picture = Image.new("RGB", (300, 200), "white")
    ImageDraw.Draw(picture).ellipse((100, 50, 200, 150), colour)
    return picture


def invoice(total):
    picture = Image.new("RGB", (800, 1100), "white")
    lines = [prose(line, 9) for line in range(25)] + [f"Total: {total}"]
    ImageDraw.Draw(picture).multiline_text((40, 40), "\n".join(lines), "black", ImageFont.load_default(16), spacing=20)
    return picture


def saved(folder, name, picture):
    picture.save(folder / name)
    return name


def encoded(picture, kind="PNG"):
    picture.save(file := BytesIO(), kind)
    return file.getvalue()
