"""`ocr` and `face_blur`, with their real engines, and `concept_balance`."""

from unittest.mock import patch

import numpy as np
import pytest
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageDraw, ImageFont

from internvl_train.curate.models import encoders
from internvl_train.curate.synthesis import face_blur, ocr
from internvl_train.data.media.images import read_image
from tests.builders import read_lines, row, snapshot, write_source
from tests.curate.curating import curated, kept, photo, reasons, saved, trained_on


def sign(text):
    picture = Image.new("RGB", (400, 200), "white")
    ImageDraw.Draw(picture).text((100, 120), text, "black", ImageFont.load_default(32))
    return picture


@pytest.mark.slow
def test_ocr_reads_text_and_boxes_and_the_result_trains(tmp_path):
    images = [saved(tmp_path, "a.png", photo(0)), saved(tmp_path, "b.png", sign("logo.png"))]
    rows = [
        row("<image>\n<image>\nWhich file?", "A logo.", image=images),
        row("<image>\nA line?", "Yes.", image=saved(tmp_path, "line.png", photo(1, (3000, 3)))),
        row("Text alone?", "Yes."),
    ]
    output = curated(tmp_path, rows, [{"step": "ocr", "share": 1}])
    with_text, line, _ = kept(output)
    (found,) = with_text["ocr"]
    assert (found["image"], found["text"]) == (1, "logo.png")
    left, top, right, bottom = ImageDraw.Draw(sign("")).textbbox((100, 120), "logo.png", ImageFont.load_default(32))
    # The engine's box has a margin of some pixels.
    in_pixels = np.array(found["box"]) * [0.4, 0.2, 0.4, 0.2]
    assert in_pixels == pytest.approx([left - 8, top - 8, right + 8, bottom + 8], abs=8)
    assert "ocr" not in line
    assert trained_on(output)[0].turns[0].text == "<image>\n<image>\nText in the image: logo.png\nWhich file?"


def test_ocr_text_goes_before_half_of_the_questions_and_only_once(tmp_path):
    image = saved(tmp_path, "a.png", photo(0))
    rows = [row(f"<image>\nQuestion {number}?", "A.", image=image) for number in range(200)]
    lines = [{"text": "<image>OPEN", "box": [1, 2, 3, 4]}, {"text": "9 to 5", "box": [1, 2, 3, 4]}]
    with patch.object(ocr, "read_lines", return_value=lines) as reading:
        output = curated(tmp_path, rows, ["ocr"])
        questions = [sample.turns[0].text for sample in trained_on(output)]
        assert (
            80
            < sum(question.startswith("<image>\nText in the image: OPEN | 9 to 5\nQ") for question in questions)
            < 120
        )
        assert all(len(row["ocr"]) == 2 for row in kept(output))

        reading.reset_mock()
        assert all(
            "OPEN" in sample.turns[0].text
            for sample in trained_on(curated(tmp_path, rows, [{"step": "ocr", "share": 1}]))
        )
        reading.assert_not_called()
        again = curated(tmp_path / "again", str(output / "meta.json"), [{"step": "ocr", "share": 1}])
    assert {sample.turns[0].text.count("OPEN") for sample in trained_on(again)} == {1}


@pytest.mark.slow
def test_a_face_is_blurred_and_nothing_else(tmp_path):
    (folder := tmp_path / "in").mkdir()
    portrait = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((256, 300))
    # The file is stored on its side, as a phone does.
    exif = Image.Exif()
    exif[0x0112] = 6
    portrait.rotate(90, expand=True).save(folder / "face.png", exif=exif)
    rows = [
        row("<image>\nWho?", "An officer.", image="face.png"),
        row("<image>\nWhat?", "A blur.", image=saved(folder, "plain.png", photo(0))),
        row("<image>\nWhat?", "A line.", image=saved(folder, "thin.png", photo(0, (300, 5)))),
        row("<video>\nWho?", "An officer.") | {"video": ["face.png"]},
    ]
    sources = {"s": write_source(folder / "rows.jsonl", rows, folder)}
    before = snapshot(folder)
    output = curated(tmp_path, sources, ["face_blur"])

    blurred, plain, _ = trained_on(output)
    pixels = read_image(blurred.images[0])
    changed_rows, changed_columns = np.nonzero((pixels != np.asarray(portrait)).any(2))
    # Her eyes, nose and mouth lie between x 95 and 165, and y 85 and 150.
    assert 40 < changed_columns.min() < 95 and 165 < changed_columns.max() < 220
    assert 10 < changed_rows.min() < 85 and 150 < changed_rows.max() < 210
    assert face_blur.FaceBlur().find_faces(Image.fromarray(pixels)) == []
    assert plain.images[0].content == before[folder / "plain.png"]
    assert before[folder / "face.png"] not in (output / "kept/s/000000.tar").read_bytes()
    assert "a video shows a face" in reasons(output, "undecided.jsonl")[0]
    assert snapshot(folder) == before


def by_red_value(model_name, pictures):
    """Embed each picture as one of 256 directions at right angles."""
    return np.eye(256, dtype=np.float32)[[picture.getpixel((0, 0))[0] for picture in pictures]]


def rows_of(folder, concepts):
    names = {red: saved(folder, f"{red}.png", Image.new("RGB", (8, 8), (red, 0, 0))) for red in set(concepts)}
    return [row("<image>\nWhat?", str(red), image=names[red]) for red in concepts]


def test_a_concept_that_is_far_too_frequent_is_thinned_and_its_source_named(tmp_path, capsys):
    sources = {
        "s": write_source(tmp_path / "s.jsonl", [*rows_of(tmp_path, range(200)), row("Text?", "Yes.")], tmp_path),
        "shop": write_source(tmp_path / "shop.jsonl", rows_of(tmp_path, [0] * 99 + [1] * 30), tmp_path),
    }
    with patch.object(encoders, "embed_pictures", by_red_value):
        output = curated(tmp_path, sources, ["concept_balance"])
    assert (
        "100 samples look like row 1 of s.jsonl (source `s`), 99% from `shop`, 1% from `s`" in capsys.readouterr().out
    )
    answers = [sample.turns[1].text for sample in trained_on(output)]
    assert (answers.count("0"), answers.count("1"), len(answers)) == (50, 31, 280)

    # New limits need no model.
    output = curated(tmp_path, sources, [{"step": "concept_balance", "max_samples": 20}])
    assert len(read_lines(output / "rejected.jsonl")) == 80 + 11


def test_data_that_is_about_a_few_things_is_not_thinned(tmp_path):
    with patch.object(encoders, "embed_pictures", by_red_value):
        output = curated(tmp_path, rows_of(tmp_path, [0] * 200 + [1] * 100 + [2] * 60 + [3, 4, 5]), ["concept_balance"])
    assert reasons(output) == []
