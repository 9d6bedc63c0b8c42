"""With a model, cropped and padded test pictures are found, and pictures that only look alike stay."""

from unittest.mock import patch

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from internvl_train.curate.duplicates import edited_leaks
from tests.builders import row, write_source
from tests.curate.curating import curated, rejected, saved


def scene(seed):
    noise = np.random.default_rng(seed).integers(256, size=(18, 24, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((320, 240), Image.Resampling.BICUBIC)


def test_cropped_and_padded_test_pictures_go(tmp_path):
    edited = scene(0)
    ImageDraw.Draw(edited).rectangle((100, 100, 160, 160), "white")
    with_logo = scene(1)
    with_logo.paste(scene(0).crop((0, 0, 100, 100)))
    pictures = [
        scene(0).crop((40, 20, 290, 200)).resize((200, 144)),
        ImageOps.expand(scene(0), (90, 0, 10, 60), "black"),
        ImageOps.expand(scene(0).crop((60, 0, 320, 220)), 30, "white"),
        scene(1),
        edited,
        with_logo,
    ]
    rows = [
        row(f"<image>\nWhat is {n}?", "A blur.", image=saved(tmp_path, f"{n}.jpg", picture))
        for n, picture in enumerate(pictures)
    ]
    test_row = row("<image>\nWhat is 1?", "Noise.", image=saved(tmp_path, "test.png", scene(0)))
    step = {"step": "duplicates", "test_sets": {"test": write_source(tmp_path / "test.jsonl", [test_row], tmp_path)}}
    assert rejected(curated(tmp_path, rows, [step])) == {}

    # This model takes all pictures for the same, so the pixels must tell them apart.
    with patch.object(edited_leaks, "embed_pictures", lambda name, pictures: np.ones((len(pictures), 1), np.float32)):
        step["image_model"] = "any"
        assert rejected(curated(tmp_path, rows, [step])) == dict.fromkeys((1, 2, 3), "duplicates.edited_leaks")
        assert rejected(curated(tmp_path, rows, [step | {"leaks": "question"}])) == {2: "duplicates.edited_leaks"}
