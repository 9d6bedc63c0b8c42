"""Builds and caches a source's entries, which are its samples as they will train under a stage's limits."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np

from internvl_train.config import DataConfig, FrameLimits
from internvl_train.data.index.entries import ENTRY
from internvl_train.data.index.indexing import index_sources
from internvl_train.data.index.pack_limits import SampleFitter, tiles_per_frame
from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.index.video_tokens import video_token_table
from internvl_train.data.media.tiling import Tiling
from internvl_train.data.sources.notes import refuse_missing_columns
from internvl_train.data.sources.skipped import (
    SkippedRow,
    read_cached_skipped_rows,
    refuse_if_nothing_left,
    refuse_if_too_many,
    refuse_unread_fields,
)
from internvl_train.data.tables import IntArray, Table, open_table
from internvl_train.distributed.ranks import SINGLE_RANK, RankGroup
from internvl_train.distributed.workers import available_cores, map_in_processes
from internvl_train.errors import EXCUSED_FAULTS, RowFault
from internvl_train.io.cache import cache_folder, cache_key
from internvl_train.io.progress import progress
from internvl_train.io.seals import build_once

# Samples are fitted to the limits in blocks of this many, so that memory does not grow with the source.
SAMPLES_PER_BLOCK = 2**17
_PARALLEL_FROM_BLOCKS = 8


@dataclass(frozen=True)
class EntryTable:
    """One source's entries under one set of limits. They are stored in a folder inside its index's."""

    index: SourceIndex
    folder: Path
    frame_limits: FrameLimits
    # See `video_token_table`.
    video_tokens: IntArray
    tile: Tiling

    @property
    def name(self) -> str:
        return self.index.name

    @cached_property
    def counts(self) -> dict[str, int]:
        """Return the number of `entries`, and the numbers of rows that were `skipped`, `shrunk` and `cut`."""
        counts: dict[str, int] = json.loads((self.folder / "counts.json").read_bytes())
        return counts

    @property
    def entries(self) -> Table:
        return open_table(self.folder / "entries.bin", ENTRY)

    @property
    def faults(self) -> int:
        """Count the skipped rows that a source may have only few of."""
        return self.counts["skipped"] - sum(self.index.fault_counts[kind] for kind in EXCUSED_FAULTS)

    def skipped(self) -> Iterator[SkippedRow]:
        """Yield the rows that the index could not use, and then those that are too large for a pack."""
        return chain(self.index.skipped(), read_cached_skipped_rows(self.folder / "skipped.jsonl", self.name))

    def draw(self, numbers: IntArray, rng: np.random.Generator) -> Table:
        """Return copies of the entries with these numbers. Their numbers of frames are drawn, or set by motion."""
        entries = self.entries[numbers]
        if entries["videos"].any():
            self._draw_frames(entries, rng)
        return entries

    def _draw_frames(self, entries: Table, rng: np.random.Generator) -> None:
        """Lower each entry's frames in place, from the most that it has and that fit, to a count for this visit."""
        most_frames = entries["frames"].astype(int)
        drawn_frames = rng.integers(self.frame_limits.fewest, self.frame_limits.most + 1, len(entries))
        # Where the frames have times, motion has set their number already.
        is_settled = entries["timestamps"] & self.frame_limits.by_motion
        frames = np.where(is_settled, most_frames, np.minimum(most_frames, drawn_frames))

        videos = entries["videos"].astype(np.int64)
        timestamps = entries["timestamps"].astype(int)
        saved_labels = videos * (self.video_tokens[timestamps, most_frames] - self.video_tokens[timestamps, frames])
        saved_groups = self.tile.frame_groups(most_frames) - self.tile.frame_groups(frames)
        saved_tiles = saved_groups * tiles_per_frame(self.index, self.tile, entries["row"], videos)
        entries["tokens"] -= saved_labels + saved_tiles * self.tile.tokens
        entries["tiles"] -= saved_tiles
        entries["frames"] = frames


def build_entry_tables(
    data: DataConfig, chat: ChatFormat, tile: Tiling, distributed: RankGroup = SINGLE_RANK, needs_pairs: bool = False
) -> list[EntryTable]:
    """Index the config's sources on all ranks, and return their entry tables, which rank 0 builds."""
    indexes = index_sources(data.sources_as_indexed(), chat, cache_folder(data.cache_dir), distributed)
    # Distillation takes a mix as it is, and has no use for its sources of text alone. A remark names them.
    indexes = [index for index in indexes if not _lacks_only_pictures(index)] or indexes
    return distributed.on_main(lambda: [build_entry_table(index, data, chat, tile, needs_pairs) for index in indexes])


def _lacks_only_pictures(index: SourceIndex) -> bool:
    return not len(index.samples) and 0 < index.fault_counts[RowFault.NO_PICTURE] == len(index.skipped_locations)


def build_entry_table(
    index: SourceIndex, data: DataConfig, chat: ChatFormat, tile: Tiling, needs_pairs: bool = False
) -> EntryTable:
    """Return the source's entry table, from the cache if it is there. Refuse a source that loses too many rows."""
    if index.rows:
        refuse_missing_columns(index.name, index.source, index.tally)
    if index.fault_counts[RowFault.UNREAD_FIELD]:
        refuse_unread_fields(index.skipped())
    frame_limits = data.frame_limits_of(index.name)
    fitter = SampleFitter(
        index=index,
        tile=tile,
        max_tiles=data.max_tiles_of(index.name),
        pack_tokens=data.pack_tokens,
        pack_tiles=data.pack_tiles * tile.per_unit,
        frame_limits=frame_limits,
        video_tokens=video_token_table(chat, frame_limits.most),
        needs_pairs=needs_pairs,
    )
    limits = (fitter.max_tiles, fitter.pack_tokens, fitter.pack_tiles, index.source.max_samples, needs_pairs)
    folder = index.folder / cache_key(repr(tile), limits, frame_limits.most, frame_limits.timestamps)
    build_once(folder, partial(_write_entry_table, fitter))

    table = EntryTable(index, folder, frame_limits, fitter.video_tokens, tile)
    refuse_if_too_many(table.faults, index.rows, table.skipped())
    refuse_if_nothing_left(index.name, table.counts["entries"], index.media_count, table.skipped())
    return table


def _write_entry_table(fitter: SampleFitter, folder: Path) -> None:
    index = fitter.index
    samples = len(index.samples[: index.source.max_samples])
    blocks = [slice(start, min(samples, start + SAMPLES_PER_BLOCK)) for start in range(0, samples, SAMPLES_PER_BLOCK)]
    workers = available_cores() if len(blocks) >= _PARALLEL_FROM_BLOCKS else 1
    counts = {"entries": 0, "skipped": len(index.skipped_locations), "shrunk": 0, "cut": 0}
    with (
        (folder / "entries.bin").open("wb") as entries_file,
        (folder / "skipped.jsonl").open("w") as skipped_file,
        progress(f"Tiling {index.name}", len(blocks), visible=len(blocks) > 1) as report,
    ):
        for done, block in enumerate(map_in_processes(fitter.fit, blocks, workers), 1):
            entries_file.write(block.entries.tobytes())
            skipped_file.writelines(skip.stored() for skip in block.skipped)
            counts["entries"] += len(block.entries)
            counts["skipped"] += len(block.skipped)
            counts["shrunk"] += block.shrunk
            counts["cut"] += block.cut
            report(done)
    (folder / "counts.json").write_text(json.dumps(counts))
