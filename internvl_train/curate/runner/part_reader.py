"""Cuts sources into parts and reads each once, to number its rows and find those that training could not read."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from internvl_train.config import Source
from internvl_train.curate.item import Item
from internvl_train.curate.runner.parts import (
    BAD_ROWS_FILE,
    BLANK_LINE_DIGEST,
    ROW_TABLE_DTYPE,
    ROW_TABLE_FILE,
    WITHOUT_TEXT_FILE,
    WORK_VERSION,
    Part,
)
from internvl_train.curate.runner.sampling import choose_rows
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.data.index.indexing import lay_out_files
from internvl_train.data.media.images import image_size
from internvl_train.data.media.video import measure_videos
from internvl_train.data.sources.containers import Row
from internvl_train.data.sources.containers.record import checksum_substitute
from internvl_train.data.sources.files import SourceFile
from internvl_train.data.sources.listing import list_files
from internvl_train.data.sources.media_stamps import local_media_paths, media_stamp
from internvl_train.data.sources.notes import file_notes, for_source, refuse_missing_columns
from internvl_train.data.sources.rows.formats import reading_key
from internvl_train.data.sources.rows.tally import FieldTally, StoredTally
from internvl_train.data.sources.sample import Sample
from internvl_train.data.sources.scanning import scan_rows
from internvl_train.data.sources.skipped import (
    SkippedRow,
    count_faults,
    refuse_if_nothing_left,
    refuse_if_too_many,
    refuse_unread_fields,
)
from internvl_train.distributed.workers import map_in_threads
from internvl_train.errors import FILE_FAULTS, BadSample, RowFault
from internvl_train.io.atomic import atomic_folder, remove_drafts, remove_folder
from internvl_train.io.cache import cache_key
from internvl_train.io.location import Location
from internvl_train.io.progress import print_line
from internvl_train.io.seals import is_folder_intact, seal_folder

_SUMMARY_FILE = "summary.json"
# This lists the local images and videos that the part's rows name.
_MEDIA_PATHS_FILE = "files.json"
# A row that is not even JSON has no content to digest.
_UNPARSED_DIGEST = 1


class _PartSummary(NamedTuple):
    """What reading a part found. It is stored as a JSON list, in the order of these fields."""

    # Blank lines count too.
    rows: int
    samples: int
    bad_rows: int
    media_files: int
    holds_media: bool
    names_files: bool
    # This changes when one of the local images and videos that the rows name does.
    media_stamp: str
    tally: StoredTally


class _ReadPart(NamedTuple):
    part: Part
    summary: _PartSummary


def read_parts(
    sources: dict[str, Source],
    work_dir: Path,
    cache_dir: Path,
    workers: PartWorkers,
    is_test: bool = False,
    text_is_optional_in: Collection[str] = (),
    limit: int | None = None,
) -> list[Part]:
    """Return the parts of all sources in order, on every rank, with all their fields filled in.

    With a `limit`, only each source's first parts are read, and that many of their rows are chosen.
    """
    distributed = workers.distributed
    files_by_source = distributed.on_main(
        lambda: {name: list_files(name, source, cache_dir) for name, source in sources.items()}
    )
    lay_out_files(lambda: [file for files in files_by_source.values() for file in files], cache_dir, distributed)
    unread_parts = distributed.on_main(
        partial(_list_parts, sources, files_by_source, work_dir, is_test, text_is_optional_in)
    )
    if limit:
        unread_parts = distributed.on_main(partial(_first_parts, unread_parts, limit))
    summaries = workers.map("Reading", _read_part, unread_parts)

    read_by_source: dict[str, list[_ReadPart]] = {name: [] for name in sources}
    for part, summary in zip(unread_parts, summaries, strict=True):
        read_by_source[part.source_name].append(_ReadPart(part, summary))
    parts = []
    for name, source_parts in read_by_source.items():
        completed = _complete_parts(source_parts)
        distributed.on_main(partial(_refuse_if_unusable, name, sources[name], completed, is_test))
        distributed.on_main(partial(_print_file_notes, name, files_by_source[name]))
        complete_parts = [read.part for read in completed]
        parts += choose_rows(complete_parts, limit) if limit else complete_parts
    return parts


def _first_parts(parts: Sequence[Part], limit: int) -> list[Part]:
    """Read each source's parts until they have `limit` samples, and return those."""
    samples_by_source = Counter[str]()
    first_parts = []
    for part in parts:
        if samples_by_source[part.source_name] < limit:
            samples_by_source[part.source_name] += _read_part(part).samples
            first_parts.append(part)
    return first_parts


def _list_parts(
    sources: Mapping[str, Source],
    files_by_source: Mapping[str, Sequence[SourceFile]],
    work_dir: Path,
    is_test: bool,
    text_is_optional_in: Collection[str],
) -> list[Part]:
    """Return one part, not yet read, for each span of each file."""
    parts = []
    for name, source in sources.items():
        text_is_optional = name in text_is_optional_in
        reading = "text is optional" if text_is_optional else is_test
        parse_settings = (Location(source.root or "").cache_identity(), source.category, reading, reading_key(source))
        # The same file may be listed twice, and two workers must not share a folder.
        times_listed = Counter[str]()
        for file in files_by_source[name]:
            times_listed[file.url] += 1
            layout = file.layout()
            for span in layout.spans:
                key = cache_key(
                    WORK_VERSION, name, times_listed[file.url], file.url, file.folder.name, span, parse_settings
                )
                folder = work_dir / "parts" / key[:2] / key
                parts.append(Part(name, source, file, layout.kind, span, folder, is_test, text_is_optional))
    return parts


def _complete_parts(source_parts: Sequence[_ReadPart]) -> list[_ReadPart]:
    """Return the parts of one source with the fields that reading has made known, such as where their rows start."""
    completed = []
    previous: Part | None = None
    rows_before_in_file = 0
    rows_before_in_source = 0
    for part, summary in source_parts:
        # A file that is listed twice in a row shows only in that its spans start over.
        continues_file = previous is not None and previous.file == part.file and previous.span.start < part.span.start
        if not continues_file:
            rows_before_in_file = 0
        complete_part = replace(
            part,
            key=cache_key(part.folder.name, summary.media_stamp, summary.bad_rows),
            rows_before_in_file=rows_before_in_file,
            rows_before_in_source=rows_before_in_source,
            holds_media=summary.holds_media,
            names_files=summary.names_files,
        )
        completed.append(_ReadPart(complete_part, summary))
        rows_before_in_file += summary.rows
        rows_before_in_source += summary.rows
        previous = part
    return completed


def _print_file_notes(source_name: str, files: Sequence[SourceFile]) -> None:
    """Say what is left out of the source's files. Unknown fields need no note, as kept rows have them too."""
    for note in for_source(source_name, file_notes(files)):
        print_line(note)


def _refuse_if_unusable(source_name: str, source: Source, source_parts: Sequence[_ReadPart], is_test: bool) -> None:
    """Refuse a source that has no usable row, none of its images, or a field that would stop training.

    Unlike training, curation takes any share of bad rows, except in a test set, where each could hide a leak.
    """
    tally = FieldTally()
    for read in source_parts:
        tally.merge(read.summary.tally)
    if source_parts:
        refuse_missing_columns(source_name, source, tally)
    refuse_unread_fields(_skipped_rows(source_parts))
    samples = sum(read.summary.samples for read in source_parts)
    media_files = sum(read.summary.media_files for read in source_parts)
    refuse_if_nothing_left(source_name, samples, media_files, _skipped_rows(source_parts))
    if is_test:
        bad_rows = sum(read.summary.bad_rows for read in source_parts)
        faults = count_faults(row.kind for row in _skipped_rows(source_parts))
        refuse_if_too_many(faults, samples + bad_rows, _skipped_rows(source_parts))
        for skipped_row in _skipped_rows(source_parts):
            print_line(f"{skipped_row}. Its leaks cannot be found.")


def _skipped_rows(source_parts: Sequence[_ReadPart]) -> Iterator[SkippedRow]:
    for part, summary in source_parts:
        if not summary.bad_rows:
            continue
        for row_index, error in part.bad_rows().items():
            yield SkippedRow(part.source_name, part.file.url, part.row_number(row_index), error.reason, error.kind)


def _read_part(part: Part) -> _PartSummary:
    """Return the part's summary. An earlier run's is reused, unless an image or a video has changed or turned up."""
    if is_folder_intact(part.folder):
        summary = _PartSummary._make(json.loads((part.folder / _SUMMARY_FILE).read_bytes()))
        media_paths = json.loads((part.folder / _MEDIA_PATHS_FILE).read_bytes())
        if summary.media_stamp == media_stamp(media_paths) and not _has_recovered_row(part):
            return summary
    if part.folder.exists():
        remove_folder(part.folder)  # The verdicts on the part go with it.
    return _scan_part(part)


def _has_recovered_row(part: Part) -> bool:
    """Try again the rows whose files could not be read. No stamp covers a file on a server."""

    def is_readable(row_index: int) -> bool:
        try:
            _check_media_headers(Item(part, row_index, part.fetch(row_index)).sample)
        except BadSample as error:
            return error.kind not in FILE_FAULTS
        return True

    row_indices = [row_index for row_index, error in part.bad_rows().items() if error.kind in FILE_FAULTS]
    return any(map_in_threads(is_readable, row_indices))


def _scan_part(part: Part) -> _PartSummary:
    """Parse every row, and write the part's folder."""
    row_table: list[tuple[int, int, int, int]] = []
    bad_rows: list[tuple[int, str, RowFault]] = []
    # The dict serves as an ordered set.
    media_paths: dict[str, None] = {}
    samples = 0
    rows_without_text = []
    media_files = 0
    holds_media = False
    names_files = False
    tally = FieldTally()
    rows = scan_rows(
        part.source,
        part.file,
        part.container_kind,
        part.span,
        lambda row: _check_media_headers(row.sample),
        first_number=0,
        answers=part.answers,
        may_use_threads=True,
        tally=tally,
    )
    for row in rows:
        if row is None:
            row_table.append((BLANK_LINE_DIGEST, 0, 0, 0))
            continue
        record = row.record
        digest = _row_digest(record.row) if isinstance(record.row, Row) else _UNPARSED_DIGEST
        row_table.append((digest, record.offset, record.size, record.checksum))
        files = row.sample.files if row.sample else []
        # A bad row's paths count too, so that the part is read again when a missing image turns up.
        media_paths.update(dict.fromkeys(local_media_paths(row.sample)))
        if isinstance(row.result, BadSample):
            bad_rows.append((row.number, row.result.reason, row.result.kind))
            continue
        samples += 1
        if part.text_is_optional and row.sample and not any(turn.supervised for turn in row.sample.turns):
            rows_without_text.append(row.number)
        media_files += len(files)
        holds_media = holds_media or any(file.content is not None for file in files)
        names_files = names_files or any(file.content is None for file in files)

    summary = _PartSummary(
        rows=len(row_table),
        samples=samples,
        bad_rows=len(bad_rows),
        media_files=media_files,
        holds_media=holds_media,
        names_files=names_files,
        media_stamp=media_stamp(media_paths),
        tally=tally.stored(),
    )
    remove_drafts(part.folder.parent, part.folder.name)
    with atomic_folder(part.folder) as draft:
        np.save(draft / ROW_TABLE_FILE, np.array(row_table, ROW_TABLE_DTYPE))
        (draft / _SUMMARY_FILE).write_text(json.dumps(summary))
        (draft / BAD_ROWS_FILE).write_text(json.dumps(bad_rows))
        (draft / _MEDIA_PATHS_FILE).write_text(json.dumps(list(media_paths)))
        (draft / WITHOUT_TEXT_FILE).write_text(json.dumps(rows_without_text))
        seal_folder(draft)
    return summary


def _check_media_headers(sample: Sample) -> None:
    """Raise `BadSample` unless the header of each image and video can be read."""
    for image in sample.images:
        image_size(image)
    measure_videos(sample.videos)


def _row_digest(row: Row) -> int:
    """Return 64 bits that identify the row's content, and are never those of a blank line.

    Decisions files store these, so a change to what they cover is a new decisions format.
    """
    text = json.dumps([row.stored_fields, list(row.members.values())], default=checksum_substitute, sort_keys=True)
    digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
    return _UNPARSED_DIGEST if digest == BLANK_LINE_DIGEST else digest
