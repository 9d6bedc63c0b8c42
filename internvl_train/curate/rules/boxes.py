"""Finds faults in grounding boxes. Each function says what the first fault is, or returns None."""

import json
import re
from typing import Any

from internvl_train.tokens import BOX_SCALE

# A list of boxes loops if it has each box this often, on average.
_LOOPING_REPEATS = 3

_TAGGED_BOXES = re.compile(r"<box>([^<]{0,100000})</box>")
_FRACTION = r" ?(0\.\d+|1\.0+|[01]) ?"
_FOUR_FRACTIONS = re.compile(rf"[\[(]{_FRACTION},{_FRACTION},{_FRACTION},{_FRACTION}[\])]")
_ASKS_FOR_A_BOX = re.compile(r"bounding box|bbox|th(?:e|is) region|locate|detect|where is|边界框|框出", re.IGNORECASE)
_ASKS_FOR_FRACTIONS = re.compile(r"normali[sz]|0 (?:and|to) 1\b|\[0, ?1\]|\b0-1\b|归一化", re.IGNORECASE)

_IS_MALFORMED = "is not [[x1, y1, x2, y2]]"
_HAS_FRACTIONS = f"has coordinates from 0 to 1, not whole numbers from 0 to {BOX_SCALE}"


def tag_problem(answers: list[str]) -> str | None:
    """Check that each answer closes the `<box>` and `<ref>` tags that it opens."""
    for answer in answers:
        for tag in ("box", "ref"):
            opened = answer.count(f"<{tag}>")
            closed = answer.count(f"</{tag}>")
            # A tag with attributes is XML, and not a grounding tag.
            if opened != closed and f"<{tag} " not in answer:
                return f"an answer has {opened} <{tag}> and {closed} </{tag}>"
    return None


def box_problem(questions: list[str], answers: list[str]) -> str | None:
    """Check what stands between each `<box>` and its `</box>`."""
    # A question may only show the format, as in <box>[[x1, y1, x2, y2]]</box>.
    in_questions = [text for question in questions for text in _TAGGED_BOXES.findall(question) if _is_numeric(text)]
    in_answers = [text for answer in answers for text in _TAGGED_BOXES.findall(answer)]
    for text in in_questions + in_answers:
        if problem := _box_list_problem(text):
            return f"the box {text:.60} {problem}"
    return None


def fractional_box_problem(questions: list[str], answers: list[str]) -> str | None:
    """Check for a box from 0 to 1 without tags, where the questions ask for a box but not for that scale."""
    all_questions = " ".join(questions)
    if not _ASKS_FOR_A_BOX.search(all_questions) or _ASKS_FOR_FRACTIONS.search(all_questions):
        return None
    for match in _FOUR_FRACTIONS.finditer(" ".join(answers)):
        left, top, right, bottom = map(float, match.groups())
        if "." in match.group() and left < right and top < bottom:
            return f"the box {match.group()} {_HAS_FRACTIONS}"
    return None


def _is_numeric(text: str) -> bool:
    return any(map(str.isdigit, text)) and not any(map(str.isalpha, text))


def _box_list_problem(text: str) -> str | None:
    """Check the JSON of a list of boxes, or of a single box."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return _IS_MALFORMED
    if not isinstance(parsed, list) or not parsed:
        return _IS_MALFORMED
    boxes = parsed if isinstance(parsed[0], list) else [parsed]
    for box in boxes:
        if problem := _coordinate_problem(box):
            return problem
    distinct_boxes = {tuple(box) for box in boxes}
    if len(boxes) >= _LOOPING_REPEATS * len(distinct_boxes):
        return "lists the same places again and again"
    return None


def _coordinate_problem(box: Any) -> str | None:
    # `isinstance` would take JSON's `true` for a number.
    if not isinstance(box, list) or len(box) != 4 or not all(type(value) in (int, float) for value in box):
        return _IS_MALFORMED
    if all(0 <= value <= 1 for value in box):
        return _HAS_FRACTIONS
    if not all(0 <= value <= BOX_SCALE and value == int(value) for value in box):
        return f"has coordinates that are not whole numbers from 0 to {BOX_SCALE}"
    left, top, right, bottom = box
    if left > right or top > bottom:
        return "ends before it starts"
    return None
