"""Reads what a row says of its one image: its objects and their boxes, its class, its caption, its text, its table."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from internvl_train.curate.changes import without_tags
from internvl_train.curate.item import Item
from internvl_train.curate.models.captions import is_captioned
from internvl_train.data.sources.rows.boxes import named_boxes
from internvl_train.data.sources.rows.fields import name_of
from internvl_train.data.sources.rows.flat import CLASS_PROMPT, DETECTION_PROMPT
from internvl_train.data.sources.rows.values import structured
from internvl_train.errors import BadSample
from internvl_train.tokens import BOX_SCALE

# These are the corners in thousandths of the picture: left, top, right, bottom.
Box = tuple[int, ...]

OCR_FIELD = "ocr"
# The `ocr` step puts a line that opens with this before a question.
OCR_HEADING = "Text in the image: "
OCR_LINE = re.compile(f"{OCR_HEADING}.*\n?")

_REF_WITH_BOXES = re.compile(r"<ref>([^<]+)</ref>\s*<box>([\d\s,\[\]]+)</box>")
_ASKS_FOR_ALL_OBJECTS = re.compile(
    r"(?:please )?(?:detect|find|locate|list)(?: and \w+)? (?:all|every)(?: the)? objects?"
    r"(?: in (?:the|this)(?: following)? (?:image|picture))?(?: and mark their positions)?\W*",
    re.IGNORECASE,
)
# Folders of classes are often named like `001.Albatross` or `n02085620-Chihuahua`.
_CLASS_NUMBER = re.compile(r"^(?:\d{2,}\.|n\d{8}-)(?=[A-Za-z])")
_MARKDOWN_RULE = re.compile(r"[\s|:]*-[\s|:-]*")


class Objects(NamedTuple):
    # Names are in the order in which the row has them.
    boxes_by_name: dict[str, list[Box]]
    # An answer to "Where is the red cup?" lists only that, and tells nothing of the other things in the picture.
    is_complete: bool


def is_subject(item: Item) -> bool:
    """Return whether the sample is one to ask about. Questions that a step has made say nothing new of their image."""
    has_one_image = len(item.sample.media) == 1 and not item.sample.videos
    return has_one_image and not (item.is_made and item.has_text and caption_of(item) is None)


def objects_of(item: Item) -> Objects:
    """Return the objects in the sample's answers, or else those of the row's `objects`."""
    answers = "\n".join(item.answers)
    if found := _REF_WITH_BOXES.findall(answers):
        boxes_by_name = group_boxes((name, box) for name, text in found for box in _boxes_in(text))
        is_only_a_list = not any(map(str.isalpha, _REF_WITH_BOXES.sub("", answers)))
        return Objects(boxes_by_name, is_only_a_list and _asks_for_all_objects(_without_ocr_text(item)))
    try:
        pairs = named_boxes(field_of(item, "objects"), item.sample.images)
    except BadSample:
        if not item.has_text:
            raise
        pairs = []  # The row is sound as it is, and its `objects` are something else.
    is_used_by_text = not any(name_of(key) == "objects" for key in item.sample.notes)
    return Objects(group_boxes(pairs), is_complete=bool(pairs) and not is_used_by_text)


def _asks_for_all_objects(item: Item) -> bool:
    question = " ".join(item.questions)
    return question in (DETECTION_PROMPT, item.part.source.prompt) or bool(_ASKS_FOR_ALL_OBJECTS.fullmatch(question))


def _without_ocr_text(item: Item) -> Item:
    """Return the sample with the questions that it had before the `ocr` step."""
    if not any(OCR_HEADING in question for question in item.questions):
        return item
    return item.changed_by({"texts": [OCR_LINE.sub("", text) for text in item.texts]})


def group_boxes(named_boxes: Iterable[tuple[str, Sequence[int]]]) -> dict[str, list[Box]]:
    boxes_by_name: dict[str, list[Box]] = {}
    for name, box in named_boxes:
        boxes = boxes_by_name.setdefault(readable(name), [])
        if tuple(box) not in boxes:
            boxes.append(tuple(box))
    boxes_by_name.pop("", None)
    return boxes_by_name


def _boxes_in(text: str) -> list[Box]:
    numbers = list(map(int, re.findall(r"\d{1,9}", text)))
    if len(numbers) % 4 or max(numbers, default=0) > BOX_SCALE:
        return []
    return [tuple(numbers[start : start + 4]) for start in range(0, len(numbers), 4)]


def in_thousandths(corners: Iterable[float]) -> list[int]:
    """Return fractions of the picture as a box's numbers."""
    return [round(BOX_SCALE * min(1, max(0, float(corner)))) for corner in corners]


def box_tags(boxes: Sequence[Box]) -> str:
    return f"<box>{json.dumps(boxes)}</box>"


def field_of(item: Item, name: str) -> Any:
    """Return the value of the row's field of this name, however its key is spelled, or None."""
    return next((value for key, value in item.fields.items() if name_of(key) == name_of(name)), None)


def label_of(item: Item, label_field: str) -> str | None:
    """Return the name of the image's class. Beside a question of the row's own, a `label` is only that one's answer."""
    label = field_of(item, label_field)
    is_read_as_answer = name_of(label_field) == "label" and label_field not in item.part.source.ignore_fields
    if label is not None and is_read_as_answer and item.has_text:
        asks_for_class = _without_ocr_text(item).questions[0] in (CLASS_PROMPT, item.part.source.prompt)
        label = item.answers[0] if asks_for_class else None
    is_a_name = isinstance(label, str) and any(map(str.isalpha, label))
    return (readable(label) or None) if is_a_name else None


def readable(name: str) -> str:
    """Return a class's name as a text would have it."""
    return " ".join(_CLASS_NUMBER.sub("", without_tags(name)).replace("_", " ").split())


def caption_of(item: Item) -> str | None:
    return item.answers[0] if is_captioned(_without_ocr_text(item), "captions") else None


def ocr_lines_of(item: Item) -> list[dict[str, Any]]:
    """Return the lines that the `ocr` step has read, each with its `text` and its `box`."""
    lines = item.fields.get(OCR_FIELD)
    if not isinstance(lines, list):
        return []
    return [line for line in lines if isinstance(line, dict) and isinstance(line.get("text"), str)]


def table_of(item: Item) -> list[list[str]]:
    """Return the table in the row's `table`, or in its answer, with the headings first. Without one, it is empty."""
    table = structured(field_of(item, "table"))
    if table is None and item.has_text and item.answers[0].startswith("|"):
        table = item.answers[0]
    if isinstance(table, str):
        lines = [line.strip() for line in table.splitlines() if "|" in line]
        if len(lines) < 2 or [number for number, line in enumerate(lines) if _is_rule(line)] != [1]:
            return []
        table = [line.removeprefix("|").removesuffix("|").split("|") for line in (lines[0], *lines[2:])]
    if not isinstance(table, list) or not table:
        return []
    if all(isinstance(row, dict) for row in table):
        table = [list(table[0]), *([row.get(heading) for heading in table[0]] for row in table)]
    if not all(isinstance(row, list) and row and len(row) == len(table[0]) for row in table):
        return []
    return [["" if cell is None else without_tags(str(cell).replace("**", "")) for cell in row] for row in table]


def _is_rule(line: str) -> bool:
    return bool(_MARKDOWN_RULE.fullmatch(line))
