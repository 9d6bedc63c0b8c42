"""Lists a source's files, and finds each one's kind of container and the spans that it is read in."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from internvl_train.config import Source
from internvl_train.data.sources.containers import (
    CONVERTED,
    DELIMITED,
    HEAD_BYTES,
    TABLE_SUFFIXES,
    WORKBOOK,
    Record,
    Span,
    container,
    converted,
    detect_container_kind,
)
from internvl_train.data.sources.conversions import coco, delimited, image_folders
from internvl_train.data.sources.conversions.tables import TableSettings
from internvl_train.data.sources.folders import find_data
from internvl_train.data.sources.rows.fields import name_of
from internvl_train.data.sources.rows.formats import known_keys
from internvl_train.distributed.workers import map_in_threads
from internvl_train.errors import DamagedFile, UserError
from internvl_train.io.atomic import atomic_file
from internvl_train.io.cache import announce_disk_cost, cache_key
from internvl_train.io.storage import (
    copy_unpacked,
    find_files,
    has_random_access,
    read_range,
    size_of,
    unpacked_name,
    version_of,
)
from internvl_train.io.urls import is_remote, redacted

# A local source up to this size is identified by all its bytes. A larger one would take too long to read at each start.
READ_WHOLE_BYTES = 256 * 2**20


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
        if not self.has_cached_layout:
            self._write_layout()
        kind, spans, notes = json.loads(self._layout_path.read_bytes())
        return FileLayout(kind, [Span._make(span) for span in spans], notes)

    def scan(self, kind: str, span: Span, may_spill: bool) -> Iterator[Record | None]:
        """Yield the span's rows in order, and None for a blank line."""
        spill = self.spill(span.start) if may_spill else None
        with self._naming_damaged_file():
            yield from container(kind).scan(self.rows_path(kind), span, spill)

    def _write_layout(self) -> None:
        notes: list[str] = []
        with self._naming_damaged_file():
            if self.needs_copy and not Path(self._readable).exists():
                with atomic_file(Path(self._readable)) as file:
                    copy_unpacked(self.url, file)
            kind, rows = self._recognise(notes)
            if rows is not None:
                with atomic_file(Path(self.rows_path(kind))) as file:
                    converted.write(rows, file)
            spans = container(kind).split(self.rows_path(kind), size_of(self.rows_path(kind)))
        with atomic_file(self._layout_path) as file:
            file.write(json.dumps([kind, spans, notes]).encode())

    def _recognise(self, notes: list[str]) -> tuple[str, Iterator[converted.ConvertedRow] | None]:
        """Return the kind of container that reads the file, and its rows if it has to be converted first."""
        if self.url.endswith("/"):
            return CONVERTED, image_folders.convert(self.url.removesuffix("/"), self.table.encoding, notes)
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
            raise UserError(f"{redacted(self.url)}: {error}.") from None


def list_files(name: str, source: Source, cache: Path) -> list[SourceFile]:
    """Expand the source's `annotation`, and give each file a cache folder that changes when the file does."""
    error_prefix = f"source `{name}`"
    urls = []
    folder_versions = {}
    folder_notes = []
    try:
        for url in find_files(source.annotation, error_prefix):
            if is_remote(url) or not Path(url).is_dir():
                urls.append(url)
                continue
            data = find_data(url, source.split)
            urls += data.paths
            folder_notes += [f"{url}: {note}" for note in data.notes]
            if data.version:
                folder_versions[data.paths[0]] = data.version
        sizes = map_in_threads(size_of, urls)
    except FileNotFoundError as error:
        raise UserError(f"{error_prefix}: no file at {error.filename}. Correct its `annotation`.") from None
    read_whole = sum(sizes) <= READ_WHOLE_BYTES
    users_names = {name_of(key) for keys in source.columns.values() for key in keys}
    table = TableSettings(tuple(sorted(known_keys() | users_names)), source.sheet, source.encoding)

    def describe(index: int) -> SourceFile:
        url = urls[index]
        suffix = Path(unpacked_name(url)).suffix
        # An Arrow file is mapped into memory.
        needs_copy = not has_random_access(url) or (is_remote(url) and suffix == ".arrow")
        version = folder_versions.get(url) or version_of(url, read_whole)
        is_table = url in folder_versions or suffix in TABLE_SUFFIXES
        folder = cache / "files" / cache_key(version, needs_copy, suffix, table if is_table else None)
        return SourceFile(url, sizes[index], folder, needs_copy, table, tuple(folder_notes))

    return map_in_threads(describe, range(len(urls)))


def announce_copies(files: Sequence[SourceFile], cache: Path) -> None:
    """Print how much disk space the copies that are still to be made will take, and raise if there is too little."""
    to_copy = [file for file in files if file.needs_copy and not file.has_cached_layout]
    description = f"Files that cannot be read by range ({len(to_copy):,}) are copied, unpacked,"
    announce_disk_cost(description, "at least", sum(file.size for file in to_copy), cache)
