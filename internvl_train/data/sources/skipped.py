"""Records the rows that were skipped, and stops a command when a source loses too many of them."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from internvl_train.errors import EXCUSED_FAULTS, RowFault, UserError
from internvl_train.safe_text import escaped_line

SKIPPED_FILE = "skipped.jsonl"
# This keeps validation sources apart from training sources in that file and in messages.
VALIDATION_PREFIX = "validation/"
# So many bad rows are tolerated in any source, however small it is.
ALWAYS_TOLERATED_ROWS = 10
MAX_SKIPPED_SHARE = 0.01
# A message shows at most this many skipped rows.
MAX_SKIPPED_EXAMPLES = 3

# The user gets the advice for the commonest kind of fault in a source.
_FIXES = {
    RowFault.MISSING_FILE: "Check the source's `root`, which relative paths start at: {setting}root=FOLDER.",
    RowFault.FORBIDDEN_FILE: "Make the files readable.",
    RowFault.DAMAGED_FILE: "The files may be from a download that did not finish.",
    RowFault.NOT_DOWNLOADED: "Download the images first, as img2dataset does, and name only its `*.tar` files.",
    RowFault.INVALID_JSON: "Save the file in UTF-8, as one JSON array or with one whole row on each line.",
    RowFault.UNKNOWN_FORMAT: (
        "Say which key holds what: {setting}columns='{{image: KEY, question: KEY, answer: KEY}}'. "
        "A preference pair has `chosen` and `rejected` in place of `answer`."
    ),
    RowFault.NO_QUESTION: "Give one question for all with {setting}prompt=TEXT, or name its key in `columns.question`.",
    RowFault.UNREAD_FIELD: "These are settings of the source, in its meta file or as in {setting}ignore_fields=KEY.",
    RowFault.FAILED_DOWNLOAD: "Download the images again.",
    RowFault.OTHER_SPLIT: "Correct the source's `split`.",
    RowFault.MISMATCHED: "Complete or remove these rows or files.",
    RowFault.WRAPPED_ROWS: "If the rows are a list under that key, save the list alone.",
    RowFault.CAPTION_WITHOUT_IMAGE: "Give each row an `image`. For plain text, write `texts` with a list of one text.",
    RowFault.UNPAIRED_TAR_MEMBER: (
        "A sample's files need one name up to the first dot, and must be neighbours (`tar --sort=name`)."
    ),
    RowFault.TOO_LARGE_FOR_A_PACK: "The packs are too small for this data.",
    RowFault.CHANGED: "Restore the files, or index them again after `internvl-train cache --prune --days 0`.",
    RowFault.REFUSED_BY_SERVER: "Check the server's log, its limits, and that it serves MODEL under that name.",
    RowFault.NO_PREFERENCE: "A pair needs one answer that is better than the other.",
    RowFault.NOT_A_PAIR: (
        "`dpo` and `mpo` need a chosen and a rejected answer. Name their keys with "
        "{setting}columns='{{chosen: KEY, rejected: KEY}}', or make pairs with `internvl-train pairs`."
    ),
    RowFault.NO_PICTURE: (
        "`distill` needs pictures. Name their key with {setting}columns='{{image: KEY}}'. To take all the images of "
        "a folder, move this file out of it."
    ),
    RowFault.OTHER: "Correct or remove these rows.",
}


@dataclass(frozen=True)
class SkippedRow:
    """A skipped row says which row could not be used, and why."""

    source: str
    file: str
    # Rows count from 1 in each file.
    row: int
    reason: str
    kind: RowFault = RowFault.OTHER

    def __str__(self) -> str:
        return escaped_line(f"Skipped row {self.row} of {self.file} (source `{self.source}`): {self.reason}")

    def stored(self) -> str:
        """Return a line for the cache. It omits the source, because sources of different names share a cached list."""
        return json.dumps([self.file, self.row, self.reason, self.kind]) + "\n"


def read_cached_skipped_rows(path: Path, source: str) -> Iterator[SkippedRow]:
    """Read a cached list of skipped rows, and attribute them to this source."""
    with path.open() as lines:
        for line in lines:
            file, row, reason, kind = json.loads(line)
            yield SkippedRow(source, file, row, reason, kind)


def count_faults(kinds: Iterable[RowFault]) -> int:
    """Count the skipped rows that a source may have only few of."""
    return sum(1 for kind in kinds if kind not in EXCUSED_FAULTS)


def refuse_unread_fields(skipped: Iterable[SkippedRow]) -> None:
    """Raise at the first row with a field that may change what is learned. The rows beside it are in doubt too."""
    for row in skipped:
        if row.kind == RowFault.UNREAD_FIELD:
            raise refusal([row], "a field that may change what is learned is not read")


def refuse_if_too_many(count: int, rows: int, skipped: Iterable[SkippedRow]) -> None:
    """Raise if `count` bad rows are too many for a source of `rows` rows, which may be an upper bound.

    `skipped` is read only to write the message.
    """
    if count > max(ALWAYS_TOLERATED_ROWS, MAX_SKIPPED_SHARE * rows):
        raise refusal(skipped, f"over 1% of its rows are unusable ({count:,} so far)")


def refuse_if_most_of_step_failed(skipped: Sequence[SkippedRow], tried: int, step: int) -> None:
    """Raise if over half of the samples that one step tried to load from a source are bad.

    A source whose disk has gone should not have to lose 1% of a billion rows first.
    """
    if len(skipped) > max(ALWAYS_TOLERATED_ROWS, tried // 2):
        raise refusal(skipped, f"{len(skipped):,} of its {tried:,} samples in step {step:,} are unusable")


def refuse_if_nothing_left(source: str, samples: int, media: int, skipped: Iterable[SkippedRow]) -> None:
    """Raise if the source has no sample, or if it names images and videos and none was found.

    This catches a wrong `root` in a source that is too small for the share of bad rows to tell.
    """
    if samples == 0:
        bad_rows = list(skipped)
        if not bad_rows:
            raise UserError(f"source `{source}`: its `annotation` has no rows. Fill it, or remove the source.")
        raise refusal(bad_rows, "none of its rows is usable")
    if media == 0:
        missing = [row for row in skipped if row.kind == RowFault.MISSING_FILE]
        if missing:
            raise refusal(missing, "none of its images was found")


def refusal(skipped: Iterable[SkippedRow], problem: str) -> UserError:
    """Return an error with the problem, a few examples of the commonest kind of fault, and the fix for that kind."""
    counts: Counter[RowFault] = Counter()
    examples_by_kind: dict[RowFault, list[SkippedRow]] = {}
    for row in skipped:
        counts[row.kind] += 1
        if counts[row.kind] <= MAX_SKIPPED_EXAMPLES:
            examples_by_kind.setdefault(row.kind, []).append(row)
    commonest_kind = max(counts, key=lambda kind: (kind not in EXCUSED_FAULTS, counts[kind]))
    examples = examples_by_kind[commonest_kind]
    lines = "".join(f"\n  {escaped_line(row.file)}, row {row.row}: {row.reason}" for row in examples)
    source = examples[0].source
    section = "validation" if source.startswith(VALIDATION_PREFIX) else "sources"
    fix = _FIXES[commonest_kind].format(setting=f"data.{section}.{source.removeprefix(VALIDATION_PREFIX)}.")
    return UserError(f"source `{source}`: {problem}:{lines}\n{fix}")
