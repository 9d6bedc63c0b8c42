"""Finds malformed grounding boxes. A well-formed box may have any common notation, in any unit.

Each function returns the verdict on the first fault, or None.
"""

import re
from collections.abc import Iterator

from internvl_train.curate.item import Item
from internvl_train.curate.verdicts import Verdict, drop, review
from internvl_train.tokens import BOX_OVERSHOOT, BOX_SCALE

Box = tuple[float, ...]

# A list of boxes loops if it has each box this often, on average.
_LOOPING_REPEATS = 3

# The tags of InternVL, and of Qwen2-VL.
_TAGS = (("<box>", "</box>"), ("<ref>", "</ref>"), ("<|box_start|>", "<|box_end|>"))
_TAGGED_BOXES = re.compile(r"(?:<box>|<\|box_start\|>)((?:[^<]|<loc_?\d+>|<\d+>){0,100000})(?:</box>|<\|box_end\|>)")
_NUMBER = re.compile(r"-?\d*\.?\d+")
# Numbers may be in brackets of any kind, or in tokens such as `<loc_52>`.
_ONLY_NUMBERS = re.compile(r"(?:[-\d.,;%\s()\[\]{}<>]|(?<=<)loc_?)+")
_GROUP_END = re.compile(r"[)\]};]")
_BRACKETS = (("[", "]"), ("(", ")"), ("{", "}"))
_LIST_OF_NUMBERS = re.compile(r"\[\[?[-\d.,\s]+\]?\]?\.?")
_JSON_BOX = re.compile(r'"(?:bbox_2d|box_2d)":\s*(\[[^\[\]]+\])')
_JSON_CORNERS = re.compile(
    r",\s*".join(
        rf'"{axis}_?(?:{name}|{number})":\s*([-\d.]+)' for name, number in (("min", 1), ("max", 2)) for axis in "xy"
    )
)
# The format's own letters end the answer, or a number is missing.
_UNFILLED_BOX = re.compile(
    r"(?:^|(?<=at ))\[x\w*, ?y\w*, ?x\w*, ?y\w*\](?=\.?$)|\[[-\d., ]*(?:nan|None|null)[-\w., ]*\]", re.IGNORECASE
)
_ASKS_FOR_A_BOX = re.compile(
    r"bounding box|bbox|\b(?:box|locate)\b.{0,200}(?:coordinates|x1)|边界框|框出", re.IGNORECASE
)
_ASKS_FOR_SIZES = re.compile(r"width|\bw\W{1,3}h\b|xywh|\bCOCO\b|\bYOLO\b|宽", re.IGNORECASE)
_ASKS_FOR_OTHER_SHAPES = re.compile(
    r"point|cent(?:er|re)|polygon|quad|rotat|orient|angle|3-?D|score|confid|点", re.IGNORECASE
)


def unclosed_tag(answers: list[str]) -> Verdict | None:
    """Check that each answer closes the grounding tags that it opens."""
    for answer in answers:
        for opening, closing in _TAGS:
            # A tag with attributes is XML, and not a grounding tag.
            if answer.count(opening) != answer.count(closing) and opening.replace(">", " ") not in answer:
                return drop(f"an answer has {answer.count(opening)} {opening} and {answer.count(closing)} {closing}")
    return None


def malformed_box(item: Item, answers: list[str]) -> Verdict | None:
    """Check what stands between box tags, and an answer that is a bare list where a box was asked for."""
    questions = " ".join(item.questions)
    # A question may only show the format, as in <box>[[x1, y1, x2, y2]]</box>.
    tagged = [text for text in _TAGGED_BOXES.findall(questions) if _has_only_numbers(text)]
    tagged += [text for answer in answers for text in _TAGGED_BOXES.findall(answer)]
    tagged += [text for answer in answers for text in _boxes_in_json(answer)]
    for text in tagged:
        if verdict := _judge_boxes(text, item, questions):
            return verdict
    if _ASKS_FOR_A_BOX.search(questions):
        for answer in answers:
            if unfilled := _UNFILLED_BOX.search(answer):
                return review(f"the box {unfilled[0]} lacks its numbers")
        for answer in filter(_LIST_OF_NUMBERS.fullmatch, answers):
            # Without tags, the numbers may mean something else.
            if _NUMBER.search(answer) and (verdict := _judge_boxes(answer, item, questions)):
                return review(verdict.reason)
    return None


def _boxes_in_json(answer: str) -> Iterator[str]:
    """Yield the numbers of each box that JSON gives under a usual key. COCO's `bbox` has sizes, and is left out."""
    yield from _JSON_BOX.findall(answer)
    for corners in _JSON_CORNERS.findall(answer):
        yield ", ".join(corners)


def _has_only_numbers(text: str) -> bool:
    return bool(_NUMBER.search(text) and _ONLY_NUMBERS.fullmatch(text))


def _judge_boxes(text: str, item: Item, questions: str) -> Verdict | None:
    subject = f"the box {text:.60}"
    if not _has_only_numbers(text) or any(text.count(left) != text.count(right) for left, right in _BRACKETS):
        return drop(f"{subject} is not a list of numbers")
    boxes = list(_boxes_in(text))
    if any(len(box) != 4 for box in boxes):
        return None if _ASKS_FOR_OTHER_SHAPES.search(questions) else drop(f"{subject} does not have four numbers")
    if len(boxes) >= _LOOPING_REPEATS * len(set(boxes)):
        return drop(f"{subject} lists the same places again and again")
    for box in boxes:
        left, top, right, bottom = box
        if (left > right or top > bottom) and not _ASKS_FOR_SIZES.search(questions):
            return drop(f"{subject} ends before it starts")
        if _is_off_the_picture(box, item):
            return drop(f"{subject} is off the picture, in pixels and in thousandths alike")
        if sum(0 < number < 1 for number in box) == len(box) - 1 and max(box) > 1 + BOX_OVERSHOOT:
            return drop(f"{subject} mixes fractions of the picture with a larger number")
        if (left, top) == (right, bottom) and not _ASKS_FOR_SIZES.search(questions):
            return review(f"{subject} is empty, which may mean that nothing is there")
    return None


def _boxes_in(text: str) -> Iterator[Box]:
    """Yield the numbers of each box. Two groups of two numbers are its corners, as in Qwen's `(x1,y1),(x2,y2)`."""
    groups = [tuple(map(float, _NUMBER.findall(group))) for group in _GROUP_END.split(text)]
    groups = [group for group in groups if group]
    if all(len(group) == 2 for group in groups):
        numbers = [number for group in groups for number in group]
        yield from (tuple(numbers[start : start + 4]) for start in range(0, len(numbers), 4))
    else:
        yield from groups


def _is_off_the_picture(box: Box, item: Item) -> bool:
    if min(box) >= 0 and max(box) <= BOX_SCALE:
        return False
    longest_side = max(BOX_SCALE, *(max(statistics.size) for statistics in item.picture_statistics))
    scale = 1 if max(box) <= 1 + BOX_OVERSHOOT else longest_side
    return min(box) < -BOX_OVERSHOOT * scale or max(box) > (1 + BOX_OVERSHOOT) * scale
