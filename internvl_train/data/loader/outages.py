"""Tells a file that has gone or changed by itself, whose row is skipped, from the loss of many, which stops the run.

Skipping rows until a limit is passed would spoil some steps, and nothing could take those back.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np

from internvl_train.data.index.media_checksums import NO_FILES
from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.sources.media_stamps import local_media_paths
from internvl_train.data.sources.skipped import ALWAYS_TOLERATED_ROWS
from internvl_train.distributed.workers import map_in_threads
from internvl_train.errors import BadSample, UserError

# Rows are drawn from the whole source, and those without files are passed over.
_ROWS_DRAWN = 512
_ROWS_FOR_A_FIRST_LOOK = 12
_ROWS_FOR_A_CLOSER_LOOK = 64


def refuse_if_outage(index: SourceIndex, sample: np.void, error: BadSample) -> None:
    """Stop the run if the file that this record of `index.samples` lacks is only one of many."""
    where = f"source `{index.name}`: {error}"
    paths = []
    with suppress(BadSample):  # A row with boxes cannot be parsed without its image.
        paths = local_media_paths(index.read_at(sample))
    for path in paths:
        folder = Path(path).parent
        if not folder.is_dir():
            raise UserError(
                f"{where}, and the folder {folder} has gone. Restore it, and run the same command again. "
                "If its rows are to be skipped, create it empty."
            )

    rng = np.random.default_rng(int(sample["row"]))
    drawn = index.samples[rng.choice(len(index.samples), min(len(index.samples), _ROWS_DRAWN), replace=False)]
    others = list(drawn[drawn["media_checksum"] != NO_FILES][:_ROWS_FOR_A_CLOSER_LOOK])
    lost = sum(map_in_threads(index.has_other_media, others[:_ROWS_FOR_A_FIRST_LOOK]))
    if lost:
        lost += sum(map_in_threads(index.has_other_media, others[_ROWS_FOR_A_FIRST_LOOK:]))
    if lost > ALWAYS_TOLERATED_ROWS:
        raise UserError(
            f"{where}. The files of {lost} of {len(others)} rows that were tried have gone or changed too. "
            "Restore them, and run the same command again."
        )
