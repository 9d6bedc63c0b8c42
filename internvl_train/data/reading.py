"""Reads a source's samples in order, without an index, for commands that visit each once."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from internvl_train.config import Source
from internvl_train.data.files import announce_copies, list_files
from internvl_train.data.rows import parse_row, root_of
from internvl_train.data.sample import Sample
from internvl_train.data.skipped import Skipped, refuse_if_nothing_left, refuse_if_too_many
from internvl_train.errors import BadSample
from internvl_train.progress import progress
from internvl_train.urls import shown

T = TypeVar("T")


class Read(NamedTuple):
    row: int
    fields: dict[str, Any]
    sample: Sample


def read_source(
    title: str, name: str, source: Source, cache: Path, convert: Callable[[Read], T], skipped: list[Skipped]
) -> Iterator[T]:
    """A row that is bad, or that `convert` finds bad, goes to `skipped`. Too many are refused, as in training."""
    files = list_files(name, source, cache)
    announce_copies(files, cache)
    layouts = [file.layout() for file in files]
    spans = [span for layout in layouts for span in layout.spans]
    most_rows, lost = sum(span.most_rows for span in spans), list[Skipped]()
    samples = media = done = 0
    with progress(f"{title} {name}", len(spans)) as report:
        for file, layout in zip(files, layouts, strict=True):
            row, root = 0, root_of(source, file.url)
            for span in layout.spans:
                for record in file.scan(layout.kind, span, may_spill=False):
                    row += 1
                    if record is None:
                        continue
                    try:
                        sample = parse_row(record.row, source, root)
                        converted = convert(Read(row, getattr(record.row, "fields", {}), sample))
                    except BadSample as error:
                        lost.append(Skipped(name, shown(file.url), row, str(error)))
                        refuse_if_too_many(len(lost), most_rows, lost)
                        continue
                    samples, media = samples + 1, media + len(sample.media)
                    yield converted
                    report(done, f"{samples:,} samples")
                done += 1
        report(done, f"{samples:,} samples")
    refuse_if_too_many(len(lost), len(lost) + samples, lost)
    refuse_if_nothing_left(name, samples, media, lost)
    skipped += lost
