"""Brings the sources' indexes up to date, on all cores of all ranks. What a stopped attempt finished is kept.

An index is built in three phases, and each leaves its results in the cache:

1. Each file is *laid out*: copied if it must be, recognised, and divided into spans, which can be read apart.
2. Each span is measured (`measuring.py`).
3. Rank 0 joins a source's spans into its index (`index_writer.py`).
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from internvl_train.config import Source
from internvl_train.data.index.index_writer import write_index
from internvl_train.data.index.measuring import measure_span
from internvl_train.data.index.media_changes import find_stale_spans
from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.index.span_tasks import SpanResult, SpanTask, read_result, settings_key, span_tasks
from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.sources.files import SourceFile
from internvl_train.data.sources.listing import announce_copies, list_files
from internvl_train.data.sources.notes import file_notes
from internvl_train.data.sources.skipped import SkippedRow, count_faults, refuse_if_too_many, refuse_unread_fields
from internvl_train.distributed.ranks import SINGLE_RANK, RankGroup, ranks_on_this_node, require_shared
from internvl_train.distributed.workers import available_cores, map_in_processes
from internvl_train.errors import UserError
from internvl_train.io.atomic import remove_folder
from internvl_train.io.cache import announce_disk_cost, cache_key, mark_as_used
from internvl_train.io.progress import print_line, progress
from internvl_train.io.seals import build_once, is_folder_intact

# Fewer bytes than these are measured, or laid out, sooner than worker processes start.
PARALLEL_FROM_BYTES = 2**19
_PARALLEL_LAYOUT_FROM_BYTES = 2**26


def index_sources(
    sources: dict[str, Source], chat: ChatFormat, cache: Path, distributed: RankGroup = SINGLE_RANK
) -> list[SourceIndex]:
    """Return each source's index, after building what the cache lacks. Every rank must call this."""
    require_shared(cache, "data.cache_dir", distributed)
    jobs = distributed.on_main(lambda: [_index_job(name, source, chat, cache) for name, source in sources.items()])
    unchecked_jobs = distributed.on_main(partial(_drop_stale_indexes, jobs, chat))
    _build_indexes(jobs, chat, cache, distributed)
    if unchecked_jobs:
        # These reused spans from an earlier start, which can only be checked once they are joined into an index.
        distributed.on_main(partial(_drop_stale_indexes, unchecked_jobs, chat))
        _build_indexes(unchecked_jobs, chat, cache, distributed)
    return [job.open_index() for job in jobs]


@dataclass(frozen=True)
class _IndexJob:
    """A source, its files, and the folder in the cache where its index belongs."""

    name: str
    source: Source
    files: list[SourceFile]
    folder: Path

    @property
    def is_done(self) -> bool:
        return self.folder.exists()

    def tasks(self, chat: ChatFormat) -> Iterator[SpanTask]:
        return span_tasks(self.name, self.source, self.files, chat)

    def has_finished_tasks(self, chat: ChatFormat) -> bool:
        """Return whether any task has a result, without laying out any new file."""
        laid_out = [file for file in self.files if file.has_cached_layout]
        return any(task.is_done for task in span_tasks(self.name, self.source, laid_out, chat))

    def open_index(self) -> SourceIndex:
        return SourceIndex(self.folder, self.name, self.source, self.files)


def _index_job(name: str, source: Source, chat: ChatFormat, cache: Path) -> _IndexJob:
    files = list_files(name, source, cache)
    key = cache_key(
        [(file.url, file.folder.name, file.folder_notes, settings_key(source, file, chat)) for file in files]
    )
    return _IndexJob(name, source, files, cache / "index" / key)


def _drop_stale_indexes(jobs: Sequence[_IndexJob], chat: ChatFormat) -> list[_IndexJob]:
    """Delete each index that is damaged, or whose images or videos have changed, and the spans that are to blame.

    It takes an index to tell the latter. Return the jobs that have none, but do have spans from an earlier start.
    """
    unchecked_jobs = []
    for job in jobs:
        if job.is_done and not (is_folder_intact(job.folder) and all(file.has_cached_layout for file in job.files)):
            print_line(f"Source `{job.name}`: a part of its cache is damaged or gone, and is built again.")
            remove_folder(job.folder)
        if job.is_done:
            mark_as_used(job.folder)
            _drop_if_media_changed(job, chat)
        elif job.has_finished_tasks(chat):
            unchecked_jobs.append(job)
    return unchecked_jobs


def _drop_if_media_changed(job: _IndexJob, chat: ChatFormat) -> None:
    index = job.open_index()
    stale_tasks = find_stale_spans(index, list(job.tasks(chat)), chat) if index.has_outside_files else []
    for task in stale_tasks:
        task.result_path.unlink(missing_ok=True)
    if stale_tasks:
        remove_folder(job.folder)


def _build_indexes(jobs: Sequence[_IndexJob], chat: ChatFormat, cache: Path, distributed: RankGroup) -> None:
    """Take the jobs that have no index through the three phases."""
    lay_out_files(lambda: [file for job in jobs if not job.is_done for file in job.files], cache, distributed)
    work = distributed.on_main(partial(_find_remaining_work, jobs, chat, cache))
    if work.tasks:
        distributed.on_each(partial(_measure_share, work, chat))
    distributed.on_main(partial(_join_spans, jobs, chat))


def lay_out_files(get_files: Callable[[], Sequence[SourceFile]], cache: Path, distributed: RankGroup) -> None:
    """Divide files into spans, on all ranks. Only rank 0 calls `get_files`, and looks which of them are new."""

    def find_new_files() -> list[SourceFile]:
        # Files with the same folder in the cache have the same content, so one stands for all.
        file_by_folder = {file.folder: file for file in get_files() if not file.has_cached_layout}
        files = list(file_by_folder.values())
        announce_copies(files, cache)
        return files

    new_files = distributed.on_main(find_new_files)
    if new_files:
        distributed.on_each(partial(_lay_out_share, new_files))


def _lay_out_share(all_files: Sequence[SourceFile], rank: int, world_size: int) -> None:
    """Lay out this rank's share of the files."""
    files = all_files[rank::world_size]
    workers = _workers_for(sum(file.size for file in files), _PARALLEL_LAYOUT_FROM_BYTES)
    with progress("Opening files", len(files), visible=rank == 0) as report:
        for done, _ in enumerate(map_in_processes(SourceFile.layout, files, workers), 1):
            report(done)


def _workers_for(total_bytes: int, parallel_from_bytes: int) -> int:
    return available_cores(ranks_on_this_node()) if total_bytes >= parallel_from_bytes else 1


class _RemainingWork(NamedTuple):
    """The spans that are still to be measured."""

    tasks: list[SpanTask]
    # By source, an upper bound on its rows, those of finished spans included.
    max_rows: Counter[str]


def _find_remaining_work(jobs: Sequence[_IndexJob], chat: ChatFormat, cache: Path) -> _RemainingWork:
    """Return the spans that have no result yet, and announce the disk space that they will take."""
    tasks = [task for job in jobs if not job.is_done for task in job.tasks(chat)]
    max_rows: Counter[str] = Counter()
    for task in tasks:
        max_rows[task.source_name] += task.span.max_rows
    # Sources that share a file and their settings also share its results.
    remaining = list({task.result_path: task for task in tasks if not task.is_done}.values())
    _announce_unpacking(remaining, cache)
    distinct_results = {task.result_path for task in tasks}
    if 0 < len(remaining) < len(distinct_results):
        print_line(f"Indexing goes on: {len(remaining):,} of {len(tasks):,} parts are left.")
    return _RemainingWork(remaining, max_rows)


def _announce_unpacking(tasks: Iterable[SpanTask], cache: Path) -> None:
    size_by_path = {task.file.spill(task.span.start): task.span.spill_bytes for task in tasks if task.span.spill_bytes}
    new_bytes = sum(size for path, size in size_by_path.items() if not path.exists())
    announce_disk_cost("Parquet cannot be read row by row, and is unpacked", "about", new_bytes, cache)


def _measure_share(work: _RemainingWork, chat: ChatFormat, rank: int, world_size: int) -> None:
    """Measure this rank's share of the spans. Stop early if a source loses too many rows, as under a bad `root`."""
    tasks = work.tasks[rank::world_size]
    workers = _workers_for(sum(task.span.bytes for task in tasks), PARALLEL_FROM_BYTES)
    title = "Indexing" if world_size == 1 else f"Indexing (rank 0 of {world_size})"
    new_rows = 0
    skipped_counts: Counter[str] = Counter()
    skipped_examples: dict[str, list[SkippedRow]] = {}
    with (
        closing(map_in_processes(partial(measure_span, chat), tasks, workers)) as summaries,
        progress(title, len(tasks), visible=rank == 0) as report,
    ):
        for done, (task, summary) in enumerate(zip(tasks, summaries, strict=True), 1):
            name = task.source_name
            new_rows += summary.rows
            report(done, f"{name}  {new_rows:,} new rows")
            skipped_counts[name] += count_faults(skip.kind for skip in summary.skipped)
            # A refusal shows row numbers, and only those in a file's first span are known yet.
            if task.is_first_in_file and summary.skipped and name not in skipped_examples:
                url = task.file.url
                skipped_examples[name] = [
                    SkippedRow(name, url, skip.row, skip.reason, skip.kind) for skip in summary.skipped
                ]
                refuse_unread_fields(skipped_examples[name])
            if name in skipped_examples:
                refuse_if_too_many(skipped_counts[name], work.max_rows[name], skipped_examples[name])


def _join_spans(jobs: Sequence[_IndexJob], chat: ChatFormat) -> None:
    """Write the index of each job that has none."""

    def results(job: _IndexJob) -> Iterator[tuple[SpanTask, SpanResult]]:
        for task in job.tasks(chat):
            result = read_result(task)
            if result is None:  # A network file system may not show another node's file yet.
                measure_span(chat, task)
                result = read_result(task)
            if result is None:
                raise UserError(f"{task.result_path}: does not read as it was just written. Check the cache's disk.")
            yield task, result

    for job in jobs:
        if not job.is_done:
            notes = file_notes(job.files)
            build_once(job.folder, partial(write_index, name=job.name, results=results(job), file_notes=notes))
