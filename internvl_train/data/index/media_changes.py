"""Tells whether the images and videos that a source's rows name have changed since the source was indexed.

A change to the rows themselves gives a new cache key. A change to a file that they only name does not.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from internvl_train.data.index.measuring import measure_sample
from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.tables import evenly_spaced
from internvl_train.distributed.workers import map_in_threads
from internvl_train.errors import BadSample

# Looking at every image again would take as long as indexing.
ROWS_TO_RECHECK = 256


class MediaChanges(NamedTuple):
    """What measuring some rows again has shown."""

    # A row that was kept measures differently, or has become unusable.
    in_kept_rows: bool
    # A row that was skipped has become usable.
    in_skipped_rows: bool


class _MediaSizes(NamedTuple):
    image_sizes: list[tuple[int, int]]
    frames: int


def find_media_changes(index: SourceIndex, chat: ChatFormat) -> MediaChanges:
    """Measure an even spread of the kept rows again, and one of the skipped rows."""
    if not index.has_outside_files:
        return MediaChanges(in_kept_rows=False, in_skipped_rows=False)
    measure_again = partial(_measure_again, index, chat)

    kept = list(evenly_spaced(index.samples, ROWS_TO_RECHECK))
    indexed_sizes = [_MediaSizes(index.images_of(sample).tolist(), sample["frames"]) for sample in kept]
    in_kept_rows = map_in_threads(measure_again, kept) != indexed_sizes

    skipped = list(evenly_spaced(index.skipped_locations, ROWS_TO_RECHECK))
    in_skipped_rows = any(sizes is not None for sizes in map_in_threads(measure_again, skipped))
    return MediaChanges(in_kept_rows, in_skipped_rows)


def _measure_again(index: SourceIndex, chat: ChatFormat, location: np.void) -> _MediaSizes | None:
    """Return the present sizes of a row's images and videos, or None if the row is unusable."""
    try:
        measurements = measure_sample(index.read_at(location), chat)
    except BadSample:
        return None
    return _MediaSizes(measurements.image_sizes, measurements.frames)
