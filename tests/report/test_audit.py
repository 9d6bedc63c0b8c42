"""The page of `audit`, and the text that it renders."""

import re
from pathlib import Path
from unittest.mock import patch

import matplotlib
import numpy as np
import pytest
from PIL import Image

from internvl_train.errors import UserError
from internvl_train.report import audit_samples
from tests.builders import read_lines, row, write_source, write_truncated_image
from tests.curate.curating import prose, saved, trained_on
from tests.launching import command

FONTS = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
# The first has Latin and Cyrillic letters, the second only Latin ones, and neither has Chinese.
FONT_OPTIONS = ["--fonts", FONTS / "DejaVuSans.ttf", "--fonts", FONTS / "cmr10.ttf"]
RUSSIAN = "Это очень красивая картинка с большой собакой"


def by_colour(model_name, pictures):
    colours = np.array([picture.getpixel((0, 0)) for picture in pictures], np.float32)
    return colours / np.linalg.norm(colours, axis=1, keepdims=True)


def by_length(model_name, texts):
    return np.eye(64, dtype=np.float32)[[len(text) % 64 for text in texts]]


@pytest.fixture
def audit(tmp_path):
    def coloured(channel, count):
        colours = [np.roll([200, number, 0], channel).tolist() for number in range(count)]
        names = [
            saved(tmp_path, f"{channel}-{n}.png", Image.new("RGB", (9, 9), tuple(c))) for n, c in enumerate(colours)
        ]
        return [row("<image>\nWhat is the colour of this picture?", prose(name, 1), image=name) for name in names]

    texts = [row('"><script>alert(1)</script>', RUSSIAN), row("这是什么颜色的图片？", "这是一张红色的图片。")]
    broken = row("<image>\nWhat?", "Cut.", image=write_truncated_image(tmp_path / "cut.png"))
    write_source(tmp_path / "train.jsonl", [*coloured(0, 12), *coloured(1, 4), *texts, broken, "not JSON"])
    write_source(tmp_path / "test.jsonl", coloured(0, 3) + coloured(2, 6))

    def run(*options):
        with patch.multiple(audit_samples, embed_pictures=by_colour, embed_texts=by_length):
            printed = command(
                "audit",
                tmp_path / "train.jsonl",
                "--output",
                tmp_path / "audit.html",
                "--cache-dir",
                tmp_path / "cache",
                *options,
            )
        return printed, (tmp_path / "audit.html").read_text(encoding="utf-8")

    return run


def cells_of(page, table_id):
    table = page.partition(f'<table id="{table_id}">')[2].partition("</table>")[0]
    rows = [re.findall(r"<td.*?>(.*?)</td>", line, re.DOTALL) for line in table.split("<tr")[2:]]
    return [[re.sub("<.*?>", "", cell) for cell in cells] for cells in rows]


def places_on(page, map_id):
    panel = page.partition(f'id="{map_id}">')[2].partition("</div>")[0]
    return np.array(re.findall(r"left: ([\d.]+)%; top: ([\d.]+)%", panel), float)


def test_the_page_has_the_map_the_concepts_and_the_fonts(tmp_path, audit):
    _, page = audit("--validation", tmp_path / "test.jsonl", *FONT_OPTIONS)
    assert cells_of(page, "sources") == [["train", "training", "18", "18", "2"], ["test", "validation", "9", "9", "0"]]
    training, validation = places_on(page, "image-training"), places_on(page, "image-validation")
    gaps = np.linalg.norm(validation[:, None] - training, axis=2).min(1)
    assert (len(training), len(places_on(page, "text-training"))) == (16, 18)
    # Validation's red pictures lie among training's, and its blue ones apart.
    assert gaps[:3].max() < gaps[3:].min() / 2
    assert [cells[:3] for cells in cells_of(page, "image-concepts")] == [
        ["75.0%", "12", "train 100%"],
        ["25.0%", "4", "train 100%"],
    ]
    languages = {cells[0]: cells[2:] for cells in cells_of(page, "languages")}
    assert (languages["English"][0], languages["Russian"][:2], languages["Chinese"][0]) == (
        "2",
        ["1", "DejaVuSans"],
        "0",
    )
    assert "红" in languages["Chinese"][2]
    assert "<script" not in page


def test_languages_with_few_fonts_are_rendered_as_a_source(tmp_path, audit):
    printed, _ = audit(*FONT_OPTIONS, "--min-fonts", 2, "--render", tmp_path / "text")
    assert "Chinese is not rendered" in printed
    (rendered,) = read_lines(tmp_path / "text" / "rows.jsonl")
    assert (rendered["answer"], rendered["meta"]) == (RUSSIAN, {"language": "Russian", "font": "DejaVuSans.ttf"})
    ink = np.asarray(Image.open(tmp_path / "text" / rendered["image"])) < 128
    assert ink.any()
    assert ink.sum() == ink[5:-5, 5:-5].sum()
    assert trained_on(tmp_path / "text")[0].turns[1].text == RUSSIAN


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fonts", "nowhere"], "no font at"),
        (["--fonts", __file__], "cannot be read as a font"),
        (["--render", "new"], "needs fonts"),
        ([*FONT_OPTIONS, "--render", FONTS], "already exists"),
    ],
)
def test_bad_options_are_named(audit, options, message):
    with pytest.raises(UserError, match=message):
        audit(*options)
