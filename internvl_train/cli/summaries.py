"""Prints the results of `eval` and `curate` for people."""

from __future__ import annotations

from typing import TYPE_CHECKING

from internvl_train.errors import UserError
from internvl_train.wording import counted

if TYPE_CHECKING:
    from internvl_train.curate.result import CurationResult
    from internvl_train.infer.evaluation import Evaluation

_FUNNEL_COLUMNS = ("examined", "dropped", "undecided", "rewritten", "left")


def print_scores(result: Evaluation) -> None:
    samples = counted(len(result.predictions), "sample")
    skipped = counted(len(result.skipped), "row")
    print(f"{_listed(result.scores()).capitalize()} on {samples} ({skipped} skipped)")
    if len(result.sources) > 1:
        for name in result.sources:
            print(f"  {name}: {_listed(result.scores(name))}")


def _listed(scores: dict[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {score:.1%}" for name, score in scores.items())


def print_curation(result: CurationResult) -> None:
    """Print the funnel and what to do next. Raise a `UserError` if no row is left."""
    width = max(len(step.step) for step in result.steps)
    print(f"{'step':<{width}}" + "".join(f"{column:>14}" for column in _FUNNEL_COLUMNS))
    for step in result.steps:
        print(f"{step.step:<{width}}" + "".join(f"{getattr(step, column):>14,}" for column in _FUNNEL_COLUMNS))
    for name, source in result.sources.items():
        if 2 * source.kept < source.rows:
            end = "" if source.kept else ", and is not in meta.json"
            print(f"Source `{name}` keeps {source.kept:,} of {counted(source.rows, 'row')}{end}.")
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
