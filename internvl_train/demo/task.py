"""Draws the demo's data: one coloured shape on a square, wide or tall picture."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {"red": (215, 40, 40), "green": (40, 160, 60), "blue": (40, 80, 215), "yellow": (240, 205, 30)}
SHAPES = ("circle", "square", "triangle", "cross")
# Width over height. A square picture is one tile; the others are two and a thumbnail.
ASPECTS = (1, 1, 1, 1, 2, 0.5)


def write_split(folder: Path, name: str, count: int) -> None:
    """Writes the pictures, their rows and a meta file. The name seeds the split."""
    draws = random.Random(name)
    root, annotation, meta = folder / name, folder / f"{name}.jsonl", folder / f"{name}.json"
    root.mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(count):
        colour, shape = draws.choice(list(COLOURS)), draws.choice(SHAPES)
        _draw(colour, shape, draws).save(root / f"{number}.png")
        turns = [{"from": "human", "value": "<image>\nWhat is this?"}, {"from": "gpt", "value": f"{colour} {shape}"}]
        rows.append(json.dumps({"image": f"{number}.png", "conversations": turns}) + "\n")
    annotation.write_text("".join(rows))
    source = {"root": root.name, "annotation": annotation.name, "data_augment": True, "repeat_time": 1}
    meta.write_text(json.dumps({"shapes": source}, indent=2) + "\n")


def _draw(colour: str, shape: str, draws: random.Random) -> Image.Image:
    side, aspect = draws.randint(80, 200), draws.choice(ASPECTS)
    width, height = round(side * max(1, aspect)), round(side / min(1, aspect))
    picture = Image.new("RGB", (width, height), (draws.randint(225, 255),) * 3)
    radius = round(side * draws.uniform(0.28, 0.45))
    x, y = draws.randint(radius, width - radius), draws.randint(radius, height - radius)
    left, top, right, bottom, arm = x - radius, y - radius, x + radius, y + radius, radius // 3
    pen, fill = ImageDraw.Draw(picture), COLOURS[colour]
    if shape == "circle":
        pen.ellipse((left, top, right, bottom), fill)
    elif shape == "square":
        pen.rectangle((left, top, right, bottom), fill)
    elif shape == "triangle":
        pen.polygon([(x, top), (right, bottom), (left, bottom)], fill)
    else:
        pen.rectangle((left, y - arm, right, y + arm), fill)
        pen.rectangle((x - arm, top, x + arm, bottom), fill)
    return picture
