"""A part is one span of one file: the unit of work, the same for any number of workers and machines."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from internvl_train.config import Source
from internvl_train.data.sources.containers import Record, Row, Span, container
from internvl_train.data.sources.files import SourceFile
from internvl_train.data.sources.rows import root_of
from internvl_train.errors import BadSample, RowFault
from internvl_train.io.urls import redacted

# A blank line has the digest 0.
PLACE = np.dtype([("digest", "<u8"), ("offset", "<i8"), ("size", "<i8")])

# Part of the key of all stored work. Raise it when rows are read, numbered or written out differently.
WORK_VERSION = 1


@dataclass(frozen=True)
class Part:
    source_name: str
    source: Source
    file: SourceFile
    kind: str
    span: Span
    # Holds what has been found out about it.
    folder: Path
    cache: Path
    # A test set's rows need no answers.
    is_test: bool = False
    # The rest is known once it has been read. The key changes with its rows and with the files that they name.
    key: str = ""
    rows_before_in_file: int = 0
    rows_before_in_source: int = 0
    holds_media: bool = False
    names_files: bool = False

    @cached_property
    def root(self) -> str:
        return root_of(self.source, self.file.url)

    def row(self, place: int) -> int:
        return self.rows_before_in_file + place + 1

    def named(self, place: int) -> str:
        return f"row {self.row(place)} of {redacted(self.file.url).rpartition('/')[2]} (source `{self.source_name}`)"

    def scan(self) -> Iterator[Record | None]:
        return self.file.scan(self.kind, self.span, may_spill=False)

    def places(self) -> NDArray[Any]:
        return np.load(self.folder / "places.npy", mmap_mode="r")

    def bad_rows(self) -> dict[int, BadSample]:
        stored = json.loads((self.folder / "bad.json").read_bytes())
        return {place: BadSample(reason, RowFault(kind)) for place, reason, kind in stored}

    def fetch(self, place: int) -> Row:
        spill = self.file.spill(self.span.start)
        if self.span.spill_bytes and not spill.exists():
            next(self.file.scan(self.kind, self.span, may_spill=True))
        _, offset, size = self.places()[place].tolist()
        return container(self.kind).fetch(self.file.readable, offset, size, spill)
