"""Prints the results of `eval`, `pairs` and `curate`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from internvl_train.errors import UserError
from internvl_train.infer.metrics import LOOPING, METRICS
from internvl_train.io.cache_usage import Usage
from internvl_train.io.progress import print_line
from internvl_train.wording import counted

if TYPE_CHECKING:
    from internvl_train.curate.result import CurationResult
    from internvl_train.infer.pair_folder import PairsResult
    from internvl_train.infer.result import EvaluationResult

_COLUMN_WIDTH = 12


def print_scores(result: EvaluationResult) -> None:
    """Print the overall scores, and each source's if there are several."""
    samples = counted(len(result.predictions), "sample")
    skipped = counted(len(result.skipped), "row")
    print_line(f"{_format_scores(result.scores()).capitalize()} on {samples} ({skipped} skipped)")
    if len(result.sources) > 1:
        for name in result.sources:
            print_line(f"  {name}: {_format_scores(result.scores(name))}")


def print_scores_as_json(result: EvaluationResult) -> None:
    summary = {
        **result.scores(),
        "samples": len(result.predictions),
        "skipped": len(result.skipped),
        "cut": result.cut,
        "sources": {name: result.scores(name) for name in result.sources},
    }
    print(json.dumps(summary, indent=2))  # noqa: T201


def _format_scores(scores: dict[str, float]) -> str:
    """Show our scores as percentages. A user's own may have any scale."""
    formats = {name: ".1%" if name in (*METRICS, LOOPING) else ".4g" for name in scores}
    return ", ".join(f"{name.replace('_', ' ')} {score:{formats[name]}}" for name, score in scores.items())


def print_pairs(result: PairsResult) -> None:
    """Print what became of the rows, and what to do next."""
    by_method = ", ".join(f"{count:,} by {method}" for method, count in result.pairs.items())
    print_line(f"Made {counted(result.pairs.total(), 'pair')} of {counted(result.paired_rows, 'row')}: {by_method}.")
    for reason, count in result.unpaired_rows.most_common():
        print_line(f"  {counted(count, 'row')} gave none: {reason}")
    if result.skipped:
        print_line(f"Unusable rows: {len(result.skipped):,}, listed in {result.meta.with_name('skipped.jsonl')}")
    if result.reused:
        print_line(
            f"An earlier start had answered {counted(result.reused, 'request')}. To ask anew, name a new folder."
        )
    print_line(f"Train with train.objective=mpo data.sources={result.meta}")


def print_curation(result: CurationResult) -> None:
    """Print how many rows each step dropped, and what to do next. Raise a `UserError` if no row is left."""
    _print_step_counts(result)
    for name, source in result.sources.items():
        if source.kept < source.rows / 2:
            ending = "" if source.kept else ", and is not in meta.json"
            print_line(f"Source `{name}` keeps {source.kept:,} of {counted(source.rows, 'row')}{ending}.")
    if result.unmatched_decisions:
        print_line(
            f"Decisions about rows that have changed or gone, and so not applied: {result.unmatched_decisions:,}"
        )
    total = result.total
    rows = counted(total.rows, "row")
    kept = f"{counted(total.kept, 'sample')}, from {rows} and the {total.made:,} that steps made of them"
    print_line(f"Kept {kept if total.made else f'{total.kept:,} of {rows}'}. {result.rejected} lists the dropped ones.")
    if total.undecided:
        print_line(f"Held back until someone decides: {total.undecided:,}, listed in {result.undecided.name}.")
    print_line(f"Review them in {result.review_page}")
    if not result.meta:
        raise UserError(
            f"Nothing is left, so there is no meta.json. See the reasons in {result.review_page.name}, "
            "and loosen the steps. If a server has failed, run the same command again."
        )
    if result.kept_without_text:
        print_line(
            f"Kept without any text: {result.kept_without_text:,}. Only distillation can train on those. "
            "A step such as `video_captions`, or `instructions` with `sees: image`, writes text for them."
        )
    verb = "Train with" if result.kept_without_text < total.kept else "They are in"
    print_line(f"{verb} data.sources={result.meta}")


def _print_step_counts(result: CurationResult) -> None:
    from internvl_train.curate.result import outcome_columns

    columns = ("examined", *outcome_columns(result.total.made), "left")
    name_width = max(len(counts.step) for counts in result.steps)
    headings = "".join(f"{column:>{_COLUMN_WIDTH}}" for column in columns)
    print_line(f"{'step':<{name_width}}{headings}")
    for counts in result.steps:
        numbers = "".join(f"{getattr(counts, column):>{_COLUMN_WIDTH},}" for column in columns)
        print_line(f"{counts.step:<{name_width}}{numbers}")


def print_cache(folder: Path, usage_by_kind: dict[str, Usage], removed: Usage | None) -> None:
    """Print what was pruned, if anything was to be, and what the cache holds."""
    if removed is not None:
        print_line(f"Removed {counted(removed.entries, 'item')}, {removed.bytes / 1e6:,.1f} MB.")
    print_line(f"{folder}: {sum(usage.bytes for usage in usage_by_kind.values()) / 1e6:,.1f} MB")
    width = max(map(len, usage_by_kind))
    for kind, usage in usage_by_kind.items():
        print_line(f"  {kind:<{width}} {usage.entries:>9,} {usage.bytes / 1e6:>12,.1f} MB")
