"""Reads one of a source's files: finds its kind of container and its spans, and refuses rows that have changed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from internvl_train.data.sources.containers import (
    CONVERTED,
    DELIMITED,
    HEAD_BYTES,
    WORKBOOK,
    Record,
    Row,
    Span,
    container,
    converted,
    detect_container_kind,
)
from internvl_train.data.sources.conversions import coco, delimited, image_folders
from internvl_train.data.sources.conversions.tables import TableSettings
from internvl_train.errors import DamagedFile, UserError
from internvl_train.io.seals import has_seal, read_checked, sealed_file, write_checked
from internvl_train.io.storage import (
    copy_unpacked,
    read_range,
    size_of,
    unpacked_name,
    version_of,
)

# A job that meets other rows than it expects leaves this in the file's folder, so that the next start builds that anew.
DISTRUSTED = "distrusted"


@dataclass(frozen=True)
class FileLayout:
    """A layout says which container reads a file, and in which spans."""

    kind: str
    spans: list[Span]
    # These say what a conversion has left out.
    notes: list[str]


@dataclass(frozen=True)
class SourceFile:
    """A source file is one of the files that a source's `annotation` names. A folder of images counts as one."""

    # For a folder of images, this ends in a slash.
    url: str
    size: int
    # All that is made from this version of the file is cached in this folder.
    folder: Path
    # A file that cannot be read by range, such as a compressed one, is first copied into the cache, unpacked.
    needs_copy: bool
    table: TableSettings = TableSettings()  # noqa: RUF009
    # If the file was found in a folder, these say what else is there and is not read.
    folder_notes: tuple[str, ...] = ()
    # A local file had this size and these times when it was listed. In a small source, its SHA-256 is known too.
    stamp: str | None = None
    digest: str | None = None

    @property
    def cache(self) -> Path:
        """Return the whole cache's folder."""
        return self.folder.parents[1]

    def rows_path(self, kind: str) -> str:
        """Return the path or URL that this kind of container reads the rows from."""
        return str(self.folder / "converted.jsonl") if kind == CONVERTED else self._readable

    @property
    def _readable(self) -> str:
        """Return the file's own path or URL, or that of its copy."""
        return str(self.folder / "copy") if self.needs_copy else self.url

    @property
    def has_cached_layout(self) -> bool:
        """Return whether the file's layout is in the cache."""
        return self._layout_path.exists()

    @property
    def _layout_path(self) -> Path:
        return self.folder / "layout.json"

    def spill(self, span_start: int) -> Path:
        """Return where the rows of a Parquet span are kept, unpacked."""
        return self.folder / f"{span_start}.arrow"

    def layout(self) -> FileLayout:
        """Return the file's layout from the cache. The first call finds it, and may copy or convert the file."""
        kind, spans, notes = json.loads(read_checked(self._layout_path) or self._write_layout())
        return FileLayout(kind, [Span._make(span) for span in spans], notes)

    def scan(self, kind: str, span: Span, may_spill: bool) -> Iterator[Record | None]:
        """Yield the span's rows in order, and None for a blank line."""
        spill = self.spill(span.start) if may_spill else None
        with self._naming_damaged_file():
            yield from container(kind).scan(self.rows_path(kind), span, spill)
        if self.rows_path(kind) == self.url:
            self._refuse_if_edited()

    def fetch(self, kind: str, span_start: int, location: np.void) -> Row:
        """Read one row again, by the `offset`, `size` and `checksum` of its record. Refuse one that has changed."""
        spill = self.spill(span_start)
        if kind == "parquet" and not spill.exists():
            span = next(span for span in self.layout().spans if span.start == span_start)
            next(self.scan(kind, span, may_spill=True))  # Starting a scan writes the spill.
        path = self.rows_path(kind)
        try:
            record = container(kind).fetch(path, int(location["offset"]), int(location["size"]), spill)
        except FileNotFoundError:
            lost = "has gone. Restore it, and run" if path == self.url else "its copy in the cache has gone. Run"
            raise UserError(f"{self.url}: {lost} the same command again.") from None
        except DamagedFile:
            raise self.changed_error() from None
        if record.checksum != int(location["checksum"]) or not isinstance(record.row, Row):
            raise self.changed_error()
        return record.row

    def coco_crowds(self) -> dict[str, list[str]]:
        """Return what `coco.crowds_of` does, or nothing for any other kind of file."""
        if self.layout().kind != CONVERTED or not unpacked_name(self.url).endswith(".json"):
            return {}
        size = size_of(self._readable)
        content = coco.load_if_coco(self._readable, read_range(self._readable, 0, min(size, HEAD_BYTES)), size)
        return coco.crowds_of(content) if content else {}

    def refuse_if_original_edited(self, kind: str) -> None:
        """Refuse an edit to a small file whose rows are read from a copy. It would keep a run from resuming later."""
        if self.digest and (kind == "parquet" or self.rows_path(kind) != self.url):
            self._refuse_if_edited()

    def changed_error(self) -> UserError:
        """Return the error for rows that are not those that were read before, and have the file's cache rebuilt."""
        with suppress(OSError):
            (self.folder / DISTRUSTED).touch()
        return UserError(
            f"{self.url}: has changed while it was in use, or what the cache holds of it is damaged. "
            "Undo any edit if a started run trains on it, and run the same command again."
        )

    def _refuse_if_edited(self) -> None:
        """Refuse a local file that is not as it was listed. A new time alone is no edit, where the digest can tell."""
        if self.stamp is None:
            return
        try:
            stamp = version_of(self.url, read_whole=False)
        except FileNotFoundError:
            raise UserError(f"{self.url}: has gone. Restore it, and run the same command again.") from None
        if stamp != self.stamp and (self.digest is None or self.digest != _digest_at(self.url, stamp)):
            # What was made of it since the edit may lie in the cache under its old version.
            raise self.changed_error()

    def _write_layout(self) -> bytes:
        notes: list[str] = []
        with self._naming_damaged_file():
            if self.needs_copy and not has_seal(Path(self._readable)):
                with sealed_file(Path(self._readable)) as file:
                    copy_unpacked(self.url, file)
            kind, rows = self._recognise(notes)
            if rows is not None:
                with sealed_file(Path(self.rows_path(kind))) as file:
                    converted.write(rows, file)
            spans = container(kind).split(self.rows_path(kind), size_of(self.rows_path(kind)))
        self._refuse_if_edited()
        layout = json.dumps([kind, spans, notes]).encode()
        write_checked(self._layout_path, layout)
        return layout

    def _recognise(self, notes: list[str]) -> tuple[str, Iterator[converted.ConvertedRow] | None]:
        """Return the kind of container that reads the file, and its rows if it has to be converted first."""
        if self.url.endswith("/"):
            return CONVERTED, image_folders.convert(self.url.removesuffix("/"), self.table, notes)
        size = size_of(self._readable)
        head = read_range(self._readable, 0, min(size, HEAD_BYTES))
        name = unpacked_name(self.url)
        kind = detect_container_kind(name, head)
        if kind == DELIMITED:
            return CONVERTED, delimited.convert(self._readable, self.table, notes)
        if kind == WORKBOOK:
            from internvl_train.data.sources.conversions import workbooks  # openpyxl is slow to import.

            return CONVERTED, workbooks.convert(self._readable, self.table, notes)
        if kind == "jsonl" and name.endswith(".json") and (content := coco.load_if_coco(self._readable, head, size)):
            return CONVERTED, coco.convert(content, notes)
        return kind, None

    @contextmanager
    def _naming_damaged_file(self) -> Iterator[None]:
        """Report damage under the user's name for the file. A container may know only the name of its copy."""
        try:
            yield
        except DamagedFile as error:
            raise UserError(f"{self.url}: {error}.") from None


@lru_cache(maxsize=1024)
def _digest_at(path: str, stamp: str) -> str:
    """Return a file's SHA-256. `stamp` is only part of the cache's key."""
    return version_of(path, read_whole=True)
