"""Writes the page on which `eval` shows the worst answers beside their pictures."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from rapidfuzz.distance import Indel

from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.media.images import Pixels, read_image
from internvl_train.data.media.video import open_video
from internvl_train.errors import BadSample
from internvl_train.infer.metrics import METRICS, Metric, exact_match, is_lower_better
from internvl_train.infer.questions import Question
from internvl_train.infer.result import EvaluationResult, Prediction
from internvl_train.report.pages import WORST_ANSWERS, data_url, write_page

_ANSWERS_SHOWN = 50
_PICTURES_PER_ANSWER = 4
# This is large enough to read a receipt, once the picture is opened by itself.
_PICTURE_SIZE = (900, 900)
_WORD_OR_CHARACTER = re.compile(r"[A-Za-z0-9]+|.", re.DOTALL)

# These are the pieces of a text, each with whether the other text lacks it.
_Spans = list[tuple[str, bool]]


class _Card(NamedTuple):
    prediction: Prediction
    pictures: list[str]
    answer_spans: _Spans
    expected_spans: _Spans
    other_expected: list[str]


def write_worst_answers(
    path: Path, model: str, result: EvaluationResult, questions: Iterable[Question], metrics: Mapping[str, Metric]
) -> None:
    """Rank the answers by the first of `metrics`, or else by exact match, and show the worst."""
    name, metric = next(iter(metrics.items()), ("exact_match", exact_match))
    worst = _worst(result.predictions, name, metric)
    pictures: dict[tuple[str, str, int], list[str]] = {_place_of(prediction): [] for prediction in worst}
    for question in questions if worst else ():
        if question.place in pictures:
            with suppress(BadSample):  # The file has gone since it was answered.
                pictures[question.place] = [_picture_url(part) for part in question.sample.media[:_PICTURES_PER_ANSWER]]
    cards = [_card(prediction, pictures[_place_of(prediction)]) for prediction in worst]
    samples = len(result.predictions)
    write_page(
        path, WORST_ANSWERS, {}, title=model, samples=samples, scores=result.scores(), ranked_by=name, cards=cards
    )


def _place_of(prediction: Prediction) -> tuple[str, str, int]:
    return prediction.source, prediction.file, prediction.row


def _worst(predictions: list[Prediction], name: str, metric: Metric) -> list[Prediction]:
    """Return the worst first. Of equal scores, the answer that is least like the expected one comes first."""
    sign = -1 if is_lower_better(metric) else 1

    def quality(prediction: Prediction) -> tuple[float, float]:
        return sign * prediction.scores[name], Indel.normalized_similarity(prediction.answer, prediction.expected[0])

    def is_perfect(prediction: Prediction) -> bool:
        if name not in METRICS:  # The best score of a user's metric is not known.
            return bool(prediction.scores["exact_match"])
        return prediction.scores[name] == (0 if is_lower_better(metric) else 1)

    return sorted((prediction for prediction in predictions if not is_perfect(prediction)), key=quality)[
        :_ANSWERS_SHOWN
    ]


def _card(prediction: Prediction, pictures: list[str]) -> _Card:
    expected, *other_expected = dict.fromkeys(prediction.expected)
    answer_words = _WORD_OR_CHARACTER.findall(prediction.answer)
    expected_words = _WORD_OR_CHARACTER.findall(expected)
    answer_spans = []
    expected_spans = []
    for edit in Indel.opcodes(answer_words, expected_words):
        answer_spans.append(("".join(answer_words[edit.src_start : edit.src_end]), edit.tag != "equal"))
        expected_spans.append(("".join(expected_words[edit.dest_start : edit.dest_end]), edit.tag != "equal"))
    return _Card(prediction, pictures, answer_spans, expected_spans, other_expected)


def _picture_url(part: MediaFile | Video) -> str:
    image = Image.fromarray(_middle_frame(part) if isinstance(part, Video) else read_image(part))
    image.thumbnail(_PICTURE_SIZE)
    jpeg = BytesIO()
    image.save(jpeg, "JPEG", quality=85)
    return data_url("jpeg", jpeg.getvalue())


def _middle_frame(video: Video) -> Pixels:
    with open_video(video) as clip:
        (pixels,) = clip.read([clip.count // 2])
    return pixels
