"""Finds the parts of an index that are out of date, because images or videos that its rows name have changed.

A change to the rows themselves gives a new cache key. A change to a file that they only name does not. What a large
source hides from these checks, the loader finds by each sample's checksum.
"""

import random
from collections.abc import Sequence
from functools import partial

import numpy as np

from internvl_train.data.index.measuring import measure_sample
from internvl_train.data.index.media_checksums import NO_FILES
from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.index.span_tasks import SpanTask, read_result
from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.sources.media_stamps import media_stamp
from internvl_train.data.tables import evenly_spaced
from internvl_train.distributed.workers import map_in_threads
from internvl_train.errors import BadSample

# Every start looks at the sizes and times of this many local files, and reads this many rows' files again.
FILES_TO_STAT = 250_000
KEPT_ROWS_TO_READ = 256
SKIPPED_ROWS_TO_READ = 10_000


def find_stale_spans(index: SourceIndex, tasks: Sequence[SpanTask], chat: ChatFormat) -> list[SpanTask]:
    """Return the spans that must be measured again. `tasks` are all those of the index, in order."""
    stale_numbers = _spans_with_other_stamps(tasks, index.media_count) | index.stale_span_numbers()
    kept = [
        sample for sample in evenly_spaced(index.samples, KEPT_ROWS_TO_READ) if sample["media_checksum"] != NO_FILES
    ]
    kept = [sample for sample in kept if index.span_number_of(sample["row"]) not in stale_numbers]
    # A change that the stamps have missed may be anywhere.
    if any(map_in_threads(index.has_other_media, kept)):
        return list(tasks)

    # Each start tries others, so that no passing error stays for good.
    skipped = index.skipped_locations[index.skipped_locations["names_outside_files"]]
    retried = [
        skipped[number] for number in random.sample(range(len(skipped)), min(len(skipped), SKIPPED_ROWS_TO_READ))
    ]
    for location, is_usable in zip(retried, map_in_threads(partial(_is_usable, index, chat), retried), strict=True):
        if is_usable:
            stale_numbers.add(index.span_number_of(location["row"]))
    return [tasks[number] for number in sorted(stale_numbers)]


def _spans_with_other_stamps(tasks: Sequence[SpanTask], media_count: int) -> set[int]:
    """Return the numbers of the spans whose local files have changed. Of a large source, some spans are drawn."""
    share = FILES_TO_STAT / max(FILES_TO_STAT, media_count)
    changed = set()
    for number in random.sample(range(len(tasks)), max(1, round(share * len(tasks)))):
        result = read_result(tasks[number])
        if result is None or result.summary.media_stamp != media_stamp(result.media_paths):
            changed.add(number)
    return changed


def _is_usable(index: SourceIndex, chat: ChatFormat, location: np.void) -> bool:
    try:
        measure_sample(index.read_at(location), chat)
    except BadSample:
        return False
    return True
