"""Tables of fixed-size records: written by appending, read by memory mapping."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Table = NDArray[Any]
IntArray = NDArray[np.int64]


def open_table(path: Path, dtype: DTypeLike) -> Table:
    # An empty file cannot be mapped.
    return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)


def evenly_spaced(table: Table, count: int) -> Table:
    """At most so many records, evenly spaced."""
    return table[:: -(-len(table) // count) or 1]


def concatenated_ranges(starts: IntArray, counts: IntArray) -> IntArray:
    """`range(start, start + count)` for each pair, end to end."""
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)


def segment_sums(values: Table, counts: IntArray) -> Table:
    """The sums of consecutive runs of so many values."""
    sums, ends = np.concatenate([[0], values.cumsum()]), counts.cumsum()
    result: Table = sums[ends] - sums[ends - counts]
    return result


def positions_by_value(values: IntArray) -> Iterator[tuple[int, IntArray]]:
    order = values.argsort(kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)
