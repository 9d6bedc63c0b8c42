"""Describes the unit of indexing work, which is to measure one span: a run of a file's rows that can be read alone.

Each task has its own result file in the cache, so it is done once, by any rank, and survives a stop.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from internvl_train.config import Source
from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.sources.containers import Span
from internvl_train.data.sources.files import SourceFile
from internvl_train.data.sources.roots import root_of
from internvl_train.data.sources.rows.formats import reading_key
from internvl_train.data.sources.rows.tally import StoredTally
from internvl_train.errors import RowFault
from internvl_train.io.cache import cache_key


@dataclass(frozen=True)
class SpanTask:
    """One span of one of a source's files, and where its measurements go."""

    source_name: str
    source: Source
    file: SourceFile
    container_kind: str
    span: Span
    is_first_in_file: bool
    result_path: Path

    @property
    def is_done(self) -> bool:
        return self.result_path.exists()


class UnusableRow(NamedTuple):
    """A row of a span that gave no sample. It is stored as a JSON list, in this order."""

    # It counts from 1 within the span.
    row: int
    offset: int
    size: int
    reason: str
    kind: RowFault


class SpanSummary(NamedTuple):
    """What a span's result file holds beside its tables. It is stored as a JSON list, in this order."""

    # Blank lines count as rows.
    rows: int
    # Some rows name files outside the container, which may change while the container does not.
    has_outside_files: bool
    # The sum of the rows' checksums, and the sum of each checksum times its row number. From the two follows
    # the same fingerprint for a source however it is split into spans.
    checksum: int
    weighted_checksum: int
    skipped: list[UnusableRow]
    tally: StoredTally


def span_tasks(name: str, source: Source, files: Sequence[SourceFile], chat: ChatFormat) -> Iterator[SpanTask]:
    """Yield a task for each span of the files, in the order of their rows."""
    for file in files:
        layout = file.layout()
        key = settings_key(source, file, chat)
        for number, span in enumerate(layout.spans):
            result_path = file.folder / f"{key}-{span.start}.npz"
            yield SpanTask(name, source, file, layout.kind, span, is_first_in_file=number == 0, result_path=result_path)


def settings_key(source: Source, file: SourceFile, chat: ChatFormat) -> str:
    """Return a key for all that a file's measurements depend on, beside the file itself."""
    return cache_key(root_of(source, file.url), reading_key(source), chat.fingerprint)


def read_summary(task: SpanTask) -> SpanSummary:
    """Read the summary of a task that is done."""
    with np.load(task.result_path) as tables:
        summary = SpanSummary._make(json.loads(tables["summary"].tobytes()))
    return summary._replace(skipped=[UnusableRow._make(fields) for fields in summary.skipped])
