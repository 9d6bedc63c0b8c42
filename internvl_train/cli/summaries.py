"""Prints the results of `eval` and `curate`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from internvl_train.errors import UserError
from internvl_train.wording import counted

if TYPE_CHECKING:
    from internvl_train.curate.result import CurationResult
    from internvl_train.infer.result import EvaluationResult

# These are fields of a curation step's counts.
_STEP_COLUMNS = ("examined", "dropped", "undecided", "rewritten", "left")
_COLUMN_WIDTH = 14


def print_scores(result: EvaluationResult) -> None:
    """Print the overall scores, and each source's if there are several."""
    samples = counted(len(result.predictions), "sample")
    skipped = counted(len(result.skipped), "row")
    print(f"{_format_scores(result.scores()).capitalize()} on {samples} ({skipped} skipped)")
    if len(result.sources) > 1:
        for name in result.sources:
            print(f"  {name}: {_format_scores(result.scores(name))}")


def print_scores_as_json(result: EvaluationResult) -> None:
    summary = {
        **result.scores(),
        "samples": len(result.predictions),
        "skipped": len(result.skipped),
        "sources": {name: result.scores(name) for name in result.sources},
    }
    print(json.dumps(summary, indent=2))


def _format_scores(scores: dict[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {score:.1%}" for name, score in scores.items())


def print_curation(result: CurationResult) -> None:
    """Print how many rows each step dropped, and what to do next. Raise a `UserError` if no row is left."""
    _print_step_counts(result)
    for name, source in result.sources.items():
        if source.kept < source.rows / 2:
            ending = "" if source.kept else ", and is not in meta.json"
            print(f"Source `{name}` keeps {source.kept:,} of {counted(source.rows, 'row')}{ending}.")
    if result.unmatched_decisions:
        print(f"Decisions about rows that have changed or gone, and so not applied: {result.unmatched_decisions:,}")
    total = result.total
    print(f"Kept {total.kept:,} of {counted(total.rows, 'row')}. {result.rejected} lists the dropped ones.")
    if total.undecided:
        print(f"Held back until someone decides: {total.undecided:,}, listed in {result.undecided.name}.")
    print(f"Review them in {result.review_page}", flush=True)
    if not result.meta:
        raise UserError(
            f"Nothing is left, so there is no meta.json. See the reasons in {result.review_page.name}, "
            "and loosen the steps."
        )
    print(f"Train with data.sources={result.meta}", flush=True)


def _print_step_counts(result: CurationResult) -> None:
    name_width = max(len(counts.step) for counts in result.steps)
    headings = "".join(f"{column:>{_COLUMN_WIDTH}}" for column in _STEP_COLUMNS)
    print(f"{'step':<{name_width}}{headings}")
    for counts in result.steps:
        numbers = "".join(f"{getattr(counts, column):>{_COLUMN_WIDTH},}" for column in _STEP_COLUMNS)
        print(f"{counts.step:<{name_width}}{numbers}")
