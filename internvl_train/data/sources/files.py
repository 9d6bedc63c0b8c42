"""Lists a source's files, and finds each one's kind of container and the spans that it is read in."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from internvl_train.config import Source
from internvl_train.data.sources.containers import HEAD_BYTES, Record, Span, container, detect_container_kind
from internvl_train.distributed.workers import map_in_threads
from internvl_train.errors import DamagedFile, UserError
from internvl_train.io.atomic import atomic_file
from internvl_train.io.cache import announce_disk_cost, cache_key
from internvl_train.io.storage import copy_unpacked, find_files, has_random_access, read_range, size_of, version_of
from internvl_train.io.urls import redacted

# A local source up to this size is identified by all its bytes. A larger one would take too long to read at each start.
READ_WHOLE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class FileLayout:
    """A layout says which container reads a file, and in which spans."""

    kind: str
    spans: list[Span]


@dataclass(frozen=True)
class SourceFile:
    """A source file is one of the files that a source's `annotation` names."""

    url: str
    size: int
    # All that is made from this version of the file is cached in this folder.
    folder: Path
    # A file that cannot be read by range, such as a compressed one, is first copied into the cache, unpacked.
    needs_copy: bool

    @property
    def readable(self) -> str:
        """Return the path or URL to read the rows from: the file's own, or that of its copy."""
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
        """Return the file's layout from the cache. The first call finds it, and copies the file if that is needed."""
        if not self.has_cached_layout:
            self._write_layout()
        kind, spans = json.loads(self._layout_path.read_bytes())
        return FileLayout(kind, [Span._make(span) for span in spans])

    def scan(self, kind: str, span: Span, may_spill: bool) -> Iterator[Record | None]:
        """Yield the span's rows in order, and None for a blank line."""
        spill = self.spill(span.start) if may_spill else None
        with self._naming_damaged_file():
            yield from container(kind).scan(self.readable, span, spill)

    def _write_layout(self) -> None:
        with self._naming_damaged_file():
            if self.needs_copy and not Path(self.readable).exists():
                with atomic_file(Path(self.readable)) as file:
                    copy_unpacked(self.url, file)
            size = size_of(self.readable)
            head = read_range(self.readable, 0, min(size, HEAD_BYTES))
            kind = detect_container_kind(self.url, head)
            spans = container(kind).split(self.readable, size)
        with atomic_file(self._layout_path) as file:
            file.write(json.dumps([kind, spans]).encode())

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
    try:
        urls = find_files(source.annotation, error_prefix)
        sizes = map_in_threads(size_of, urls)
    except FileNotFoundError as error:
        raise UserError(f"{error_prefix}: no file at {error.filename}. Correct its `annotation`.") from None
    read_whole = sum(sizes) <= READ_WHOLE_BYTES

    def describe(index: int) -> SourceFile:
        url = urls[index]
        needs_copy = not has_random_access(url)
        folder = cache / "files" / cache_key(version_of(url, read_whole), needs_copy)
        return SourceFile(url, sizes[index], folder, needs_copy)

    return map_in_threads(describe, range(len(urls)))


def announce_copies(files: Sequence[SourceFile], cache: Path) -> None:
    """Print how much disk space the copies that are still to be made will take, and raise if there is too little."""
    to_copy = [file for file in files if file.needs_copy and not file.has_cached_layout]
    description = f"Files that cannot be read by range ({len(to_copy):,}) are copied, unpacked,"
    announce_disk_cost(description, "at least", sum(file.size for file in to_copy), cache)
