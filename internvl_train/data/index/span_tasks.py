"""Describes the unit of indexing work, which is to measure one span: a run of a file's rows that can be read alone.

Each task has its own result file in the cache, so it is done once, by any rank, and survives a stop.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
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
from internvl_train.data.tables import Table
from internvl_train.errors import RowFault
from internvl_train.io.cache import cache_key
from internvl_train.io.location import Location
from internvl_train.io.seals import read_checked, write_checked


@dataclass(frozen=True)
class SpanTask:
    """One span of one of a source's files, and where its measurements go."""

    source_name: str
    source: Source
    file: SourceFile
    # It is the file's position among those that the task was listed with.
    file_number: int
    container_kind: str
    span: Span
    is_first_in_file: bool
    result_path: Path

    @property
    def is_done(self) -> bool:
        return read_checked(self.result_path) is not None


class UnusableRow(NamedTuple):
    """A row of a span that gave no sample. It is stored as a JSON list, in this order."""

    # It counts from 1 within the span.
    row: int
    offset: int
    size: int
    checksum: int
    names_outside_files: bool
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
    # This changes when one of the local images and videos that the rows name does.
    media_stamp: str


class SpanResult(NamedTuple):
    """All that measuring a span has found."""

    summary: SpanSummary
    # `measuring.py` explains them.
    tables: dict[str, Table]
    media_paths: list[str]


def span_tasks(name: str, source: Source, files: Sequence[SourceFile], chat: ChatFormat) -> Iterator[SpanTask]:
    """Yield a task for each span of the files, in the order of their rows."""
    for file_number, file in enumerate(files):
        layout = file.layout()
        key = settings_key(source, file, chat)
        for number, span in enumerate(layout.spans):
            result_path = file.folder / f"{key}-{span.start}.npz"
            yield SpanTask(
                name,
                source,
                file,
                file_number,
                layout.kind,
                span,
                is_first_in_file=number == 0,
                result_path=result_path,
            )


def settings_key(source: Source, file: SourceFile, chat: ChatFormat) -> str:
    """Return a key for all that a file's measurements depend on, beside the file itself."""
    root = Location(root_of(source, file.url)).cache_identity()
    by_motion = ["motion", source.min_frames] if source.frame_sampling == "motion" else []
    return cache_key(root, reading_key(source), chat.fingerprint, *by_motion)


def write_result(task: SpanTask, result: SpanResult) -> None:
    notes = np.frombuffer(json.dumps([result.summary, result.media_paths]).encode(), np.uint8)
    content = BytesIO()
    np.savez(content, notes=notes, **result.tables)  # type: ignore[arg-type]
    write_checked(task.result_path, content.getvalue())


def read_result(task: SpanTask) -> SpanResult | None:
    """Return the task's result, or None if it has none or that is damaged."""
    content = read_checked(task.result_path)
    if content is None:
        return None
    with np.load(BytesIO(content)) as stored:
        tables = dict(stored)
    summary_fields, media_paths = json.loads(tables.pop("notes").tobytes())
    summary = SpanSummary._make(summary_fields)
    skipped = [UnusableRow._make(fields) for fields in summary.skipped]
    return SpanResult(summary._replace(skipped=skipped), tables, media_paths)
