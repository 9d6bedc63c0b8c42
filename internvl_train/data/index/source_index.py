"""Opens the index of a source: where each sample is, its token counts and its image sizes, all memory-mapped.

It depends on the data and the chat format only, so changing limits, weights or the seed reuses it.
Rows are numbered from 1 through all of the source's files. `measuring.py` explains the tables.
"""

import json
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from internvl_train.config import Source
from internvl_train.data.index.measuring import IMAGE, SAMPLE, SKIPPED, TOTAL
from internvl_train.data.index.media_checksums import NO_FILES, check_media
from internvl_train.data.sources.files import SourceFile
from internvl_train.data.sources.notes import field_notes, for_source
from internvl_train.data.sources.roots import root_of
from internvl_train.data.sources.rows import parse_row
from internvl_train.data.sources.rows.tally import FieldTally
from internvl_train.data.sources.sample import Sample
from internvl_train.data.sources.skipped import SkippedRow, read_cached_skipped_rows
from internvl_train.data.tables import IntArray, Table, concatenated_ranges, open_table
from internvl_train.errors import BadSample, RowFault
from internvl_train.wording import some_of

_STALE_PREFIX = "stale-"


class SourceIndex:
    """The index that `write_index` left in a folder. It also reads any of the source's samples by its row number."""

    def __init__(self, folder: Path, name: str, source: Source, files: Sequence[SourceFile]) -> None:
        self.folder = folder
        self.name = name
        self.source = source
        self.files = files
        self.samples = open_table(folder / "samples.bin", SAMPLE)
        self.totals = open_table(folder / "totals.bin", TOTAL)
        self.images = open_table(folder / "images.bin", IMAGE)
        self.skipped_locations = open_table(folder / "skipped_places.bin", SKIPPED)
        self._spans = np.asarray(np.load(folder / "spans.npy", mmap_mode="r"))
        header = json.loads((folder / "index.json").read_bytes())
        # It names the rows' content, wherever that is stored.
        self.fingerprint: str = header["fingerprint"]
        # Whether any row names an image or a video that is not stored in the row itself.
        self.has_outside_files: bool = header["has_outside_files"]
        # It is zero only if no sample has an image or a video. A video counts once for each total that includes it.
        self.media_count: int = header["media"]
        # This counts the unusable rows by their `RowFault`.
        self.fault_counts: Counter[str] = Counter(header["fault_counts"])
        self.tally = FieldTally()
        self.tally.merge(header["tally"])
        # These sentences say what is not used of the source.
        self.notes = for_source(name, header["file_notes"] + field_notes(source, self.tally))

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process maps the files itself instead of getting a copy.
        return type(self), (self.folder, self.name, self.source, self.files)

    @property
    def rows(self) -> int:
        """Count the rows, usable or not, without blank lines."""
        return len(self.samples) + len(self.skipped_locations)

    def find(self, row: int) -> np.void:
        """Return the record of `samples` that has this row number."""
        # numpy's search would copy the whole column.
        number = bisect_left(self.samples["row"], row)
        if number == len(self.samples) or self.samples[number]["row"] != row:
            raise BadSample(
                "an image or video of the row has changed since the run was planned, or has gone", RowFault.CHANGED
            )
        sample: np.void = self.samples[number]
        return sample

    def read(self, row: int) -> Sample:
        """Read the sample with this row number from the source's files."""
        return self.read_at(self.find(row))

    def read_at(self, location: np.void) -> Sample:
        """Read the row that a record of `samples` or of `skipped_locations` points to. An edit raises `UserError`."""
        span = self._span_of(location["row"])
        file = self.files[span["file_number"]]
        row = file.fetch(span["kind"].decode(), int(span["start"]), location)
        return parse_row(row, self.source, root_of(self.source, file.url))

    def read_with_media(self, record: np.void, for_decoding: bool = True) -> Sample:
        """Read a record of `samples`, with its images' bytes. Raise `BadSample` if a file is not as it was indexed."""
        sample = self.read_at(record)
        indexed_checksum = int(record["media_checksum"])
        if indexed_checksum == NO_FILES:
            return sample
        checksum, held_images = check_media(sample, for_decoding)
        if checksum != indexed_checksum:
            names = [file.name for file in sample.files if file.content is None]
            subject = names[0] if len(names) == 1 else f"one of {some_of(names)}"
            raise BadSample(f"{subject} has changed since it was indexed", RowFault.CHANGED)
        return sample.with_images(held_images)

    def refuse_if_original_edited(self, row: int) -> None:
        """Refuse an edit to this row's file that reading the row from the cache would not show."""
        span = self._span_of(row)
        self.files[span["file_number"]].refuse_if_original_edited(span["kind"].decode())

    def mark_as_stale(self, row: int) -> None:
        """Have the next start measure this row's span again."""
        with suppress(OSError):
            (self.folder / f"{_STALE_PREFIX}{self.span_number_of(row)}").touch()

    def stale_span_numbers(self) -> set[int]:
        return {int(path.name.removeprefix(_STALE_PREFIX)) for path in self.folder.glob(f"{_STALE_PREFIX}*")}

    def has_other_media(self, record: np.void) -> bool:
        """Return whether a file of this record of `samples` has gone or changed."""
        try:
            self.read_with_media(record, for_decoding=False)
        except BadSample:
            return True
        return False

    def totals_of(self, sample: np.void) -> Table:
        """Return the records of `totals` that belong to a record of `samples`."""
        first = sample["first_total"]
        return self.totals[first : first + sample["totals"]]

    def images_of(self, sample: np.void) -> Table:
        """Return the records of `images` that belong to a record of `samples`."""
        first = sample["first_image"]
        count = self.totals_of(sample)[-1]["images"]
        return self.images[first : first + count]

    def frame_sizes(self, samples: Table, videos: IntArray) -> Table:
        """Return the records of `images` for the first so many videos of each of these records of `samples`."""
        images = self.totals["images"][samples["first_total"] + samples["totals"] - 1]
        sizes: Table = self.images[concatenated_ranges(samples["first_image"] + images, videos)]
        return sizes

    def locate(self, row: int) -> tuple[str, int]:
        """Return the file that a row is in, as it may be shown, and the row's number in that file."""
        span = self._span_of(row)
        return str(self.files[span["file_number"]].url), row - int(span["rows_before_file"])

    def skip(self, row: int, error: BadSample) -> SkippedRow:
        """Return the report that this row is left out because of the error. The index does not change."""
        file, row_in_file = self.locate(row)
        return SkippedRow(self.name, file, row_in_file, error.reason, error.kind)

    def skipped(self) -> Iterator[SkippedRow]:
        """Yield the rows that were found unusable while indexing."""
        return read_cached_skipped_rows(self.folder / "skipped.jsonl", self.name)

    def span_number_of(self, row: int) -> int:
        """Return the position of the last span that has fewer than `row` rows before it."""
        return bisect_right(self._spans["rows_before"], row - 1) - 1

    def _span_of(self, row: int) -> np.void:
        span: np.void = self._spans[self.span_number_of(row)]
        return span
