"""Writes a row's objects and boxes in InternVL's form: `<ref>cat</ref><box>[[x1, y1, x2, y2]]</box>`, from 0 to 1000.

A box is on the upright picture, as a viewer shows it. For a box in pixels, the image's header is read here.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from internvl_train.config import Source
from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.media.images import ImageHeader, read_header
from internvl_train.data.sources.rows.fields import Fields, RowFields
from internvl_train.data.sources.rows.messages import Message, substitute
from internvl_train.data.sources.rows.tally import FieldTally
from internvl_train.data.sources.rows.values import as_list, as_number, as_objects, as_text, structured
from internvl_train.errors import BadSample
from internvl_train.safe_text import quoted
from internvl_train.tokens import BOX_OVERSHOOT, BOX_SCALE

_REF_TAG = "<ref-object>"
_BOX_TAG = "<bbox>"
_NUMBERS_IN_BOX_TAGS = re.compile(r"<box>([-+\deE.,;()\[\]\s]+)</box>")
_STARTS_WITH_A_FRACTION = re.compile(r"<box>[(\[\s]*0?\.\d")
_NUMBER = re.compile(r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
# The size of the picture, in each of the units that are not pixels.
_SIZE_BY_UNIT = {"norm1": 1, "norm_1": 1, "fractions": 1, "norm1000": BOX_SCALE, "norm_1000": BOX_SCALE}
_PIXEL_UNITS = ("real", "pixels")
_SAME_SHAPE_TOLERANCE = 0.02


class _Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float


class _Point(_Box):
    """A point is measured as a box of no size."""


class _Frame(NamedTuple):
    """A frame is what a box's numbers are measured in: the size of the picture, and how that is to be turned."""

    width: float
    height: float
    exif_orientation: int = 1


class _Pictures:
    """Gives the frame of each of a row's images, and reads each header once."""

    def __init__(self, images: Sequence[MediaFile]) -> None:
        self._images = images
        self._headers: dict[int, ImageHeader] = {}

    def frame(self, unit: str, number: Any, stated_size: tuple[float, float] | None = None) -> _Frame:
        if type(number) is not int or not 0 <= number < len(self._images):
            raise BadSample(
                f"a box is on image {quoted(number, 20)}, counted from 0, and the row has {len(self._images)}"
            )
        if unit in _SIZE_BY_UNIT:
            return _Frame(_SIZE_BY_UNIT[unit], _SIZE_BY_UNIT[unit])
        if unit not in _PIXEL_UNITS:
            raise BadSample(f"`bbox_type` is {quoted(unit, 40)}, not real, norm1 or norm1000")
        if number not in self._headers:
            self._headers[number] = read_header(self._images[number])
        header = self._headers[number]
        if stated_size is None:
            return _Frame(header.width, header.height)
        width, height = stated_size
        if _has_same_shape(width / height, header.width / header.height):
            return _Frame(width, height)
        if header.is_stored_sideways and _has_same_shape(height / width, header.width / header.height):
            return _Frame(width, height, header.orientation)  # The labelling tool did not turn the photo.
        raise BadSample(
            f"the boxes are for a picture of {width:g} x {height:g}, and the image has {header.width} x {header.height}"
        )


def _has_same_shape(aspect_ratio: float, other: float) -> bool:
    return abs(aspect_ratio / other - 1) <= _SAME_SHAPE_TOLERANCE


def write_boxes(messages: list[Message], text: str, row: RowFields, media: Sequence[MediaFile | Video]) -> None:
    """Convert the boxes in the text if the source has `box_units`, and fill in ms-swift's tags from `objects`.

    `text` is that of all the messages.
    """
    if "<" not in text or (messages[-1].is_document and "objects" not in row.values and not row.source.box_units):
        return
    images = [part for part in media if isinstance(part, MediaFile)]
    if unit := row.source.box_units:
        _convert_written_boxes(messages, unit, images)
    elif "<box>" in text and _STARTS_WITH_A_FRACTION.search(text):
        row.tally.notes.add("some boxes are from 0 to 1, and are learned so; `box_units: fractions` converts them")
    # With a closing tag, `<bbox>` is some other markup, which is the author's own.
    has_box_tags = _BOX_TAG in text and ("objects" in row.values or "</bbox>" not in text)
    if not has_box_tags and _REF_TAG not in text:
        return
    objects = _take_objects(row)
    if _REF_TAG in text:
        refs = [f"<ref>{as_text(ref, 'a `ref`')}</ref>" for ref in _take_list(objects, "ref")]
        _fill_tags(messages, _REF_TAG, refs, tags=text.count(_REF_TAG))
    if has_box_tags:
        _fill_tags(messages, _BOX_TAG, list(_box_texts(objects, _Pictures(images))), tags=text.count(_BOX_TAG))


def named_boxes(objects: Any, images: Sequence[MediaFile]) -> list[tuple[str, list[int]]]:
    """Return each box in a row's `objects` that has a name, from 0 to 1000. The row's text need not use them."""
    if not objects or not images:
        return []
    fields = _take_objects(RowFields({"objects": objects}, Source.model_construct(annotation=[]), FieldTally()))
    names = _take_list(fields, "ref")
    if not names:
        return []
    texts = list(_box_texts(fields, _Pictures(images)))
    if len(names) != len(texts):
        return []
    return [
        (as_text(name, "a `ref`"), box)
        for name, text in zip(names, texts, strict=True)
        if text.startswith("<box>")
        for box in json.loads(text.removeprefix("<box>").removesuffix("</box>"))
    ]


def _take_objects(row: RowFields) -> Fields:
    """Return `objects` as one list for each field. Older rows have one object for each box instead."""
    objects = structured(row.take("objects")) or {}
    if not isinstance(objects, dict):
        items = [row.nested(item, "`objects`") for item in as_objects(objects, "objects")]
        objects = {
            "ref": [item.take("caption", "ref") for item in items],
            "bbox": [item.take("bbox") for item in items],
            "bbox_type": [item.take("bbox_type") for item in items],
            "image_id": [item.take("image", "image_id") or 0 for item in items],
        }
    return row.nested(objects, "`objects`")


def _take_list(objects: Fields, name: str) -> list[Any]:
    value = objects.take(name)
    return [] if value is None else as_list(value)


def _fill_tags(messages: list[Message], tag: str, texts: list[str], tags: int) -> None:
    if tags != len(texts):
        raise BadSample(f"the text has {tags} {tag} tags, and `objects` has {len(texts)} for them")
    remaining = iter(texts)
    for message in messages:
        substitute(message, re.compile(tag), lambda _: next(remaining))


def _box_texts(objects: Fields, pictures: _Pictures) -> Iterator[str]:
    """Yield the text for each item of `bbox`, which is a box or a list of boxes."""
    items = [_boxes_in(item) for item in _take_list(objects, "bbox")]
    units = _take_list(objects, "bbox_type") or [None]
    image_numbers = objects.take("image_id") or 0
    if not isinstance(image_numbers, list):
        image_numbers = [image_numbers] * len(items)
    stated_size = _take_size(objects)
    # Boxes in pixels would all lie within the first one.
    are_fractions = all(max(box) <= 1 + BOX_OVERSHOOT for boxes in items for box in boxes)
    default_unit = "norm1" if are_fractions else "real"
    for position, boxes in enumerate(items):
        unit = str(units[min(position, len(units) - 1)] or default_unit)
        image_number = image_numbers[position] if position < len(image_numbers) else 0
        yield _in_box_tags(boxes, pictures.frame(unit, image_number, stated_size))


def _take_size(objects: Fields) -> tuple[float, float] | None:
    stated = [objects.take("width"), objects.take("height")]
    if not any(stated):
        return None
    width, height = map(as_number, stated)
    if not width or not height:
        raise BadSample(f"the `width` and `height` of `objects` are {quoted(stated, 40)}, not two numbers")
    return width, height


def _boxes_in(item: Any) -> list[_Box]:
    is_several = isinstance(item, list) and item and all(isinstance(box, list) for box in item)
    return [_as_box(box) for box in (item if is_several else [item])]


def _as_box(value: Any) -> _Box:
    numbers = [number for number in map(as_number, as_list(value)) if number is not None]
    if len(numbers) not in (2, 4) or len(numbers) != len(value):
        raise BadSample(f"a box is {quoted(value, 60)}, not [x1, y1, x2, y2]")
    return _Box(*numbers) if len(numbers) == 4 else _Point(*numbers, *numbers)


def _convert_written_boxes(messages: list[Message], unit: str, images: Sequence[MediaFile]) -> None:
    pictures = _Pictures(images)

    def converted(match: re.Match[str]) -> str:
        numbers = _NUMBER.findall(match[1])
        if not numbers:
            return match[0]
        if len(images) > 1 and unit in _PIXEL_UNITS:
            raise BadSample("a box in pixels does not say which image it is on; give it in `objects`, with `image_id`")
        boxes = [_as_box(numbers[start : start + 4]) for start in range(0, len(numbers), 4)]
        if unit in _PIXEL_UNITS and max(map(max, boxes)) <= 1:
            raise BadSample(f"{match[0]:.80} is from 0 to 1, and the source's `box_units` is pixels")
        return _in_box_tags(boxes, pictures.frame(unit, 0))

    for message in messages:
        substitute(message, _NUMBERS_IN_BOX_TAGS, converted)


def _in_box_tags(boxes: list[_Box], frame: _Frame) -> str:
    if all(isinstance(box, _Point) for box in boxes):
        return f"<point>{json.dumps([_scaled(point, frame)[:2] for point in boxes])}</point>"
    return f"<box>{json.dumps([_scaled(box, frame) for box in boxes])}</box>"


def _scaled(box: _Box, frame: _Frame) -> list[int]:
    """Return the box on the upright picture, from 0 to 1000."""
    if box.right < box.left or box.bottom < box.top:
        raise BadSample(f"the box {list(box)} ends before it starts; a box is [x1, y1, x2, y2], not x, y and a size")
    shares = _Box(box.left / frame.width, box.top / frame.height, box.right / frame.width, box.bottom / frame.height)
    if min(shares) < -BOX_OVERSHOOT or max(shares) > 1 + BOX_OVERSHOOT:
        raise BadSample(
            f"the box {list(box)} is not within its picture, which is {frame.width:g} x {frame.height:g} in its units"
        )
    return [round(BOX_SCALE * min(1, max(0, share))) for share in _upright(shares, frame.exif_orientation)]


def _upright(box: _Box, exif_orientation: int) -> _Box:
    """Turn a box of shares from 0 to 1 as its picture is turned. Only the sideways orientations, 5 to 8, come here."""
    if exif_orientation >= 5:
        box = _Box(box.top, box.left, box.bottom, box.right)
    if exif_orientation in (6, 7):
        box = box._replace(left=1 - box.right, right=1 - box.left)
    if exif_orientation in (7, 8):
        box = box._replace(top=1 - box.bottom, bottom=1 - box.top)
    return box
