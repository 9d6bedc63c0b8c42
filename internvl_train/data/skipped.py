"""Rows that were left out, and how many of them a source may lose."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from internvl_train.data.images import NO_IMAGE
from internvl_train.errors import UserError

HANDFUL = 10
MAX_SKIPPED_SHARE = 0.01


@dataclass(frozen=True)
class Skipped:
    source: str
    row: int
    reason: str

    def __str__(self) -> str:
        return f"Skipped row {self.row} of `{self.source}`: {self.reason}"

    @property
    def lacks_image(self) -> bool:
        return self.reason.startswith(NO_IMAGE)


def refuse_if_too_many(skipped: Sequence[Skipped], annotation: Path, rows: int) -> None:
    if len(skipped) > max(HANDFUL, MAX_SKIPPED_SHARE * rows):
        raise _refusal(skipped, annotation, f"{len(skipped)} or more of its {rows} rows are unusable (over 1%)")


def _refusal(skipped: Sequence[Skipped], annotation: Path, problem: str) -> UserError:
    examples = "".join(f"\n  row {skip.row}: {skip.reason}" for skip in skipped[:3])
    missing = sum(skip.lacks_image for skip in skipped)
    fix = "Check the source's `root`." if 2 * missing > len(skipped) else "Correct or remove these rows."
    return UserError(f"{annotation} (source `{skipped[0].source}`): {problem}:{examples}\n{fix}")


def refuse_if_nothing_left(skipped: Sequence[Skipped], annotation: Path, samples: int, images: int) -> None:
    """Catches a wrong `root` in a source too small for the share to tell."""
    if not samples and not skipped:
        raise UserError(f"{annotation}: has no rows. Fill it, or remove its source.")
    if not samples:
        raise _refusal(skipped, annotation, "none of its rows is usable")
    if not images and (missing := [skip for skip in skipped if skip.lacks_image]):
        raise _refusal(missing, annotation, "none of its images was found")
