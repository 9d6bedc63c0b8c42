"""A source's files: which they are, what kind each is, and the spans that it is read in."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from internvl_train.config import Source
from internvl_train.data.sources.containers import HEAD_BYTES, Record, Span, container, recognise
from internvl_train.distributed.workers import map_in_threads
from internvl_train.errors import DamagedFile, UserError
from internvl_train.io.atomic import atomic_file
from internvl_train.io.cache import announce_disk_cost, cache_key
from internvl_train.io.storage import copy_unpacked, find_files, has_random_access, read_range, size_of, version_of
from internvl_train.io.urls import redacted

# A smaller local source is known by its bytes. A larger one would take too long to read at every start.
READ_WHOLE_BYTES = 2**28


@dataclass(frozen=True)
class FileLayout:
    kind: str
    spans: list[Span]


@dataclass(frozen=True)
class SourceFile:
    url: str
    size: int
    # Where all that is made from this version of the file is cached.
    folder: Path
    needs_copy: bool

    @property
    def readable(self) -> str:
        return str(self.folder / "copy") if self.needs_copy else self.url

    @property
    def is_laid_out(self) -> bool:
        return (self.folder / "layout.json").exists()

    def spill(self, span_start: int) -> Path:
        return self.folder / f"{span_start}.arrow"

    def layout(self) -> FileLayout:
        if not self.is_laid_out:
            with self._named_errors():
                if self.needs_copy and not Path(self.readable).exists():
                    with atomic_file(Path(self.readable)) as file:
                        copy_unpacked(self.url, file)
                size = size_of(self.readable)
                kind = recognise(self.url, read_range(self.readable, 0, min(size, HEAD_BYTES)))
                spans = container(kind).split(self.readable, size)
            with atomic_file(self.folder / "layout.json") as file:
                file.write(json.dumps([kind, spans]).encode())
        kind, spans = json.loads((self.folder / "layout.json").read_bytes())
        return FileLayout(kind, [Span(*span) for span in spans])

    def scan(self, kind: str, span: Span, may_spill: bool) -> Iterator[Record | None]:
        with self._named_errors():
            yield from container(kind).scan(self.readable, span, self.spill(span.start) if may_spill else None)

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except DamagedFile as error:
            raise UserError(f"{redacted(self.url)}: {error}.") from None


def list_files(name: str, source: Source, cache: Path) -> list[SourceFile]:
    where = f"source `{name}`"
    try:
        urls = find_files(source.annotation, where)
        sizes = map_in_threads(size_of, urls)
    except FileNotFoundError as error:
        raise UserError(f"{where}: no file at {error.filename}. Correct its `annotation`.") from None
    read_whole = sum(sizes) <= READ_WHOLE_BYTES

    def describe(number: int) -> SourceFile:
        url, needs_copy = urls[number], not has_random_access(urls[number])
        return SourceFile(
            url, sizes[number], cache / "files" / cache_key(version_of(url, read_whole), needs_copy), needs_copy
        )

    return map_in_threads(describe, range(len(urls)))


def announce_copies(files: Sequence[SourceFile], cache: Path) -> None:
    copied = [file for file in files if file.needs_copy and not file.is_laid_out]
    what = f"Files that cannot be read by range ({len(copied):,}) are copied, unpacked,"
    announce_disk_cost(what, "at least", sum(file.size for file in copied), cache)
