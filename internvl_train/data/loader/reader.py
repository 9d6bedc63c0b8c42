"""Reads the plan's packs. A pack is a function of its step and slot, so a reader holds no state."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from internvl_train.config import Config
from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.loader.pack import LoadedSample, Pack, PackFormat, build_passes
from internvl_train.data.loader.passes import Groups, PackSplitter
from internvl_train.data.loader.rendering import Rendered, Rendering, render
from internvl_train.data.media.tile_grids import TileShape
from internvl_train.data.plan.plan import Plan
from internvl_train.errors import BadSample, RowFault


@dataclass
class PackReader:
    plan: Plan
    indexes: dict[str, SourceIndex]
    config: Config
    chat: ChatFormat
    tile: TileShape
    # Without one, every pack is a single pass.
    splitter: PackSplitter | None = None
    world_size: int = 1

    @property
    def pack_format(self) -> PackFormat:
        return PackFormat(self.tile, self.chat.image_context_id, self.chat.turn_end_id, self.config.train.loss_average)

    def __getitem__(self, place: tuple[int, int]) -> list[Pack]:
        """Return the passes of the pack at that step and slot. The first lists the samples that failed to load."""
        step, slot = place
        random = np.random.default_rng([self.config.seed, int(self.config.train.stage * 10), step, slot])
        seed = int(random.integers(2**63))
        samples = {}
        skipped = []
        for number, entry in enumerate(self.plan.pack_entries(step, slot)):
            try:
                rendered = self.load(entry, random)
            except BadSample as error:
                skipped.append(self.index_of(entry).skip(int(entry["row"]), error))
                continue
            ids, labels = torch.tensor(rendered.text.ids), torch.tensor(rendered.text.labels)
            samples[number] = LoadedSample(entry, ids, labels, [picture.tiles for picture in rendered.pictures])
        first, *others = build_passes(samples, self._groups(step, slot), self.pack_format, seed)
        return [replace(first, skipped=skipped), *others]

    def _groups(self, step: int, slot: int) -> Groups:
        entries = self.plan.pack_entries(step, slot)
        if self.splitter is None:
            return [list(range(len(entries)))]
        if not self.splitter.in_lockstep:
            return self.splitter.split(entries)
        first_slot = slot - slot % self.world_size
        side_by_side = [self.plan.pack_entries(step, first_slot + rank) for rank in range(self.world_size)]
        return self.splitter.split(entries, side_by_side)

    def index_of(self, entry: np.void) -> SourceIndex:
        return self.indexes[self.plan.sources[entry["source"]]]

    def load(self, entry: np.void, random: np.random.Generator) -> Rendered:
        index = self.index_of(entry)
        sample = index.read(int(entry["row"]))
        piece = range(entry["start"], entry["stop"]) if sample.is_document else None
        sample = sample if piece else sample.first_answers(int(entry["stop"]))
        tiles_per_image, frames, timestamps = entry[["tiles_per_image", "frames", "timestamps"]].item()
        how = Rendering(tiles_per_image, frames, bool(timestamps), index.source.data_augment, piece)
        rendered = render(sample, how, self.chat, self.tile, random)
        # Timestamps are planned at their longest.
        tokens = entry["tokens"] if timestamps else len(rendered.text.ids)
        found = (tokens, sum(len(picture.tiles) for picture in rendered.pictures), rendered.text.supervised)
        if found != entry[["tokens", "tiles", "supervised"]].item():
            raise BadSample("the row or its image has changed since it was indexed", RowFault.CHANGED)
        return rendered
