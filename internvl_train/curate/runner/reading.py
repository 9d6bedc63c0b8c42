"""The first pass: numbers the rows, and finds those that training could not read."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from stat import S_ISDIR
from typing import NamedTuple

import numpy as np

from internvl_train.config import Source
from internvl_train.curate.runner.parts import PLACE, WORK_VERSION, Part
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.data.index.indexing import lay_out
from internvl_train.data.media.images import image_size
from internvl_train.data.media.video import measure_videos
from internvl_train.data.sources.containers import Row
from internvl_train.data.sources.containers.record import stand_in
from internvl_train.data.sources.files import list_files
from internvl_train.data.sources.scanning import ParsedRow, scan_rows
from internvl_train.data.sources.skipped import SkippedRow, refuse_if_nothing_left, refuse_if_too_many
from internvl_train.errors import BadSample, RowFault
from internvl_train.io.atomic import atomic_folder, remove_drafts, remove_folder
from internvl_train.io.cache import cache_key
from internvl_train.io.urls import is_remote, redacted


class _Summary(NamedTuple):
    rows: int
    samples: int
    bad: int
    media: int
    holds_media: bool
    names_files: bool
    # Of the image and video files that its rows name.
    stamp: str


def read_parts(
    sources: dict[str, Source], work: Path, cache: Path, workers: PartWorkers, is_test: bool = False
) -> list[Part]:
    files = workers.distributed.on_main(
        lambda: {name: list_files(name, source, cache) for name, source in sources.items()}
    )
    lay_out(lambda: [file for own in files.values() for file in own], cache, workers.distributed)

    def unread() -> Iterable[Part]:
        for name, source in sources.items():
            visits = Counter[str]()
            for file in files[name]:
                visits[file.url] += 1
                layout = file.layout()
                for span in layout.spans:
                    settings = (source.root, source.caption_prompt, source.system_prompt, source.category, is_test)
                    # The same file may be listed twice, and two workers must not share a folder.
                    key = cache_key(WORK_VERSION, name, visits[file.url], file.url, file.folder.name, span, settings)
                    yield Part(name, source, file, layout.kind, span, work / "parts" / key[:2] / key, cache, is_test)

    parts = workers.distributed.on_main(lambda: list(unread()))
    summaries = workers.map("Reading", _read, parts)
    by_source: dict[str, list[tuple[Part, _Summary]]] = {name: [] for name in sources}
    in_file, in_source, last_start = 0, Counter[str](), -1
    for part, summary in zip(parts, summaries, strict=True):
        own = by_source[part.source_name]
        if not own or own[-1][0].file != part.file or part.span.start <= last_start:
            in_file = 0
        known = replace(
            part,
            key=cache_key(part.folder.name, summary.stamp),
            rows_before_in_file=in_file,
            rows_before_in_source=in_source[part.source_name],
            holds_media=summary.holds_media,
            names_files=summary.names_files,
        )
        own.append((known, summary))
        in_file, last_start = in_file + summary.rows, part.span.start
        in_source[part.source_name] += summary.rows
    for name, own in by_source.items():
        workers.distributed.on_main(partial(_refuse_if_unusable, name, own, is_test))
    return [part for own in by_source.values() for part, _ in own]


def _refuse_if_unusable(name: str, parts: list[tuple[Part, _Summary]], is_test: bool) -> None:
    """Unlike training, this takes any share of bad rows. But not in a test set, where each could hide a leak."""

    def skipped() -> Iterable[SkippedRow]:
        for part, summary in parts:
            for place, error in part.bad_rows().items() if summary.bad else ():
                yield SkippedRow(name, redacted(part.file.url), part.row(place), error.reason, error.kind)

    samples, bad = (sum(getattr(summary, count) for _, summary in parts) for count in ("samples", "bad"))
    refuse_if_nothing_left(name, samples, sum(summary.media for _, summary in parts), skipped())
    if is_test:
        refuse_if_too_many(bad, samples + bad, skipped())
        for skip in skipped():
            print(f"{skip}. Its leaks cannot be found.", flush=True)


def _read(part: Part) -> _Summary:
    if part.folder.exists():
        summary = _Summary(*json.loads((part.folder / "summary.json").read_bytes()))
        if summary.stamp == _stamp(json.loads((part.folder / "files.json").read_bytes())):
            return summary
        remove_folder(part.folder)
    places, bad, named = [], list[tuple[int, str, RowFault]](), dict[str, None]()
    samples = media = 0
    holds_media = names_files = False
    rows = scan_rows(
        part.source,
        part.file,
        part.kind,
        part.span,
        _open_media,
        first_number=0,
        needs_answer=not part.is_test,
        may_use_threads=True,
    )
    for row in rows:
        if row is None:
            places.append((0, 0, 0))
            continue
        record = row.record
        places.append((_digest(record.row) if isinstance(record.row, Row) else 1, record.offset, record.size))
        files = row.sample.files if row.sample else []
        named |= dict.fromkeys(file.name for file in files if file.content is None and not is_remote(file.name))
        if isinstance(row.result, BadSample):
            bad.append((row.number, row.result.reason, row.result.kind))
            continue
        samples, media = samples + 1, media + len(files)
        holds_media = holds_media or any(file.content is not None for file in files)
        names_files = names_files or any(file.content is None for file in files)
    summary = _Summary(len(places), samples, len(bad), media, holds_media, names_files, _stamp(named))
    remove_drafts(part.folder.parent, part.folder.name)
    with atomic_folder(part.folder) as draft:
        np.save(draft / "places.npy", np.array(places, PLACE))
        for name, content in {"summary": summary, "bad": bad, "files": list(named)}.items():
            (draft / f"{name}.json").write_text(json.dumps(content))
    return summary


def _open_media(row: ParsedRow) -> None:
    """Raise `BadSample` unless the header of each image and video can be read."""
    for image in row.sample.images:
        image_size(image)
    measure_videos(row.sample.videos)


def _stamp(names: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for name in names:
        with suppress(OSError, ValueError):
            status = Path(name).stat()
            frames = sorted(Path(name).iterdir()) if S_ISDIR(status.st_mode) else []
            for own in (status, *map(Path.stat, frames)):
                digest.update(f"{own.st_size} {own.st_mtime_ns} {own.st_mode},".encode())
        digest.update(b"\n")
    return digest.hexdigest()


def _digest(row: Row) -> int:
    """Decisions files store these: a change to what they cover is a new decisions format."""
    text = json.dumps([row.fields, list(row.members.values())], default=stand_in, sort_keys=True)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) or 1
