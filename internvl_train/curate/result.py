"""What a curation returns: how many rows each step and each source kept, and where the files are."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from internvl_train.curate.output.folder import META, REJECTED, REVIEW_PAGE, UNDECIDED


@dataclass(frozen=True)
class RowCounts:
    """What became of the rows of one source, or of all of them."""

    rows: int
    kept: int
    dropped: int
    # Held back until a person decides.
    undecided: int
    # Also counted as kept, dropped or undecided.
    rewritten: int


@dataclass(frozen=True)
class StepCounts:
    """One line of the funnel."""

    step: str
    examined: int
    dropped: int
    undecided: int
    rewritten: int
    left: int
    settings: dict[str, Any]


@dataclass(frozen=True)
class CurationResult:
    """The figures of `curation.json`, and the paths of the other files."""

    total: RowCounts
    sources: dict[str, RowCounts]
    steps: list[StepCounts]
    # Decisions about rows that have changed or gone.
    unmatched_decisions: int
    # A meta file that trains as it is. None if no row was kept.
    meta: Path | None
    rejected: Path
    undecided: Path
    review_page: Path

    @classmethod
    def of(cls, summary: dict[str, Any], output_dir: Path) -> Self:
        return cls(
            total=RowCounts(**{name: summary[name] for name in RowCounts.__dataclass_fields__}),
            sources={name: RowCounts(**counts) for name, counts in summary["sources"].items()},
            steps=[StepCounts(**counts) for counts in summary["steps"]],
            unmatched_decisions=summary["decisions"]["unmatched"],
            meta=output_dir / META if summary["kept"] else None,
            rejected=output_dir / REJECTED,
            undecided=output_dir / UNDECIDED,
            review_page=output_dir / REVIEW_PAGE,
        )
