"""Chooses some of a source's rows, for a trial or an audit."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from internvl_train.curate.runner.parts import BLANK_LINE_DIGEST, Part
from internvl_train.io.cache import cache_key


def choose_rows(parts: Sequence[Part], count: int) -> list[Part]:
    """Return the parts with `count` rows chosen in all. A larger count chooses the same rows, and more."""
    # Digests are as good as random, and do not depend on where a row stands.
    lowest: list[tuple[int, int, int]] = []
    for part_number, part in enumerate(parts):
        digests = part.row_table()["digest"]
        is_usable = digests != BLANK_LINE_DIGEST
        is_usable[list(part.bad_rows())] = False
        row_indices = np.flatnonzero(is_usable)
        row_indices = row_indices[np.argsort(digests[row_indices], kind="stable")[:count]]
        candidates = [(int(digests[row_index]), part_number, int(row_index)) for row_index in row_indices]
        lowest = sorted(lowest + candidates)[:count]

    rows_by_part: list[set[int]] = [set() for _ in parts]
    for _, part_number, row_index in lowest:
        rows_by_part[part_number].add(row_index)
    return [
        replace(part, chosen_rows=frozenset(rows), key=cache_key(part.key, sorted(rows)))
        for part, rows in zip(parts, rows_by_part, strict=True)
    ]
