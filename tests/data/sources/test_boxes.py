"""Objects and boxes in other conventions become InternVL's, on the upright picture."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from internvl_train.errors import BadSample
from tests.data.preparing import parse
from tests.data.sources.plain_rows import messages

ANSWER = "<ref>door</ref><box>[[100, 250, 500, 750]]</box>"


@pytest.fixture
def answer_of(tmp_path):
    """Its rows have an image of 50 x 50 and one of 400 x 80, or only the second."""
    Image.new("RGB", (400, 80)).save(tmp_path / "wide.png")
    Image.new("RGB", (50, 50)).save(tmp_path / "square.png")

    def answer(text, objects=None, images=("wide.png",), **settings):
        fields = messages("?", text, images=list(images), objects=objects)
        return parse(fields, root=str(tmp_path), **settings).turns[-1].text

    return answer


@pytest.mark.parametrize(
    "objects",
    [
        {"ref": ["door"], "bbox": [[40, 20, 200, 60]]},
        {"ref": ["door"], "bbox": [[0.1, 0.25, 0.5, 0.75]], "bbox_type": "norm1"},
        {"ref": ["door"], "bbox": [[0.1, 0.25, 0.5, 0.75]], "bbox_type": None},
        {"ref": ["door"], "bbox": [[100, 250, 500, 750]], "bbox_type": "norm1000"},
        {"ref": ["door"], "bbox": [[80, 40, 400, 120]], "width": 800, "height": 160},
        '[{"caption": "door", "bbox": [40, 20, 200, 60], "bbox_type": "real", "image": 0}]',
    ],
)
def test_objects_fill_their_tags(answer_of, objects):
    assert answer_of("<ref-object><bbox>", objects) == ANSWER


def test_a_box_is_measured_on_the_image_that_it_names(answer_of):
    objects = {"bbox": [[40, 20, 200, 60], [0, 0, 25, 51]], "image_id": [1, 0]}
    answer = answer_of("<bbox> <bbox>", objects, images=["square.png", "wide.png"], ignore_fields=["image_id"])
    assert answer == "<box>[[100, 250, 500, 750]]</box> <box>[[0, 0, 500, 1000]]</box>"


@pytest.mark.parametrize(("units", "box"), [("pixels", "(40,20),(200,60)"), ("fractions", "[[0.1, 0.25, 0.5, .75]]")])
def test_boxes_in_the_text_are_converted_if_the_source_names_their_units(answer_of, units, box):
    written = f"<ref>door</ref><box>{box}</box>"
    assert answer_of(written, box_units=units) == ANSWER
    assert answer_of(written) == written


def test_two_numbers_are_a_point(answer_of):
    assert answer_of("<bbox>", {"bbox": [[40, 20]]}) == "<point>[[100, 250]]</point>"


def test_other_markup_stays(answer_of):
    assert answer_of("<bbox>1 2 3 4</bbox>") == "<bbox>1 2 3 4</bbox>"


@pytest.mark.parametrize(
    ("objects", "reason"),
    [
        (None, "1 <bbox> tags, and `objects` has 0"),
        ({"bbox": [[1, 2, 3, 4]] * 2}, "has 2"),
        ({"bbox": [[300, 20, 50, 30]]}, "ends before it starts"),
        ({"bbox": [[100, 250, 500, 750]]}, "not within its picture, which is 400 x 80"),
        ({"bbox": [[10, 20, 30]]}, r"not \[x1"),
        ({"bbox": [[1, 2, 3, 4]], "bbox_format": "xywh"}, "convention of the boxes"),
        ({"bbox": [[1, 2, 3, 4]], "image_id": [1]}, "on image 1"),
        ({"bbox": [[1, 2, 3, 4]], "bbox_type": "xywh"}, "`bbox_type`"),
        ({"bbox": [[1, 2, 3, 4]], "width": 80, "height": 400}, "for a picture of 80 x 400"),
    ],
)
def test_a_box_that_cannot_be_right_makes_its_row_bad(answer_of, objects, reason):
    with pytest.raises(BadSample, match=reason):
        answer_of("<bbox>", objects)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_box_is_on_the_upright_photo(tmp_path, answer_of, orientation):
    stored = np.zeros((100, 200), np.uint8)
    stored[10:40, 20:120] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(stored).save(tmp_path / "photo.png", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "photo.png"))
    expected = [round(1000 * edge / size) for edge, size in zip(upright.getbbox(), upright.size * 2, strict=True)]
    conventions = [{"bbox": [list(upright.getbbox())]}]
    if upright.size != (200, 100):  # Only then does the stated size show that the tool did not turn the photo.
        conventions.append({"bbox": [[20, 10, 120, 40]], "width": 200, "height": 100})
    for objects in conventions:
        assert answer_of("<bbox>", objects, images=["photo.png"]) == f"<box>{json.dumps([expected])}</box>"
