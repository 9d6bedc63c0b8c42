"""This stores the reference's log-probabilities with a run, in `reference/`, and finds them again for each visit.

A *visit* is one place of a pair in the plan. Its key is a hash of the row's content and sizes. If its pixels are
drawn at random, as with augmentation or a video, the key also has its place. So visits that are alike share a value.

Each file holds some `RECORD`s, and ends in its own checksum. Its name starts with a hash of the reference model, so
a damaged file, or one of another model, is never used. What it held is computed again.
"""

import uuid
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.loader.reader import PackReader
from internvl_train.data.plan.shuffling import scramble
from internvl_train.data.sources.rows.formats import reading_key
from internvl_train.data.tables import Table, concatenated_ranges
from internvl_train.io.atomic import remove_drafts
from internvl_train.io.cache import cache_key
from internvl_train.io.seals import read_checked, write_checked
from internvl_train.train.branching import origin_run_folder
from internvl_train.train.identity import what_decides_outputs
from internvl_train.train.run_folder import Run

# It is a part of the files' names, so a release with another format computes the values again.
REFERENCE_FORMAT = 1
RECORD = np.dtype([("key", "<u8"), ("log_probs", "<f4", 2)])
Keys = NDArray[np.uint64]

_FOLDER = "reference"


class VisitKeys:
    """This gives the key of each visit in a reader's plan."""

    def __init__(self, reader: PackReader) -> None:
        self._plan = reader.plan
        indexes = [reader.indexes[name] for name in reader.plan.sources]
        keys_by_row = [_keys_by_row(index) for index in indexes]
        self._row_keys = np.concatenate(keys_by_row)
        self._num_rows = np.array([len(keys) for keys in keys_by_row])
        self._first_rows = self._num_rows.cumsum() - self._num_rows
        self._is_augmented = np.array([bool(index.source.data_augment) for index in indexes])

    def of_step(self, step: int) -> Keys:
        """Return the keys of a step's visits, pack by pack."""
        entries = self._plan.step_entries(step)
        sources = entries["source"]
        # Rows count from 1, so place 0 is free for a row that the index has lost since the run was planned.
        rows = np.where(entries["row"] < self._num_rows[sources], entries["row"], 0)
        sizes = [entries[field] for field in ("tokens", "tiles", "tiles_per_image", "frames", "timestamps")]
        keys = _mixed(self._row_keys[self._first_rows[sources] + rows], entries["row"], *sizes)

        samples_per_pack = self._plan.samples_per_pack(step)
        slots = np.arange(len(samples_per_pack)).repeat(samples_per_pack)
        numbers = concatenated_ranges(np.zeros_like(samples_per_pack), samples_per_pack)
        is_random = self._is_augmented[sources] | (entries["videos"] > 0)
        return np.where(is_random, _mixed(keys, np.array([step]), slots, numbers), keys)


def _keys_by_row(index: SourceIndex) -> Keys:
    samples = index.samples
    settings = cache_key(index.name, reading_key(index.source), index.source.data_augment)
    keys = np.full(samples[-1]["row"] + 1, int(settings[:16], 16), np.uint64)
    keys[samples["row"]] = _mixed(keys[:1], samples["checksum"], samples["media_checksum"])
    return keys


def _mixed(keys: Keys, *columns: Table) -> Keys:
    for column in columns:
        keys = scramble(keys ^ column.astype(np.uint64))
    return keys


class ReferenceFiles:
    """Only rank 0 reads and writes these."""

    def __init__(self, run: Run) -> None:
        self._folder = run.folder / _FOLDER
        self._origin = origin_run_folder(run.config.branch)
        self._prefix = cache_key(REFERENCE_FORMAT, what_decides_outputs(run.identity))[:16]

    def read(self) -> Table:
        """Return all the records that are stored. A branch also takes those of its origin."""
        remove_drafts(self._folder)
        folders = [self._folder, *([self._origin / _FOLDER] if self._origin else [])]
        files = [file for folder in folders for file in sorted(folder.glob(f"{self._prefix}-*.bin"))]
        return np.frombuffer(b"".join(read_checked(file) or b"" for file in files), RECORD)

    def add(self, records: Sequence[Table]) -> None:
        if content := b"".join(part.tobytes() for part in records):
            write_checked(self._folder / f"{self._prefix}-{uuid.uuid4().hex[:16]}.bin", content)
