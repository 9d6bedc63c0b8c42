"""Scores one answer by each benchmark's published definition: from 0 to 1, or as an error rate from 0 up."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from internvl_train.config.user_code import import_named
from internvl_train.errors import BadSample, UserError
from internvl_train.infer.json_fields import json_fields
from internvl_train.infer.option_letters import chosen_letter
from internvl_train.infer.vqa_normalization import normalize_textvqa_answer, normalize_vqa_answer

# Evaluation always adds a score of this name, which looks at the generated texts and not at the answer.
LOOPING = "looping"
# Summaries and metrics.jsonl have other figures under these names.
_RESERVED_NAMES = (LOOPING, "loss", "reward_accuracy", "reward_margin", "samples", "skipped", "cut", "sources")

_VQA_AGREEMENTS_FOR_FULL_SCORE = 3
_ANLS_MAX_DISTANCE = 0.5
_RELAXED_TOLERANCE = 0.05
# It keeps a number that is exactly 5% off within the tolerance, however floats round.
_ROUNDING_SLACK = 1 + 1e-9
_MIN_BOX_IOU = 0.5
# Each error rate counts these parts of a text.
_UNITS: dict[str, Callable[[str], Sequence[str]]] = {"cer": str.strip, "wer": str.split}
_COORDINATE = r"\s*(-?\d+(?:\.\d+)?)\s*"
_BOX = re.compile(rf"\[{_COORDINATE},{_COORDINATE},{_COORDINATE},{_COORDINATE}\]")


class Truth(NamedTuple):
    """What a metric compares an answer with."""

    question: str
    # Every answer that is accepted, or each annotator's.
    answers: Sequence[str]


# A metric scores an answer. It raises `BadSample` for a row that it cannot score, which is then skipped.
Metric = Callable[[str, Truth], float]


def exact_match(answer: str, truth: Truth) -> float:
    """Return 1 if the answer equals an expected one, apart from whitespace at either end."""
    return float(any(answer.strip() == expected.strip() for expected in truth.answers))


def vqa_accuracy(answer: str, truth: Truth) -> float:
    """Return VQA's accuracy: a third for each annotator who agrees, up to 1, averaged over leaving each one out."""
    return _agreement_with_annotators(answer, truth, normalize_vqa_answer)


def textvqa_accuracy(answer: str, truth: Truth) -> float:
    """Return the same under TextVQA's normalization."""
    return _agreement_with_annotators(answer, truth, normalize_textvqa_answer)


def _agreement_with_annotators(answer: str, truth: Truth, normalize: Callable[[str], str]) -> float:
    if len(truth.answers) <= _VQA_AGREEMENTS_FOR_FULL_SCORE:
        raise BadSample("vqa_accuracy needs the row's `answers`, a list with each annotator's, usually ten")
    answer = normalize(answer)
    annotations = [normalize(expected) for expected in truth.answers]
    agreements = annotations.count(answer)
    scores = []
    for left_out in annotations:
        other_agreements = agreements - 1 if left_out == answer else agreements
        scores.append(min(1, other_agreements / _VQA_AGREEMENTS_FOR_FULL_SCORE))
    return sum(scores) / len(scores)


def anls(answer: str, truth: Truth) -> float:
    """Return ST-VQA's and DocVQA's ANLS: 1 less the normalized edit distance, or 0 if that is over a half."""
    from rapidfuzz.distance import Levenshtein

    answer = _fold_case_and_spaces(answer)
    expected_answers = [_fold_case_and_spaces(expected) for expected in truth.answers]
    distance = min(Levenshtein.normalized_distance(answer, expected) for expected in expected_answers)
    return 1 - distance if distance <= _ANLS_MAX_DISTANCE else 0.0


def relaxed_accuracy(answer: str, truth: Truth) -> float:
    """Return ChartQA's accuracy: a number must be within 5%, and anything else equal apart from case."""
    number = _parse_number(answer)

    def matches(expected: str) -> bool:
        expected_number = _parse_number(expected)
        if number is None or expected_number is None:
            return _fold_case_and_spaces(answer) == _fold_case_and_spaces(expected)
        return abs(number - expected_number) <= _RELAXED_TOLERANCE * abs(expected_number) * _ROUNDING_SLACK

    return float(any(matches(expected) for expected in truth.answers))


def multiple_choice(answer: str, truth: Truth) -> float:
    """Return 1 if the answer names an expected option. An answer that names no option is wrong."""
    expected_letters = [chosen_letter(expected, truth.question) for expected in truth.answers]
    if None in expected_letters:
        raise BadSample("multiple_choice needs an answer that is a letter, or the text of a line such as `B. cat`")
    return float(chosen_letter(answer, truth.question) in expected_letters)


def box_iou(answer: str, truth: Truth) -> float:
    """Return the best intersection over union of the answer's first box with an expected answer's first box."""
    expected_boxes = [box for box in map(_first_box, truth.answers) if box is not None]
    if not expected_boxes:
        raise BadSample("box_iou needs an answer with a box, such as [[x1, y1, x2, y2]]")
    box = _first_box(answer)
    if box is None:
        return 0.0
    return max(box.iou(expected) for expected in expected_boxes)


def box_accuracy(answer: str, truth: Truth) -> float:
    """Return RefCOCO's accuracy: 1 if `box_iou` is at least a half."""
    return float(box_iou(answer, truth) >= _MIN_BOX_IOU)


def cer(answer: str, truth: Truth) -> float:
    """Return the character error rate: the edits that lead to the nearest expected answer, over its length."""
    return _error_rate(answer, truth, _UNITS["cer"])


def wer(answer: str, truth: Truth) -> float:
    """Return the word error rate, which counts the same in words."""
    return _error_rate(answer, truth, _UNITS["wer"])


def _error_rate(answer: str, truth: Truth, units_of: Callable[[str], Sequence[str]]) -> float:
    from rapidfuzz.distance import Levenshtein

    references = map(units_of, truth.answers)
    return min(Levenshtein.distance(units_of(answer), reference) / max(1, len(reference)) for reference in references)


def row_weight(metric_name: str, expected: Sequence[str]) -> float:
    """Return a row's weight in a metric's mean. An error rate is that of all the text together, as is usual."""
    if metric_name not in _UNITS:
        return 1
    return max(1, fmean(len(_UNITS[metric_name](text)) for text in expected))


def json_f1(answer: str, truth: Truth) -> float:
    """Return the F1 score of a JSON answer's fields. A field is right if both its keys and its value are."""
    expected_fields = [fields for fields in map(json_fields, truth.answers) if fields is not None]
    if not expected_fields:
        raise BadSample("json_f1 needs an answer that is a JSON object or list")
    fields = json_fields(answer)
    if fields is None:
        return 0.0
    return max(
        2 * (fields & expected).total() / (fields.total() + expected.total()) if fields or expected else 1.0
        for expected in expected_fields
    )


def is_lower_better(metric: Metric) -> bool:
    """Return whether the metric counts errors. A user's function says so with the attribute `lower_is_better`."""
    return metric in (cer, wer) or bool(getattr(metric, "lower_is_better", False))


METRICS: dict[str, Metric] = {
    metric.__name__: metric
    for metric in (
        exact_match,
        vqa_accuracy,
        textvqa_accuracy,
        anls,
        relaxed_accuracy,
        multiple_choice,
        box_iou,
        box_accuracy,
        cer,
        wer,
        json_f1,
    )
}


def metrics_by_name(
    metrics: Iterable[str | Metric], config_folder: Path = Path(), where: str = "metrics"
) -> dict[str, Metric]:
    """Return the metrics by the names that their scores get.

    Each is one of our names, a function, or a function's `MODULE:NAME`. `where` names the setting, for messages.
    """
    chosen: dict[str, Metric] = {}
    for metric in metrics:
        if callable(metric):
            name = getattr(metric, "__name__", type(metric).__name__)
            function = metric
        elif isinstance(metric, str) and metric in METRICS:
            name = str(metric)
            function = METRICS[metric]
        elif isinstance(metric, str) and ":" in metric:
            name = metric.partition(":")[2]
            function = import_named(metric, config_folder, where)
            if not callable(function):
                raise UserError(f"{where}: `{metric}`: that module has no function `{name}`. Correct the name.")
        else:
            raise UserError(f"{where}: there is no `{metric}`. Give one of {', '.join(METRICS)}, or MODULE:FUNCTION.")
        known = METRICS | chosen
        if name in _RESERVED_NAMES or (name in known and known[name] is not function):
            raise UserError(f"{where}: the name `{name}` is taken. Give that function another name.")
        chosen[name] = function
    return chosen


def _fold_case_and_spaces(text: str) -> str:
    return " ".join(text.lower().split())


def _parse_number(text: str) -> float | None:
    """Return the number that the whole text is, where `50%` is 0.5, or else None."""
    text = text.strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        return None
    if not math.isfinite(number):  # "nan" and "infinity" are words.
        return None
    return number / 100 if text.endswith("%") else number


class _Box(NamedTuple):
    """A rectangle. One whose corners are in the wrong order has no area."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def area(self) -> float:
        return max(0, self.right - self.left) * max(0, self.bottom - self.top)

    def iou(self, other: "_Box") -> float:
        intersection = _Box(
            left=max(self.left, other.left),
            top=max(self.top, other.top),
            right=min(self.right, other.right),
            bottom=min(self.bottom, other.bottom),
        )
        if not intersection.area:
            return 0.0
        return intersection.area / (self.area + other.area - intersection.area)


def _first_box(text: str) -> _Box | None:
    """Return the first `[x1, y1, x2, y2]` in the text, or None."""
    match = _BOX.search(text)
    return _Box._make(map(float, match.groups())) if match else None
