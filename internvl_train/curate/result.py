"""What a curation returns: how many rows each step and each source kept, and where the files are."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from internvl_train.curate.output.folder import META_FILE, REJECTED_FILE, REVIEW_PAGE, UNDECIDED_FILE


def outcome_columns(samples_made: int) -> tuple[str, ...]:
    """Return the counts that a table shows of each step or source."""
    return ("dropped", "undecided", "rewritten", *(("made", "replaced") if samples_made else ()))


@dataclass(frozen=True)
class RowCounts:
    """What became of the rows of one source, or of all of them."""

    rows: int
    kept: int
    dropped: int
    # These are held back until a person decides.
    undecided: int
    # These are also counted as kept, dropped or undecided.
    rewritten: int
    # Steps have made these samples, which are also counted as kept, dropped, undecided or replaced.
    made: int
    # These have given way to the samples that were made of them.
    replaced: int


@dataclass(frozen=True)
class StepCounts:
    """One line of the funnel: what a step did with the rows that reached it, and how many were left after it."""

    step: str
    examined: int
    dropped: int
    undecided: int
    rewritten: int
    made: int
    replaced: int
    left: int
    settings: dict[str, Any]


@dataclass(frozen=True)
class CurationResult:
    """The figures of `curation.json`, and the paths of the other files."""

    total: RowCounts
    sources: dict[str, RowCounts]
    steps: list[StepCounts]
    # Only distillation can train on these.
    kept_without_text: int
    # This many decisions were about rows that have changed or gone.
    unmatched_decisions: int
    # This meta file trains as it is. It is None if no row was kept.
    meta: Path | None
    rejected: Path
    undecided: Path
    review_page: Path

    @classmethod
    def from_summary(cls, summary: dict[str, Any], output_dir: Path) -> Self:
        """Build the result from the content of `curation.json`."""
        return cls(
            total=RowCounts(**{field.name: summary[field.name] for field in fields(RowCounts)}),
            sources={name: RowCounts(**counts) for name, counts in summary["sources"].items()},
            steps=[StepCounts(**counts) for counts in summary["steps"]],
            kept_without_text=summary["kept_without_text"],
            unmatched_decisions=summary["decisions"]["unmatched"],
            meta=output_dir / META_FILE if summary["kept"] else None,
            rejected=output_dir / REJECTED_FILE,
            undecided=output_dir / UNDECIDED_FILE,
            review_page=output_dir / REVIEW_PAGE,
        )
