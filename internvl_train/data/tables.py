"""Tables of fixed-size records: written by appending, read by memory mapping."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Table = NDArray[Any]


def append_records(path: Path, records: Any, dtype: DTypeLike) -> None:
    with path.open("ab") as file:
        file.write(np.asarray(records, dtype).tobytes())


def open_table(path: Path, dtype: DTypeLike) -> Table:
    # An empty file cannot be mapped.
    return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)
