"""What an evaluation returns: each answer with its scores, and the rows that were left out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Self

from internvl_train.data.sources.skipped import SkippedRow, count_faults, refuse_if_nothing_left, refuse_if_too_many
from internvl_train.errors import UserError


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


@dataclass(frozen=True)
class EvaluationResult:
    """The scored answers to some sources' rows, and the rows that could not be used."""

    predictions: list[Prediction] = field(default_factory=list)
    skipped: list[SkippedRow] = field(default_factory=list)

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
        return {name: fmean(prediction.scores[name] for prediction in predictions) for name in predictions[0].scores}

    @classmethod
    def merge(cls, rank_results: Sequence[Self], source_names: Sequence[str]) -> Self:
        """Join the ranks' results in the order of the rows, and refuse a source that lost too many rows in all."""

        def row_order(record: Prediction | SkippedRow) -> tuple[int, str, int]:
            return source_names.index(record.source), record.file, record.row

        predictions = sorted((row for result in rank_results for row in result.predictions), key=row_order)
        # A set, because every rank skips a row that cannot be parsed. It meets other bad rows only in its share.
        skipped = sorted({row for result in rank_results for row in result.skipped}, key=row_order)
        for name in source_names:
            source_skipped = [row for row in skipped if row.source == name]
            answered = sum(1 for prediction in predictions if prediction.source == name)
            refuse_if_too_many(
                count_faults(row.kind for row in source_skipped), len(source_skipped) + answered, source_skipped
            )
            refuse_if_nothing_left(name, answered, answered, source_skipped)
        return cls(predictions, skipped)
