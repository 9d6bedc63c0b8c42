"""Rows that were left out, and how many of them a source may lose."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from internvl_train.errors import RowFault, UserError

SKIPPED = "skipped.jsonl"
HANDFUL = 10
MAX_SKIPPED_SHARE = 0.01
EXAMPLES = 3

# What to do when that kind of fault is a source's commonest.
_FIXES = {
    RowFault.MISSING_FILE: "Check the source's `root`, which relative paths start at.",
    RowFault.FORBIDDEN_FILE: "Make the files readable.",
    RowFault.DAMAGED_FILE: "The files may be from a download that did not finish.",
    RowFault.NOT_DOWNLOADED: "Download the images first, as img2dataset does, and name only its `*.tar` files.",
    RowFault.INVALID_JSON: "Save the file in UTF-8, as one JSON array or with one whole row on each line.",
    RowFault.UNKNOWN_FORMAT: "Rename the keys to those of a known shape, such as `messages`, or `image` and `caption`.",
    RowFault.WRAPPED_ROWS: "If the rows are a list under that key, save the list alone.",
    RowFault.CAPTION_WITHOUT_IMAGE: "Give each row an `image`. For plain text, write `texts` with a list of one text.",
    RowFault.UNPAIRED_TAR_MEMBER: (
        "A sample's files need one name up to the first dot, and must be neighbours (`tar --sort=name`)."
    ),
    RowFault.TOO_LARGE_FOR_A_PACK: "The packs are too small for this data.",
    RowFault.CHANGED: "Clear data.cache_dir, and start a new run.",
    RowFault.OTHER: "Correct or remove these rows.",
}


@dataclass(frozen=True)
class SkippedRow:
    source: str
    file: str
    # From 1, in that file.
    row: int
    reason: str
    kind: RowFault = RowFault.OTHER

    def __str__(self) -> str:
        return f"Skipped row {self.row} of {self.file} (source `{self.source}`): {self.reason}"

    def stored(self) -> str:
        """A line for the cache, where sources of different names share a list."""
        return json.dumps([self.file, self.row, self.reason, self.kind]) + "\n"


def read_stored(path: Path, source: str) -> Iterator[SkippedRow]:
    with path.open() as lines:
        yield from (SkippedRow(source, *json.loads(line)) for line in lines)


def refuse_if_too_many(count: int, rows: int, skipped: Iterable[SkippedRow]) -> None:
    """`rows` may be an upper bound. `skipped` is read only to refuse."""
    if count > max(HANDFUL, MAX_SKIPPED_SHARE * rows):
        raise _refusal(skipped, f"over 1% of its rows are unusable ({count:,} so far)")


def refuse_if_most(skipped: Sequence[SkippedRow], tried: int, step: int) -> None:
    """A source whose disk has gone should not have to lose 1% of a billion rows first."""
    if len(skipped) > max(HANDFUL, tried // 2):
        raise _refusal(skipped, f"{len(skipped):,} of its {tried:,} samples in step {step:,} are unusable")


def refuse_if_nothing_left(source: str, samples: int, media: int, skipped: Iterable[SkippedRow]) -> None:
    """Catches a wrong `root` in a source too small for the share to tell."""
    if samples and media:
        return
    if not samples:
        if not (skipped := list(skipped)):
            raise UserError(f"source `{source}`: its `annotation` has no rows. Fill it, or remove the source.")
        raise _refusal(skipped, "none of its rows is usable")
    if missing := [skip for skip in skipped if skip.kind == RowFault.MISSING_FILE]:
        raise _refusal(missing, "none of its images was found")


def _refusal(skipped: Iterable[SkippedRow], problem: str) -> UserError:
    counts: Counter[str] = Counter()
    examples: dict[str, list[SkippedRow]] = {}
    for skip in skipped:
        fix = _FIXES[skip.kind]
        counts[fix] += 1
        if counts[fix] <= EXAMPLES:
            examples.setdefault(fix, []).append(skip)
    ((fix, _),) = counts.most_common(1)
    lines = "".join(f"\n  {skip.file}, row {skip.row}: {skip.reason}" for skip in examples[fix])
    return UserError(f"source `{examples[fix][0].source}`: {problem}:{lines}\n{fix}")
