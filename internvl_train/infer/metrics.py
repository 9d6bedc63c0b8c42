"""Scores of one answer, from 0 to 1, each by its benchmark's published definition."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from internvl_train.errors import BadSample, UserError
from internvl_train.infer.vqa import normalised


class Truth(NamedTuple):
    question: str
    # Every answer that is accepted, or each annotator's.
    answers: Sequence[str]


Metric = Callable[[str, Truth], float]


def exact_match(answer: str, truth: Truth) -> float:
    return float(answer.strip() in map(str.strip, truth.answers))


def vqa_accuracy(answer: str, truth: Truth) -> float:
    """VQA's: a third for each annotator who agrees, up to 1, averaged over every way to leave one annotator out."""
    if len(truth.answers) < 4:
        raise BadSample("vqa_accuracy needs the row's `answers`, a list with each annotator's, usually ten")
    agree = [normalised(own) == normalised(answer) for own in truth.answers]
    return sum(min(1, (sum(agree) - left_out) / 3) for left_out in agree) / len(agree)


def anls(answer: str, truth: Truth) -> float:
    """ST-VQA's and DocVQA's: 1 less the edit distance over the longer length, or 0 if that is a half or more."""
    from rapidfuzz.distance import Levenshtein

    distance = min(Levenshtein.normalized_distance(_plain(answer), _plain(own)) for own in truth.answers)
    return 1 - distance if distance < 0.5 else 0.0


def relaxed_accuracy(answer: str, truth: Truth) -> float:
    """ChartQA's: a number within 5%, and anything else exactly, apart from case."""

    def matches(expected: str) -> bool:
        found, wanted = _number(answer), _number(expected)
        if found is None or wanted is None:
            return _plain(answer) == _plain(expected)
        return abs(found - wanted) <= 0.05 * abs(wanted) * (1 + 1e-9)

    return float(any(map(matches, truth.answers)))


def multiple_choice(answer: str, truth: Truth) -> float:
    """An answer that names no option is wrong."""
    letters = [chosen_letter(own, truth.question) for own in truth.answers]
    if None in letters:
        raise BadSample("multiple_choice needs an answer that is a letter, or the text of a line such as `B. cat`")
    return float(chosen_letter(answer, truth.question) in letters)


def box_iou(answer: str, truth: Truth) -> float:
    """Of the answer's first box, with the expected answer's."""
    found, expected = _box(answer), list(filter(None, map(_box, truth.answers)))
    if not expected:
        raise BadSample("box_iou needs an answer with a box, such as [[x1, y1, x2, y2]]")
    return max(_overlap(found, own) for own in expected) if found else 0.0


def box_accuracy(answer: str, truth: Truth) -> float:
    """RefCOCO's."""
    return float(box_iou(answer, truth) >= 0.5)


METRICS: dict[str, Metric] = {
    metric.__name__: metric
    for metric in (exact_match, vqa_accuracy, anls, relaxed_accuracy, multiple_choice, box_iou, box_accuracy)
}


def metrics_by_name(metrics: Iterable[str | Metric]) -> dict[str, Metric]:
    """Look up those that are names. A function is called by its own name."""
    chosen: dict[str, Metric] = {}
    for metric in metrics:
        if callable(metric):
            name = getattr(metric, "__name__", type(metric).__name__)
            function = metric
        elif metric in METRICS:
            name = str(metric)
            function = METRICS[metric]
        else:
            raise UserError(f"metrics: there is no `{metric}`. Give a function, or one of {', '.join(METRICS)}.")
        if name == "looping" or (METRICS | chosen).get(name, function) is not function:
            raise UserError(f"metrics: the name `{name}` is taken. Give that function another name.")
        chosen[name] = function
    return chosen


def _plain(text: str) -> str:
    return " ".join(text.lower().split())


def _number(text: str) -> float | None:
    with suppress(ValueError):
        number = float(text.strip().removesuffix("%")) / (100 if text.strip().endswith("%") else 1)
        return number if number * 0 == 0 else None  # "nan" and "infinity" are words.
    return None


def chosen_letter(answer: str, question: str) -> str | None:
    lines = re.findall(r"^\s*\(?([A-Z])[.):]\s*(.+)$", question, re.MULTILINE)
    options, text = {_plain(own).rstrip("."): letter for letter, own in lines}, answer.strip(" \n*")
    # Unless the options have a line each, nothing is known of them.
    letters = "".join(letter for letter, _ in lines).lstrip("Q")
    letters = letters if letters.startswith("AB") else "A-Z"
    if alone := re.fullmatch(rf"\(?([{letters}])[.):]*", text, re.IGNORECASE):
        return alone[1].upper()
    if by_text := options.get(_plain(text).rstrip(".")):
        return by_text
    if (start := re.fullmatch(r"([A-Z]) (.+)", text)) and options.get(_plain(start[2]).rstrip(".")) == start[1]:
        return start[1]
    # A bare "A" or "I" inside a sentence is a word.
    patterns = (
        rf"^\(?([{letters}])(?:[.):,]|\n)",
        rf"(?i:answer|option|choice)(?: is)?[\s:*(]+([{letters}])\b",
        rf"\(([{letters}])\)",
    )
    return next((found[0] for pattern in patterns if len(set(found := re.findall(pattern, text))) == 1), None)


def _box(text: str) -> list[float] | None:
    match = re.search(r"\[\s*" + r"\s*,\s*".join([r"(-?\d+(?:\.\d+)?)"] * 4) + r"\s*\]", text)
    return list(map(float, match.groups())) if match else None


def _overlap(one: list[float], other: list[float]) -> float:
    def area(left: float, top: float, right: float, bottom: float) -> float:
        return max(0, right - left) * max(0, bottom - top)

    shared = area(*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:]))
    return shared / (area(*one) + area(*other) - shared) if shared else 0.0
