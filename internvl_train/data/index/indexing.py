"""Brings the sources' indexes up to date, on all cores of all ranks. What a stopped attempt finished is kept."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from internvl_train.config import Source
from internvl_train.data.index.measuring import SpanTask, measure, measure_span, read_summary, settings_key, span_tasks
from internvl_train.data.index.source_index import SourceIndex, write_index
from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.sources.files import SourceFile, announce_copies, list_files
from internvl_train.data.sources.skipped import SkippedRow, refuse_if_too_many
from internvl_train.data.tables import evenly_spaced
from internvl_train.distributed.ranks import SINGLE_RANK, RankGroup, ranks_on_this_node, require_shared
from internvl_train.distributed.workers import available_cores, map_in_processes, map_in_threads
from internvl_train.errors import BadSample
from internvl_train.io.atomic import build_once
from internvl_train.io.cache import announce_disk_cost, cache_key
from internvl_train.io.progress import progress
from internvl_train.io.urls import redacted

# Looking at every image again would take as long as indexing.
ROWS_TO_RECHECK = 256
# Less than this is done sooner than worker processes start.
PARALLEL_FROM_BYTES = 2**19
_PARALLEL_LAYOUT_FROM_BYTES = 2**26


@dataclass(frozen=True)
class _Job:
    name: str
    source: Source
    files: list[SourceFile]
    folder: Path

    def tasks(self, chat: ChatFormat) -> Iterator[SpanTask]:
        return span_tasks(self.name, self.source, self.files, chat)

    def measured(self, chat: ChatFormat) -> Iterator[SpanTask]:
        tasks = span_tasks(self.name, self.source, [file for file in self.files if file.is_laid_out], chat)
        return (task for task in tasks if task.result.exists())

    def index(self) -> SourceIndex:
        return SourceIndex(self.folder, self.name, self.source)


def index_sources(
    sources: dict[str, Source], chat: ChatFormat, cache: Path, distributed: RankGroup = SINGLE_RANK
) -> list[SourceIndex]:
    require_shared(cache, "data.cache_dir", distributed)
    jobs = distributed.on_main(lambda: [_job(name, source, chat, cache) for name, source in sources.items()])
    unchecked = distributed.on_main(partial(_forget_stale, jobs, chat))
    _build(jobs, chat, cache, distributed)
    if unchecked:
        distributed.on_main(partial(_forget_stale, unchecked, chat))
        _build(unchecked, chat, cache, distributed)
    return [job.index() for job in jobs]


def _build(jobs: Sequence[_Job], chat: ChatFormat, cache: Path, distributed: RankGroup) -> None:
    lay_out(lambda: [file for job in jobs if not job.folder.exists() for file in job.files], cache, distributed)
    tasks, most_rows = distributed.on_main(partial(_spans_to_measure, jobs, chat, cache))
    if tasks:
        distributed.on_each(partial(_measure, tasks, most_rows, chat))
    distributed.on_main(partial(_join, jobs, chat))


def _job(name: str, source: Source, chat: ChatFormat, cache: Path) -> _Job:
    files = list_files(name, source, cache)
    key = cache_key([(file.url, file.folder.name, settings_key(source, file, chat)) for file in files])
    return _Job(name, source, files, cache / "index" / key)


def _forget_stale(jobs: Sequence[_Job], chat: ChatFormat) -> list[_Job]:
    """Drops what is cached of a source whose images or videos have changed since.

    That takes an index to tell. Returns the jobs that have none yet, but have spans from an earlier start.
    """
    unchecked = []
    for job in jobs:
        if not job.folder.exists():
            unchecked += [job] if any(job.measured(chat)) else []
            continue
        kept_changed, skipped_changed = _recheck(job.index(), chat)
        if kept_changed or skipped_changed:
            shutil.rmtree(job.folder)
            for task in job.measured(chat):
                summary = read_summary(task)
                if summary.rows_with_outside_files and (kept_changed or summary.skipped):
                    task.result.unlink()
    return unchecked


def _recheck(index: SourceIndex, chat: ChatFormat) -> tuple[bool, bool]:
    """Whether any of an even spread of the kept rows measures differently now, and any of the skipped ones."""

    def media_now(place: np.void) -> tuple[list[tuple[int, int]], int] | None:
        try:
            measures = measure(index.read_at(place), chat)
        except BadSample:
            return None
        return measures.image_sizes, measures.frames

    if not index.has_outside_files:
        return False, False
    kept, skipped = (list(evenly_spaced(table, ROWS_TO_RECHECK)) for table in (index.samples, index.skipped_places))
    before = [(index.images_of(sample).tolist(), sample["frames"]) for sample in kept]
    return map_in_threads(media_now, kept) != before, any(map_in_threads(media_now, skipped))


def lay_out(wanted: Callable[[], Sequence[SourceFile]], cache: Path, distributed: RankGroup) -> None:
    """Only rank 0 calls `wanted`, and looks which of those files are new."""

    def new_files() -> list[SourceFile]:
        files = list({file.folder: file for file in wanted() if not file.is_laid_out}.values())
        announce_copies(files, cache)
        return files

    if files := distributed.on_main(new_files):
        distributed.on_each(partial(_lay_out_share, files))


def _lay_out_share(files: Sequence[SourceFile], rank: int, ranks: int) -> None:
    own = files[rank::ranks]
    workers = (
        available_cores(ranks_on_this_node()) if sum(file.size for file in own) >= _PARALLEL_LAYOUT_FROM_BYTES else 1
    )
    with progress("Opening files", len(own), visible=rank == 0) as report:
        for done, _ in enumerate(map_in_processes(SourceFile.layout, own, workers), 1):
            report(done)


def _spans_to_measure(jobs: Sequence[_Job], chat: ChatFormat, cache: Path) -> tuple[list[SpanTask], Counter[str]]:
    """Also returns an upper bound on each source's rows."""
    tasks = [task for job in jobs if not job.folder.exists() for task in job.tasks(chat)]
    most_rows: Counter[str] = Counter()
    for task in tasks:
        most_rows[task.source_name] += task.span.most_rows
    missing = list({task.result: task for task in tasks if not task.result.exists()}.values())
    spills = {task.file.spill(task.span.start): task.span.spill_bytes for task in missing if task.span.spill_bytes}
    cost = sum(size for path, size in spills.items() if not path.exists())
    announce_disk_cost("Parquet cannot be read row by row, and is unpacked", "about", cost, cache)
    if 0 < len(missing) < len({task.result for task in tasks}):
        print(f"Indexing goes on: {len(missing):,} of {len(tasks):,} parts are left.", flush=True)
    return missing, most_rows


def _measure(tasks: Sequence[SpanTask], most_rows: Counter[str], chat: ChatFormat, rank: int, ranks: int) -> None:
    own = tasks[rank::ranks]
    workers = (
        available_cores(ranks_on_this_node()) if sum(task.span.bytes for task in own) >= PARALLEL_FROM_BYTES else 1
    )
    rows, lost = 0, Counter[str]()
    examples: dict[str, list[SkippedRow]] = {}
    title = "Indexing" if ranks == 1 else f"Indexing (rank 0 of {ranks})"
    with (
        closing(map_in_processes(partial(measure_span, chat), own, workers)) as summaries,
        progress(title, len(own), visible=rank == 0) as report,
    ):
        for done, (task, summary) in enumerate(zip(own, summaries, strict=True), 1):
            name, rows = task.source_name, rows + summary.rows
            report(done, f"{name}  {rows:,} new rows")
            lost[name] += len(summary.skipped)
            # Only in a file's first span are row numbers known yet. They let a wrong `root` stop early.
            if task.is_first and summary.skipped and name not in examples:
                examples[name] = [
                    SkippedRow(name, redacted(task.file.url), skip[0], *skip[3:]) for skip in summary.skipped
                ]
            if name in examples:
                refuse_if_too_many(lost[name], most_rows[name], examples[name])


def _join(jobs: Sequence[_Job], chat: ChatFormat) -> None:
    def measured(job: _Job) -> Iterator[SpanTask]:
        for task in job.tasks(chat):
            if not task.result.exists():  # A network file system may not show another node's file yet.
                measure_span(chat, task)
            yield task

    for job in jobs:
        build_once(job.folder, partial(write_index, name=job.name, tasks=measured(job)))
