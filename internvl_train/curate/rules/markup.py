"""Rules on LaTeX and on grounding boxes."""

import json
import re
from collections import Counter
from itertools import product
from typing import Any

from internvl_train.curate.item import Item
from internvl_train.curate.rules.code import without_code
from internvl_train.curate.step import SKIP, Step, Verdict, drop, keep

# Without one of these, a backslash is that of a path or a pattern, and a dollar is money.
_IS_LATEX = re.compile(
    r"\\(?:[dt]?frac|sqrt|begin|end|text(?:bf|rm|it)?|math(?:bf|rm|bb|cal)|boxed|overline|vec|hat|binom)[{\[\d]"
    r"|\\(?:sum|int|prod|lim)[_^]|\\(?:left|right)(?:[(\[)\]|]|\\[{}])|\\(?:alpha|beta|theta|pi|times|cdot|leq|geq|infty)\b(?![\\.])"
    r"|\$\$[^$]{0,200}[\^_=\\]|\\[(\[][ \w+-]{1,40}[\^_=]|\^\{|\$[a-zA-Z]\^"
)
_LATEX_TOKEN = re.compile(r"\\(?:begin|end)\{[^{}]*\}|\\[a-zA-Z]+|\\.|\$\$?|[{}]", re.DOTALL)
_PAIRS = {"{": "}", r"\left": r"\right", r"\(": r"\)", r"\[": r"\]"}
_CLOSED_FORMULA = re.compile(r"\\\$|\$\$[^$]+\$\$|\$(?!\s)[^$]+(?<!\s)\$(?!\d)")
# Not a price, and with mathematics after it.
_OPEN_FORMULA = re.compile(
    r"(?<!\w)\$(?![\d.,]+(?:[\s,.)]|$)|[\s)])(?:(?!\\[(\[])[^$\n]){0,80}?(?:\\[a-zA-Z]{2}|\^|_\{)"
)

_BOX = re.compile(r"<box>([^<]{0,100000})</box>")
_FRACTION = r" ?(0\.\d+|1\.0+|[01]) ?"
_BARE_FRACTIONS = re.compile(rf"[\[(]{_FRACTION},{_FRACTION},{_FRACTION},{_FRACTION}[\])]")
_ASKS_FOR_A_BOX = re.compile(r"bounding box|bbox|th(?:e|is) region|locate|detect|where is|边界框|框出", re.IGNORECASE)
_ASKS_FOR_FRACTIONS = re.compile(r"normali[sz]|0 (?:and|to) 1\b|\[0, ?1\]|\b0-1\b|归一化", re.IGNORECASE)
_ZERO_TO_ONE = "has coordinates from 0 to 1, not whole numbers from 0 to 1000"


class Latex(Step):
    def examine(self, item: Item) -> Verdict:
        for answer in item.answers:
            if "\\" in answer or "$" in answer:
                text = without_code(answer)
                if _IS_LATEX.search(text) and (problem := _unbalanced(text)):
                    return drop(f"LaTeX is unbalanced: {problem}")
        return keep()


def _unbalanced(text: str) -> str | None:
    counts = Counter(_LATEX_TOKEN.findall(text))
    environments = {
        re.sub(r"^\\end", r"\\begin", token) for token in counts if token.startswith((r"\begin{", r"\end{"))
    }
    for opening, closing in (_PAIRS | {one: one.replace("begin", "end", 1) for one in sorted(environments)}).items():
        if counts[opening] != counts[closing]:
            return f"{counts[opening]} of {opening} and {counts[closing]} of {closing}"
    if counts["$$"] % 2 and not counts["$"]:  # `$a$$b$` has one too.
        return "a $$ is not closed"
    return "a $ is not closed" if counts["$"] % 2 and _OPEN_FORMULA.search(_CLOSED_FORMULA.sub("", text)) else None


class Boxes(Step):
    def examine(self, item: Item) -> Verdict:
        if not item.has_media:
            return SKIP
        answers = list(map(without_code, item.answers))
        for answer, tag in product(answers, ("box", "ref")):
            opened, closed = answer.count(f"<{tag}>"), answer.count(f"</{tag}>")
            if opened != closed and f"<{tag} " not in answer:  # With attributes, it is XML.
                return drop(f"an answer has {opened} <{tag}> and {closed} </{tag}>")
        # A question may show the format, as in <box>[[x1, y1, x2, y2]]</box>.
        asked = [box for text in item.questions for box in _BOX.findall(text) if _is_numbers(box)]
        for box in asked + [box for text in answers for box in _BOX.findall(text)]:
            if problem := _box_problem(box):
                return drop(f"the box {box:.60} {problem}")
        questions = " ".join(item.questions)
        if _ASKS_FOR_A_BOX.search(questions) and not _ASKS_FOR_FRACTIONS.search(questions):
            for match in _BARE_FRACTIONS.finditer(" ".join(item.answers)):
                left, top, right, bottom = map(float, match.groups())
                if "." in match[0] and left < right and top < bottom:
                    return drop(f"the box {match[0]} {_ZERO_TO_ONE}")
        return keep()


def _is_numbers(text: str) -> bool:
    return any(map(str.isdigit, text)) and not any(map(str.isalpha, text))


def _box_problem(text: str) -> str | None:
    try:
        boxes: Any = json.loads(text)
    except (ValueError, RecursionError):
        boxes = None
    if isinstance(boxes, list) and boxes and not isinstance(boxes[0], list):
        boxes = [boxes]
    for box in boxes if isinstance(boxes, list) and boxes else [None]:
        if not isinstance(box, list) or len(box) != 4 or not all(type(value) in (int, float) for value in box):
            return "is not [[x1, y1, x2, y2]]"
        if all(0 <= value <= 1 for value in box):
            return _ZERO_TO_ONE
        if not all(0 <= value <= 1000 and value == int(value) for value in box):
            return "has coordinates that are not whole numbers from 0 to 1000"
        if box[0] > box[2] or box[1] > box[3]:
            return "ends before it starts"
    return "lists the same places again and again" if len(boxes) >= 3 * len(set(map(tuple, boxes))) else None
