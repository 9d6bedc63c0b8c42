"""`data_augment: document`."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from internvl_train.data.media.document_augmentation import add_noise, age_page
from internvl_train.errors import UserError
from tests.builders import row, write_source
from tests.data.preparing import contents, prepare


@pytest.fixture
def page():
    """It is white, with black lines, and a red stamp in its corner."""
    picture = Image.new("RGB", (120, 160), "white")
    for top in range(20, 160, 10):
        ImageDraw.Draw(picture).line((0, top, 120, top), "black")
    picture.paste("red", (0, 0, 10, 10))
    return picture


def test_each_effect_comes_as_often_as_documented_and_the_text_stays_legible(page):
    pixels = np.asarray(page)
    effects = []
    for seed in range(1500):
        rng = np.random.default_rng(seed)
        aged = age_page(pixels, rng)
        brightness = aged.mean(axis=2)
        ink, paper = brightness[20::10], brightness[25::10]
        assert np.abs(ink - paper).min() > 150
        tiles = torch.full((2, 3, 28, 28), 128, dtype=torch.uint8)
        noise = add_noise(tiles, rng).float() - 128
        assert noise.std() < 14 and noise.mean().abs() < 2
        effects.append(
            [np.ptp(brightness[11:19]) + np.ptp(paper) > 0, np.ptp(aged[0, 0]) == 0, ink.min() > 200, noise.any()]
        )
    assert np.mean(effects, axis=0) == pytest.approx([0.3, 0.2, 0.1, 0.3], abs=0.05)


def test_it_is_seeded_and_differs_from_visit_to_visit(tmp_path, page):
    page.save(tmp_path / "page.png")
    source = write_source(tmp_path / "rows.jsonl", [row("Read.", "Lines.", image="page.png")], tmp_path)

    def visits(augmentation):
        overrides = [f"data.sources.s.data_augment={augmentation}", "train.max_steps=20"]
        return [tiles for _, tiles in contents(prepare(tmp_path, source, *overrides)[1])]

    assert visits("document") == visits("document") != visits("true")
    assert 5 < len(set(visits("document"))) < 20
    assert visits("false")[0] in visits("document")
    with pytest.raises(UserError, match="data_augment: must be true, false or `document`"):
        visits("documents")
