"""Opens and computes on tables: numpy arrays of fixed-size records, written by appending and read by memory mapping."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Table = NDArray[Any]
IntArray = NDArray[np.int64]


def open_table(path: Path, dtype: DTypeLike) -> Table:
    """Map a file of records into memory, read-only."""
    if path.stat().st_size == 0:  # An empty file cannot be mapped.
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r"))


def evenly_spaced(table: Table, count: int) -> Table:
    """Return at most `count` records, evenly spaced."""
    stride = max(1, math.ceil(len(table) / count))
    return table[::stride]


def concatenated_ranges(starts: IntArray, counts: IntArray) -> IntArray:
    """Return `range(start, start + count)` for each pair, end to end: [5, 0] and [2, 3] give [5, 6, 0, 1, 2]."""
    starts_in_result = counts.cumsum() - counts
    return np.arange(counts.sum()) + np.repeat(starts - starts_in_result, counts)


def segment_sums(values: Table, counts: IntArray) -> Table:
    """Return the sums of consecutive runs of `counts` values: [1, 2, 3, 4] and [1, 3] give [1, 9]."""
    prefix_sums = np.concatenate([[0], values.cumsum()])
    ends = counts.cumsum()
    sums: Table = prefix_sums[ends] - prefix_sums[ends - counts]
    return sums


def sums_of_runs(values: Table, counts: IntArray) -> NDArray[np.float64]:
    """Do what `segment_sums` does, for floats. A value that is not finite spoils only the sum of its own run."""
    run_of_value = np.arange(len(counts)).repeat(counts)
    return np.bincount(run_of_value, weights=values, minlength=len(counts)).astype(np.float64)


def positions_by_value(values: IntArray) -> Iterator[tuple[int, IntArray]]:
    """Yield each distinct value with its positions, both ascending: [7, 3, 7] gives (3, [1]) and (7, [0, 2])."""
    order = values.argsort(kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)
