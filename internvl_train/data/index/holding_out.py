"""Splits the sources' entries into those to train on and those to validate on, for `data.validation: 0.05`.

A sample's *subjects* are the checksums of its images and videos, or if it has none, of its first question. A hash of
the subject picks the side, so a row stays where it is when others are added, and no picture is on both sides.
Samples with several subjects tie those together, and all that are tied go where the earliest of them goes.

A resume splits the data again, so a change to these rules is a new run format.
"""

import hashlib
import json
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.media.checksums import read_with_checksum
from internvl_train.data.media.files import Video
from internvl_train.data.media.video import still_frames
from internvl_train.data.sources.sample import Sample
from internvl_train.data.sources.skipped import VALIDATION_PREFIX, SkippedRow
from internvl_train.data.tables import IntArray, Table, open_table
from internvl_train.distributed.workers import available_cores, map_in_processes
from internvl_train.errors import BadSample, UserError
from internvl_train.io.cache import cache_key
from internvl_train.io.progress import progress
from internvl_train.io.seals import build_once

# A sample has one of these records for each of its subjects.
_SUBJECT = np.dtype([("row", "<i8"), ("checksum", "<u4")])
_SAMPLES_PER_BLOCK = 2048
_PARALLEL_FROM_BLOCKS = 16
# Tied subjects with more samples than this always train. One logo may tie most of the data.
_LARGE_GROUP = 100
# Multiplying by this odd number, 2**32 over the golden ratio, spreads similar checksums over all 32 bits.
_MIXER = np.uint32(0x9E3779B1)


class _HeldOutTable(EntryTable):
    """The validation's part of a source. The source's unusable rows are reported with the other part."""

    @property
    def faults(self) -> int:
        return 0

    def skipped(self) -> Iterator[SkippedRow]:
        return iter(())


def hold_out(tables: Sequence[EntryTable], share: float) -> tuple[list[EntryTable], list[EntryTable]]:
    """Return each source's entries for training, and the entries for validation of each source that has any."""
    subjects = [_subjects_of_source(table) for table in tables]
    is_held_out = _choose_sides(subjects, share)
    training = []
    validation: list[EntryTable] = []
    for table, source_subjects, source_is_held_out in zip(tables, subjects, is_held_out, strict=True):
        is_validation = np.isin(table.entries["row"], source_subjects["row"][source_is_held_out])
        if is_validation.all():
            raise UserError(
                f"data.validation: {share:g} takes all of source `{table.name}`, which has too few distinct images or "
                "questions to split. Give data.validation a file of its own."
            )
        training.append(replace(table, folder=_write_subset(table, ~is_validation, {})))
        if is_validation.any():
            validation.append(_validation_table(table, is_validation))
    if not validation:
        raise UserError(
            f"data.validation: {share:g} takes no sample, as there are too few distinct images or questions. "
            "Raise it, or give data.validation a file of its own."
        )
    return training, validation


def _choose_sides(subjects: Sequence[Table], share: float) -> list[NDArray[np.bool_]]:
    """Return, for each source and each of its records, whether that is held out."""
    checksums = np.concatenate([source["checksum"] for source in subjects])
    # A subject is known by the position of its first record.
    _, first_positions, inverse = np.unique(checksums, return_index=True, return_inverse=True)
    subject_ids = first_positions[inverse]
    continues_sample = np.concatenate([np.diff(source["row"], prepend=0) == 0 for source in subjects])
    later_records = np.flatnonzero(continues_sample)
    groups = _earliest_tied(len(checksums), subject_ids[later_records - 1], subject_ids[later_records])[subject_ids]
    is_held_out = checksums[groups] * _MIXER < share * 2**32
    samples_by_group = np.bincount(groups[~continues_sample], minlength=len(checksums))
    has_ties = np.isin(groups, groups[groups != subject_ids])
    is_held_out &= ~(has_ties & (samples_by_group[groups] > _LARGE_GROUP))
    return np.split(is_held_out, np.cumsum([len(source) for source in subjects])[:-1])


def _earliest_tied(count: int, left: IntArray, right: IntArray) -> IntArray:
    """Return, for each number below `count`, the lowest that a chain of (left, right) pairs ties it to."""
    parents = np.arange(count)

    def root_of(number: int) -> int:
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    for pair in zip(left.tolist(), right.tolist(), strict=True):
        lower, higher = sorted(map(root_of, pair))
        parents[higher] = lower
    while not np.array_equal(parents, parents[parents]):
        parents = parents[parents]
    return parents


def _subjects_of_source(table: EntryTable) -> Table:
    """Return the `_SUBJECT` records of the samples that the source uses. They are cached inside its index."""
    index = table.index
    count = len(index.samples[: index.source.max_samples])
    blocks = [slice(start, min(count, start + _SAMPLES_PER_BLOCK)) for start in range(0, count, _SAMPLES_PER_BLOCK)]
    workers = available_cores() if len(blocks) >= _PARALLEL_FROM_BLOCKS else 1

    def write(folder: Path) -> None:
        with (folder / "subjects.bin").open("wb") as file, progress(f"Splitting {index.name}", len(blocks)) as report:
            for done, records in enumerate(map_in_processes(partial(_subjects_of_block, index), blocks, workers), 1):
                file.write(records.tobytes())
                report(done)

    folder = index.folder / cache_key("subjects", count)
    build_once(folder, write)
    return open_table(folder / "subjects.bin", _SUBJECT)


def _subjects_of_block(index: SourceIndex, block: slice) -> Table:
    records = []
    for record in index.samples[block]:
        with suppress(BadSample):  # Its file has just gone. Training will meet that, and report it.
            records += [(record["row"], checksum) for checksum in _subjects_of(index.read_at(record))]
    return np.array(records, _SUBJECT)


def _subjects_of(sample: Sample) -> list[int]:
    if not sample.media:
        question = next(turn.text for turn in sample.turns if turn.role != "system")
        return [zlib.crc32(" ".join(question.casefold().split()).encode())]
    # Clips of one video have one subject. Of still frames, the first stands for all.
    files = [(still_frames(part) or part.files)[0] if isinstance(part, Video) else part for part in sample.media]
    return [read_with_checksum(file, whole=file.content is not None)[1] for file in files]


def _validation_table(table: EntryTable, is_validation: NDArray[np.bool_]) -> EntryTable:
    whole = table.index
    index = SourceIndex(whole.folder, VALIDATION_PREFIX + whole.name, whole.source.as_validation(), whole.files)
    index.notes = []
    folder = _write_subset(table, is_validation, {"skipped": 0, "shrunk": 0, "cut": 0})
    return _HeldOutTable(index, folder, table.frame_limits, table.video_tokens, table.tile)


def _write_subset(table: EntryTable, is_kept: NDArray[np.bool_], changed_counts: dict[str, int]) -> Path:
    """Return the folder of a cached entry table that has only some of this one's entries."""
    counts = table.counts | changed_counts | {"entries": int(is_kept.sum())}

    def write(folder: Path) -> None:
        table.entries[is_kept].tofile(folder / "entries.bin")
        shutil.copyfile(table.folder / "skipped.jsonl", folder / "skipped.jsonl")
        (folder / "counts.json").write_text(json.dumps(counts))

    folder = table.index.folder / cache_key(table.folder.name, counts, hashlib.sha256(is_kept.data).hexdigest())
    build_once(folder, write)
    return folder
