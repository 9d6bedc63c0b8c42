"""Draws the demo's data: one coloured shape on a square, wide or tall image."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "What is this?"

_COLOURS = {"red": (215, 40, 40), "green": (40, 160, 60), "blue": (40, 80, 215), "yellow": (240, 205, 30)}
_SHAPES = ("circle", "square", "triangle", "cross")
# These are width over height. A square image becomes one tile, and the others two tiles and a thumbnail.
_ASPECT_RATIOS = (1, 1, 1, 1, 2, 0.5)


def write_split(folder: Path, name: str, count: int) -> None:
    """Write `count` images to NAME/, their rows to NAME.jsonl, and the meta file NAME.json. The name is the seed."""
    rng = random.Random(name)
    root = folder / name
    root.mkdir(parents=True, exist_ok=True)
    lines = []
    for number in range(count):
        colour = rng.choice(list(_COLOURS))
        shape = rng.choice(_SHAPES)
        _draw_image(colour, shape, rng).save(root / f"{number}.png")
        turns = [{"from": "human", "value": f"<image>\n{QUESTION}"}, {"from": "gpt", "value": f"{colour} {shape}"}]
        lines.append(json.dumps({"image": f"{number}.png", "conversations": turns}) + "\n")
    annotation = folder / f"{name}.jsonl"
    annotation.write_text("".join(lines))
    source = {"root": root.name, "annotation": annotation.name, "data_augment": True, "repeat_time": 1}
    (folder / f"{name}.json").write_text(json.dumps({"shapes": source}, indent=2) + "\n")


def _draw_image(colour: str, shape: str, rng: random.Random) -> Image.Image:
    """Draw the shape at a random size and position, on a light grey image of a random size."""
    short_side = rng.randint(80, 200)
    aspect_ratio = rng.choice(_ASPECT_RATIOS)
    width = round(short_side * max(1, aspect_ratio))
    height = round(short_side / min(1, aspect_ratio))
    grey = rng.randint(225, 255)
    image = Image.new("RGB", (width, height), (grey, grey, grey))

    radius = round(short_side * rng.uniform(0.28, 0.45))
    centre_x = rng.randint(radius, width - radius)
    centre_y = rng.randint(radius, height - radius)
    left = centre_x - radius
    top = centre_y - radius
    right = centre_x + radius
    bottom = centre_y + radius

    draw = ImageDraw.Draw(image)
    fill = _COLOURS[colour]
    if shape == "circle":
        draw.ellipse((left, top, right, bottom), fill)
    elif shape == "square":
        draw.rectangle((left, top, right, bottom), fill)
    elif shape == "triangle":
        draw.polygon([(centre_x, top), (right, bottom), (left, bottom)], fill)
    else:
        half_thickness = radius // 3
        draw.rectangle((left, centre_y - half_thickness, right, centre_y + half_thickness), fill)
        draw.rectangle((centre_x - half_thickness, top, centre_x + half_thickness, bottom), fill)
    return image
