"""Finds the boxes in a sample's text, for the page to draw as the model is taught them: from 0 to 1000."""

import re
from itertools import islice
from typing import NamedTuple

from internvl_train.tokens import BOX_SCALE

_MAX_BOXES = 200
_NAME_OR_BOXES = re.compile(r"<ref>(?P<name>[^<]*)</ref>|<box>(?P<boxes>[^<]*)</box>")
_NUMBER = r"(-?\d{0,9}\.?\d{1,20})"
_FOUR_NUMBERS = re.compile(r"[\s,()]+".join([_NUMBER] * 4))


class BoxView(NamedTuple):
    """A box has the name that last came before it. Its place and size are shares of the picture's."""

    name: str
    left: float
    top: float
    width: float
    height: float


def boxes_in(text: str) -> list[BoxView]:
    boxes: list[BoxView] = []
    name = ""
    for match in _NAME_OR_BOXES.finditer(text):
        if match["name"] is not None:
            name = match["name"].strip()
            continue
        for numbers in islice(_FOUR_NUMBERS.finditer(match["boxes"]), _MAX_BOXES - len(boxes)):
            left, top, right, bottom = (float(number) / BOX_SCALE for number in numbers.groups())
            boxes.append(BoxView(name, min(left, right), min(top, bottom), abs(right - left), abs(bottom - top)))
    return boxes
