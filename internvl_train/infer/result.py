"""What `eval` and `predict` return: each answer, and the rows that were left out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Generic, TypeVar

from internvl_train.data.sources.skipped import SkippedRow
from internvl_train.errors import UserError
from internvl_train.infer.metrics import row_weight

T = TypeVar("T")


@dataclass(frozen=True)
class Prediction:
    """The model's answer to one row. Its fields are the keys of a line in the predictions file."""

    source: str
    file: str
    # It counts from 1 in that file.
    row: int
    # The row's `id`, or None.
    id: object
    question: str
    # Every answer that is accepted, or each annotator's.
    expected: list[str]
    # What was scored: the final answer of a chain of thought, and the winner of a vote.
    answer: str
    # All that was generated, for each vote.
    generated: list[str]
    # By the metric's name, with `exact_match` and `looping` always among them.
    scores: dict[str, float]
    # Whether a generation ran into the token limit.
    cut: bool
    # The names of the row's images and videos.
    images: list[str]


@dataclass(frozen=True)
class EvaluationResult:
    """The scored answers to some sources' rows, and the rows that could not be used."""

    predictions: list[Prediction] = field(default_factory=list)
    skipped: list[SkippedRow] = field(default_factory=list)
    # The page of the worst answers, if the predictions were written to a file.
    page: Path | None = None

    @property
    def sources(self) -> list[str]:
        """Return the names of the sources, in their order."""
        return list(dict.fromkeys(prediction.source for prediction in self.predictions))

    def scores(self, source: str | None = None) -> dict[str, float]:
        """Return each metric's mean over one source's predictions, or by default over all."""
        predictions = self.predictions
        if source is not None:
            predictions = [prediction for prediction in predictions if prediction.source == source]
            if not predictions:
                raise UserError(f"scores: there is no source `{source}`. They are {', '.join(self.sources)}.")
        means = {}
        for name in predictions[0].scores:
            weights = [row_weight(name, prediction.expected) for prediction in predictions]
            means[name] = fmean([prediction.scores[name] for prediction in predictions], weights)
        return means

    @property
    def cut(self) -> int:
        """Count the predictions that ran into the token limit."""
        return sum(prediction.cut for prediction in self.predictions)


@dataclass(frozen=True)
class Answer:
    """One row's answer from `predict`. Its fields are the keys of a line, or the columns, of the output file."""

    # This is the name of the row's image or video, a list if it has several, and None if it has none.
    image: str | list[str] | None
    question: str
    answer: str
    # This is what a reasoning model wrote between `<think>` and `</think>`.
    reasoning: str
    # This says whether the answer ran into the token limit.
    cut: bool
    id: object
    source: str
    file: str
    row: int


@dataclass(frozen=True)
class PredictResult:
    """The answers in the order of the rows, and the rows that could not be used."""

    answers: list[Answer]
    skipped: list[SkippedRow]
    # An earlier start had already generated so many of the answers.
    reused: int


@dataclass
class RankResult(Generic[T]):
    """What one rank has done with its share of the questions."""

    # These are by the question's number among all.
    answers: dict[int, T] = field(default_factory=dict)
    failed: list[SkippedRow] = field(default_factory=list)
    reused: int = 0


def join_results(rank_results: Sequence[RankResult[T]]) -> tuple[list[T], list[SkippedRow]]:
    """Return all ranks' answers and failed rows, in the order of the rows."""
    answers = {number: answer for result in rank_results for number, answer in result.answers.items()}
    failed = sorted((row for result in rank_results for row in result.failed), key=attrgetter("source", "file", "row"))
    return [answers[number] for number in sorted(answers)], failed
