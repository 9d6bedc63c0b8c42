"""A part is one span of one file: the unit of work, the same for any number of workers and machines."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from internvl_train.config import Source
from internvl_train.data.sources.containers import Record, Row, Span
from internvl_train.data.sources.files import SourceFile
from internvl_train.data.sources.roots import root_of
from internvl_train.data.sources.rows import Answers
from internvl_train.errors import BadSample, RowFault

# This is in the key of all stored work. Raise it when rows are read, numbered or written out differently.
WORK_VERSION = 3

# For each row of a part, this table holds a digest of its content, and its record's place and checksum.
ROW_TABLE_FILE = "places.npy"
ROW_TABLE_DTYPE = np.dtype([("digest", "<u8"), ("offset", "<i8"), ("size", "<i8"), ("checksum", "<u4")])
BLANK_LINE_DIGEST = 0
# This lists [row index, reason, kind of fault] for each row that training could not read.
BAD_ROWS_FILE = "bad.json"
# This lists the indices of the rows that are only pictures.
WITHOUT_TEXT_FILE = "without_text.json"

_MISSING: Any = object()


@dataclass(frozen=True)
class Part:
    """One span of one file of a source. A row index counts from 0 within the part, and includes blank lines."""

    source_name: str
    source: Source
    file: SourceFile
    container_kind: str
    span: Span
    # This holds the part's row table and its verdict stores.
    folder: Path
    # A test set's rows need no answers.
    is_test: bool = False
    # A row may be only pictures.
    text_is_optional: bool = False

    # The remaining fields are known only once the part has been read.
    # The key changes with the part's rows, and with the files that they name.
    key: str = ""
    rows_before_in_file: int = 0
    rows_before_in_source: int = 0
    # A usable row has an image or a video inside it.
    holds_media: bool = False
    # A usable row gives the path or the URL of an image or a video.
    names_files: bool = False
    # Under a limit, only the rows with these indices are curated.
    chosen_rows: frozenset[int] | None = None

    @cached_property
    def root(self) -> str:
        """The folder or URL that relative paths in the rows start at."""
        return root_of(self.source, self.file.url)

    @property
    def answers(self) -> Answers:
        if self.is_test:
            return Answers.TO_GENERATE
        return Answers.TO_WRITE if self.text_is_optional else Answers.TO_EXAMINE

    @property
    def images_folder(self) -> Path:
        """The folder of the images that steps have changed."""
        return self.folder / "images"

    @property
    def file_name(self) -> str:
        """The file's name as users are shown it, without its folder or any credentials."""
        return self.file.url.rstrip("/").rpartition("/")[2]

    def row_number(self, row_index: int) -> int:
        """Return the row's number in its file, from 1."""
        return self.rows_before_in_file + row_index + 1

    def position_in_source(self, row_index: int) -> int:
        """Return the row's number among all the files of its source, from 1."""
        return self.rows_before_in_source + row_index + 1

    def describe_row(self, row_index: int, is_made: bool = False) -> str:
        """Return the words by which a message points to the row, or to a sample that was made of it."""
        row = f"row {self.row_number(row_index)} of {self.file_name} (source `{self.source_name}`)"
        return f"a sample made of {row}" if is_made else row

    def scan(self) -> Iterator[Record | None]:
        """Yield the record of each row in order, or None for a blank line. Refuse rows that have changed."""
        records = self.file.scan(self.container_kind, self.span, may_spill=False)
        for record, checksum in zip_longest(records, self.row_table()["checksum"].tolist(), fillvalue=_MISSING):
            if record is _MISSING or checksum != (record.checksum if record else 0):
                raise self.file.changed_error()
            yield record

    def row_table(self) -> NDArray[Any]:
        """Return an array [rows] of `ROW_TABLE_DTYPE`."""
        return np.load(self.folder / ROW_TABLE_FILE, mmap_mode="r")

    def bad_rows(self) -> dict[int, BadSample]:
        """Return why training could not read a row, by row index, for each such row."""
        bad_rows = json.loads((self.folder / BAD_ROWS_FILE).read_bytes())
        return {row_index: BadSample(reason, RowFault(kind)) for row_index, reason, kind in bad_rows}

    def rows_without_text(self) -> set[int]:
        return set(json.loads((self.folder / WITHOUT_TEXT_FILE).read_bytes())) if self.text_is_optional else set()

    def fetch(self, row_index: int) -> Row:
        """Read one row, without scanning those before it."""
        return self.file.fetch(self.container_kind, self.span.start, self.row_table()[row_index])
