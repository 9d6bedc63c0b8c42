"""A source as it will train under a stage's limits: a table of entries, cached beside its index."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np

from internvl_train.config import DataConfig, FrameLimits
from internvl_train.data.index.entries import ENTRY, draw_frames
from internvl_train.data.index.indexing import index_sources
from internvl_train.data.index.pack_limits import Fitter
from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.index.video_tokens import added_tokens
from internvl_train.data.media.tile_grids import TileShape
from internvl_train.data.sources.skipped import SkippedRow, read_stored, refuse_if_nothing_left, refuse_if_too_many
from internvl_train.data.tables import IntArray, Table, open_table
from internvl_train.distributed.ranks import SINGLE_RANK, RankGroup
from internvl_train.distributed.workers import available_cores, map_in_processes
from internvl_train.io.atomic import build_once
from internvl_train.io.cache import cache_folder, cache_key
from internvl_train.io.progress import progress

SAMPLES_PER_BLOCK = 2**17
_PARALLEL_FROM_BLOCKS = 8


@dataclass(frozen=True)
class EntryTable:
    index: SourceIndex
    folder: Path
    frame_limits: FrameLimits
    video_tokens: IntArray

    @property
    def name(self) -> str:
        return self.index.name

    @cached_property
    def counts(self) -> dict[str, int]:
        """Its `entries`, and the rows that were `skipped`, `shrunk` and `cut`."""
        counts: dict[str, int] = json.loads((self.folder / "counts.json").read_bytes())
        return counts

    def skipped(self) -> Iterator[SkippedRow]:
        return chain(self.index.skipped(), read_stored(self.folder / "skipped.jsonl", self.name))

    def draw(self, numbers: IntArray, random: np.random.Generator) -> Table:
        entries = open_table(self.folder / "entries.bin", ENTRY)[numbers]
        if entries["videos"].any():
            draw_frames(entries, self.frame_limits, self.video_tokens, random)
        return entries


def build_entry_tables(
    data: DataConfig, chat: ChatFormat, tile: TileShape, distributed: RankGroup = SINGLE_RANK
) -> list[EntryTable]:
    indexes = index_sources(data.sources, chat, cache_folder(data.cache_dir), distributed)
    return distributed.on_main(lambda: [build_entry_table(index, data, chat, tile) for index in indexes])


def build_entry_table(index: SourceIndex, data: DataConfig, chat: ChatFormat, tile: TileShape) -> EntryTable:
    limits, frame_limits = (
        (data.max_tiles_of(index.name), data.pack_tokens, data.pack_tiles),
        data.frame_limits_of(index.name),
    )
    fitter = Fitter(index, tile, *limits, frame_limits, added_tokens(chat, frame_limits.most, tile.tokens))
    folder = index.folder / cache_key(tile.size, tile.tokens, limits, frame_limits.most, frame_limits.timestamps)
    build_once(folder, partial(_write, fitter))
    source = EntryTable(index, folder, frame_limits, fitter.video_tokens)
    refuse_if_too_many(source.counts["skipped"], index.rows, source.skipped())
    refuse_if_nothing_left(index.name, source.counts["entries"], index.media, source.skipped())
    return source


def _write(fitter: Fitter, folder: Path) -> None:
    index = fitter.index
    blocks = [slice(start, start + SAMPLES_PER_BLOCK) for start in range(0, len(index.samples), SAMPLES_PER_BLOCK)]
    counts = {"entries": 0, "skipped": len(index.skipped_places), "shrunk": 0, "cut": 0}
    workers = available_cores() if len(blocks) >= _PARALLEL_FROM_BLOCKS else 1
    with (
        (folder / "entries.bin").open("wb") as entries,
        (folder / "skipped.jsonl").open("w") as skipped,
        progress(f"Tiling {index.name}", len(blocks), visible=len(blocks) > 1) as report,
    ):
        for done, fit in enumerate(map_in_processes(fitter.fit, blocks, workers), 1):
            entries.write(fit.entries.tobytes())
            skipped.writelines(skip.stored() for skip in fit.skipped)
            for key, count in zip(counts, (len(fit.entries), len(fit.skipped), fit.shrunk, fit.cut), strict=True):
                counts[key] += count
            report(done)
    (folder / "counts.json").write_text(json.dumps(counts))
