"""The index of a source: where each sample is, its token counts and its image sizes, all memory-mapped.

It depends on the data and the chat format only, so changing limits, weights or the seed reuses it.
Rows are numbered from 1 through all of the source's files.
"""

import json
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from internvl_train.config import Source
from internvl_train.data.index.measuring import IMAGE, PLACE, SAMPLE, TOTAL, SpanTask, read_summary
from internvl_train.data.sources.containers import container
from internvl_train.data.sources.files import SourceFile
from internvl_train.data.sources.rows import parse_row, root_of
from internvl_train.data.sources.sample import Sample
from internvl_train.data.sources.skipped import SkippedRow, read_stored
from internvl_train.data.tables import Table, open_table
from internvl_train.errors import BadSample, RowFault
from internvl_train.io.urls import redacted

_TABLES = {"samples": SAMPLE, "totals": TOTAL, "images": IMAGE, "skipped_places": np.dtype(PLACE)}


class SourceIndex:
    def __init__(self, folder: Path, name: str, source: Source) -> None:
        self.folder, self.name, self.source = folder, name, source
        self.samples, self.totals, self.images, self.skipped_places = (
            open_table(folder / f"{table}.bin", dtype) for table, dtype in _TABLES.items()
        )
        self._spans = np.asarray(np.load(folder / "spans.npy", mmap_mode="r"))
        header = json.loads((folder / "index.json").read_bytes())
        # Names the rows' content, wherever it is stored.
        self.fingerprint: str = header["fingerprint"]
        self.has_outside_files: bool = header["has_outside_files"]
        self.media: int = header["media"]

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process maps the files itself instead of getting a copy.
        return type(self), (self.folder, self.name, self.source)

    @property
    def rows(self) -> int:
        return len(self.samples) + len(self.skipped_places)

    def skipped(self) -> Iterator[SkippedRow]:
        return read_stored(self.folder / "skipped.jsonl", self.name)

    def totals_of(self, sample: np.void) -> Table:
        return self.totals[sample["first_total"] : sample["first_total"] + sample["totals"]]

    def images_of(self, sample: np.void) -> Table:
        return self.images[sample["first_image"] : sample["first_image"] + self.totals_of(sample)[-1]["images"]]

    def locate(self, row: int) -> tuple[str, int]:
        """The file that a row is in, and its number there."""
        span = self._span_of(row)
        return redacted(os.fsdecode(span["url"])), row - int(span["rows_before_file"])

    def skip(self, row: int, error: BadSample) -> SkippedRow:
        return SkippedRow(self.name, *self.locate(row), error.reason, error.kind)

    def read(self, row: int) -> Sample:
        # numpy's own search would copy the whole column.
        number = bisect_left(self.samples["row"], row)
        if number == len(self.samples) or self.samples[number]["row"] != row:
            raise BadSample(
                "an image or video of the row has changed since the run was planned, or has gone", RowFault.CHANGED
            )
        return self.read_at(self.samples[number])

    def read_at(self, place: np.void) -> Sample:
        span = self._span_of(place["row"])
        folder = self.folder.parents[1] / "files" / span["folder"].decode()
        file = SourceFile(os.fsdecode(span["url"]), 0, folder, bool(span["needs_copy"]))
        fetch = container(span["kind"].decode()).fetch
        row = fetch(file.readable, int(place["offset"]), int(place["size"]), file.spill(span["start"]))
        return parse_row(row, self.source, root_of(self.source, file.url))

    def _span_of(self, row: int) -> np.void:
        span: np.void = self._spans[bisect_right(self._spans["rows_before"], row - 1) - 1]
        return span


def write_index(folder: Path, name: str, tasks: Iterable[SpanTask]) -> None:
    """Joins the measured spans, one at a time."""
    counts = dict.fromkeys(_TABLES, 0)
    spans = []
    rows = rows_before_file = outside = videos = checksum = 0
    with ExitStack() as stack:
        files = {table: stack.enter_context((folder / f"{table}.bin").open("wb")) for table in _TABLES}
        skipped = stack.enter_context((folder / "skipped.jsonl").open("w"))
        for task in tasks:
            summary, file = read_summary(task), task.file
            rows_before_file = rows if task.is_first else rows_before_file
            with np.load(task.result) as stored:
                tables = {table: stored[table] for table in ("samples", "totals", "images")}
            tables["skipped_places"] = np.array([tuple(skip[:3]) for skip in summary.skipped], PLACE)
            tables["skipped_places"]["row"] += rows
            tables["samples"]["row"] += rows
            tables["samples"]["first_total"] += counts["totals"]
            tables["samples"]["first_image"] += counts["images"]
            for table, records in tables.items():
                files[table].write(records.tobytes())
                counts[table] += len(records)
            for row, _, _, reason, kind in summary.skipped:
                skipped.write(
                    SkippedRow(name, redacted(file.url), rows - rows_before_file + row, reason, kind).stored()
                )
            location = (os.fsencode(file.url), file.folder.name, file.needs_copy, task.kind, task.span.start)
            spans.append((rows, rows_before_file, *location))
            checksum += summary.weighted_checksum + rows * summary.checksum
            outside += summary.rows_with_outside_files
            videos += int(tables["totals"]["videos"].sum())
            rows += summary.rows

    url = f"S{max((len(span[2]) for span in spans), default=1)}"
    span_type = [("rows_before", "<i8"), ("rows_before_file", "<i8"), ("url", url), ("folder", "S32")]
    span_type += [("needs_copy", "?"), ("kind", "S16"), ("start", "<i8")]
    np.save(folder / "spans.npy", np.array(spans, span_type))
    header: dict[str, Any] = {"fingerprint": f"{checksum % 2**64:016x}", "has_outside_files": bool(outside)}
    header["media"] = counts["images"] + videos
    (folder / "index.json").write_text(json.dumps(header))
