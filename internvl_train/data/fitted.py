"""A source as it will train under a stage's limits: a table of entries, cached beside its index."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np

from internvl_train.config import DataConfig, Framing
from internvl_train.data.chat import ChatFormat
from internvl_train.data.entries import ENTRY, draw_frames
from internvl_train.data.files import cache_folder, cache_key
from internvl_train.data.fitting import Fitter
from internvl_train.data.frames import added_tokens
from internvl_train.data.index import Index
from internvl_train.data.indexing import index_sources
from internvl_train.data.parallel import ALONE, Team, cores, in_processes
from internvl_train.data.skipped import Skipped, read_stored, refuse_if_nothing_left, refuse_if_too_many
from internvl_train.data.tables import Numbers, Table, open_table
from internvl_train.data.tiling import TileShape
from internvl_train.folders import build_once
from internvl_train.progress import progress

SAMPLES_PER_BLOCK = 2**17
_PARALLEL_FROM_BLOCKS = 8


@dataclass(frozen=True)
class FittedSource:
    index: Index
    folder: Path
    framing: Framing
    video_tokens: Numbers

    @property
    def name(self) -> str:
        return self.index.name

    @cached_property
    def counts(self) -> dict[str, int]:
        """Its `entries`, and the rows that were `skipped`, `shrunk` and `cut`."""
        counts: dict[str, int] = json.loads((self.folder / "counts.json").read_bytes())
        return counts

    def skipped(self) -> Iterator[Skipped]:
        return chain(self.index.skipped(), read_stored(self.folder / "skipped.jsonl", self.name))

    def draw(self, numbers: Numbers, random: np.random.Generator) -> Table:
        entries = open_table(self.folder / "entries.bin", ENTRY)[numbers]
        if entries["videos"].any():
            draw_frames(entries, self.framing, self.video_tokens, random)
        return entries


def fit_sources(data: DataConfig, chat: ChatFormat, tile: TileShape, team: Team = ALONE) -> list[FittedSource]:
    indexes = index_sources(data.sources, chat, cache_folder(data.cache_dir), team)
    return team.on_main(lambda: [fit_source(index, data, chat, tile) for index in indexes])


def fit_source(index: Index, data: DataConfig, chat: ChatFormat, tile: TileShape) -> FittedSource:
    limits, framing = (data.max_tiles_of(index.name), data.pack_tokens, data.pack_tiles), data.framing_of(index.name)
    fitter = Fitter(index, tile, *limits, framing, added_tokens(chat, framing.most, tile.tokens))
    folder = index.folder / cache_key(tile.size, tile.tokens, limits, framing.most, framing.timestamps)
    build_once(folder, partial(_write, fitter))
    source = FittedSource(index, folder, framing, fitter.video_tokens)
    refuse_if_too_many(source.counts["skipped"], index.rows, source.skipped())
    refuse_if_nothing_left(index.name, source.counts["entries"], index.media, source.skipped())
    return source


def _write(fitter: Fitter, folder: Path) -> None:
    index = fitter.index
    blocks = [slice(start, start + SAMPLES_PER_BLOCK) for start in range(0, len(index.samples), SAMPLES_PER_BLOCK)]
    counts = {"entries": 0, "skipped": len(index.skipped_places), "shrunk": 0, "cut": 0}
    workers = cores() if len(blocks) >= _PARALLEL_FROM_BLOCKS else 1
    with (
        (folder / "entries.bin").open("wb") as entries,
        (folder / "skipped.jsonl").open("w") as skipped,
        progress(f"Tiling {index.name}", len(blocks), visible=len(blocks) > 1) as report,
    ):
        for done, fit in enumerate(in_processes(fitter.fit, blocks, workers), 1):
            entries.write(fit.entries.tobytes())
            skipped.writelines(skip.stored() for skip in fit.skipped)
            for key, count in zip(counts, (len(fit.entries), len(fit.skipped), fit.shrunk, fit.cut), strict=True):
                counts[key] += count
            report(done)
    (folder / "counts.json").write_text(json.dumps(counts))
