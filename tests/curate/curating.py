"""Runs curations, reads their results, and makes the texts and pictures that they examine."""

import json
import random
from io import BytesIO

import numpy as np
import yaml
from PIL import Image, ImageDraw, ImageFont

from internvl_train import api
from internvl_train.cli.summaries import print_curation
from internvl_train.config import read_meta
from internvl_train.data.sources.reading import read_source
from tests.builders import read_lines, write_source

SYLLABLES = [start + vowel for start in "bdfgklmnprstvz" for vowel in "aeiou"]
# The `loops` step drops this answer.
LOOP = "The cat sat on the mat. " * 9


def write_curation(folder, sources, steps=None, **settings):
    """Write a config and return its path. `sources` may be the rows of a single source, `s`, rooted at `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(sources, list):
        sources = {"s": write_source(folder / "rows.jsonl", sources, folder)}
    config = {"sources": sources, "output_dir": str(folder / "out"), "cache_dir": str(folder / "cache"), **settings}
    if steps is not None:
        config["steps"] = steps
    path = folder / "curate.yaml"
    path.write_text(yaml.safe_dump(config, sort_keys=False))
    return path


def run(config, *overrides):
    """Curate and print as the command does, and return the output folder."""
    result = api.curate(config, overrides)
    print_curation(result)
    return result.review_page.parent


def curated(folder, sources, steps=None, **settings):
    """Write a config, run it, and return the output folder."""
    return run(write_curation(folder, sources, steps, **settings))


def rejected(output, name="rejected.jsonl"):
    """Return the name of the step that stopped each row, by the row's number."""
    return {line["row"]: line["step"] for line in read_lines(output / name)}


def stopped(output):
    """Do the same for the rows that were dropped and those that are held for review."""
    return rejected(output) | rejected(output, "undecided.jsonl")


def kept(output, source="s"):
    """Return the kept rows of a JSONL source."""
    return [json.loads(line) for line in (output / "kept" / f"{source}.jsonl").read_bytes().splitlines()]


def scores(output, step):
    """Return the score that the step gave each kept row, or None where it gave none."""

    def score_of(row):
        return next((event.get("score") for event in row["curation"] if event["step"] == step), None)

    return [score_of(row) for row in kept(output)]


def results(output):
    """Return the content of every file that users get, by its relative path, to compare two output folders."""
    contents = {}
    for path in output.rglob("*"):
        name = str(path.relative_to(output))
        if path.is_file() and not name.startswith("."):
            # The review page names its folder, in its text and in its title.
            content = path.read_bytes().replace(bytes(output), b"")
            contents[name] = content.replace(output.name.encode() + b": review", b"")
    return contents


def prose(seed, words=40):
    """Return made-up words, which share next to nothing with those of another seed."""
    draws = random.Random(seed)
    return " ".join("".join(draws.choices(SYLLABLES, k=3)) for _ in range(words))


def photo(seed, size=(96, 64)):
    """Return a picture of smooth noise, which is the same at any size."""
    noise = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)


def disc(colour):
    picture = Image.new("RGB", (300, 200), "white")
    ImageDraw.Draw(picture).ellipse((100, 50, 200, 150), colour)
    return picture


def invoice(total):
    """Return a page of text, which differs from another only in its total."""
    picture = Image.new("RGB", (800, 1100), "white")
    lines = [prose(line, 9) for line in range(25)] + [f"Total: {total}"]
    ImageDraw.Draw(picture).multiline_text((40, 40), "\n".join(lines), "black", ImageFont.load_default(16), spacing=20)
    return picture


def saved(folder, name, picture):
    """Save the picture, and return its name for a row to use."""
    picture.save(folder / name)
    return name


def encoded(picture, kind="PNG"):
    """Return the bytes of the picture's file."""
    file = BytesIO()
    picture.save(file, kind)
    return file.getvalue()


def exchanges(output, source="s"):
    """Return the texts of the turns of each kept sample that a step has made."""
    made = [row for row in kept(output, source) if any("origin" in event for event in row["curation"])]
    return [
        [turn.get("content", turn.get("value")) for turn in row.get("messages") or row["conversations"]] for row in made
    ]


def reasons(output, name="rejected.jsonl"):
    return [line["reason"] for line in read_lines(output / name)]


def trained_on(output):
    """Return the samples that training reads from the result, which must all be usable."""
    skipped = []
    samples = [
        sample
        for name, source in read_meta(output / "meta.json").items()
        for sample in read_source("Reading", name, source, output.parent / "cache", lambda _, row: row.sample, skipped)
    ]
    assert not skipped
    return samples
