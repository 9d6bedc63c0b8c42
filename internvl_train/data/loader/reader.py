"""Loads the packs that the plan describes. This is where training first touches pixels.

In come a step and a *slot*, which is a pack's position in that step. The plan gives the pack's *entries*: for each
sample, its row and the integers that say how much of it trains. Out goes the pack as tensors, in one `Pack`, or in
several *passes* if it is too large to run at once.

A pack, with every random choice made for it, is a function of its step and slot. So a reader holds no state.
Of a step's packs, rank r loads the slots r, r + world size, and so on. A slot past the last pack gives a blank one.

A sample that fails to load is left out of its pack, and nothing replaces it. The step corrects its loss for that, and
the loop lists the row in skipped.jsonl. The run stops if a source loses too many (`sources/skipped.py`), if
many files go at once (`outages.py`), or if a row is not the one that was indexed.

Next: `rendering.py` turns each sample into token ids and tiles.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from internvl_train.config import Config
from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.loader.outages import refuse_if_outage
from internvl_train.data.loader.pack import LoadedSample, Pack, PackFormat, SequenceShape, build_passes
from internvl_train.data.loader.passes import PackSplitter, SamplesByPass
from internvl_train.data.loader.rendering import RenderedSample, RenderSettings, render
from internvl_train.data.loader.tile_store import TileStore
from internvl_train.data.media.motion import MotionMeter
from internvl_train.data.media.tiles import tile_checksums
from internvl_train.data.media.tiling import Tiling
from internvl_train.data.plan.plan import Plan
from internvl_train.data.sources.sample import Sample
from internvl_train.errors import BadSample, RowFault

# A pack's seed, which the model's random choices start from, is a non-negative int64.
_SEED_LIMIT = 2**63


class PackOrder(NamedTuple):
    """What a reader is asked for. The last two fields are for preference pairs."""

    step: int
    slot: int
    # With this, only the samples of these numbers in the pack are loaded.
    wanted: Sequence[int] | None = None
    # This has the reference's log-probabilities for each of the pack's pairs, or None for one that it could not load.
    references: Sequence[tuple[float, float] | None] | None = None


def _visit_seed(config: Config, step: int, slot: int) -> list[int]:
    """Return the seed of all random choices for a pack."""
    stage_number = int(config.train.stage * 10)  # A seed takes only integers, and there is a stage 1.5.
    return [config.seed, stage_number, step, slot]


@dataclass
class PackReader:
    """A map-style data set of packs: `reader[step, slot]`."""

    plan: Plan
    # The sources' indexes, by name.
    indexes: dict[str, SourceIndex]
    config: Config
    chat: ChatFormat
    tile: Tiling
    # Without a splitter, every pack is a single pass.
    splitter: PackSplitter | None = None
    # This many packs run side by side: one on each rank, or on each group of ranks that share theirs.
    packs_at_once: int = 1
    tile_store: TileStore | None = None

    def __getitem__(self, order: PackOrder | tuple[int, int]) -> list[Pack]:
        """Return the passes of the pack at a step and a slot. The first lists the samples that failed to load."""
        step, slot, wanted, references = PackOrder(*order)
        seed = _visit_seed(self.config, step, slot)
        pack_rng = np.random.default_rng(seed)
        pack_seed = int(pack_rng.integers(_SEED_LIMIT))

        entries = self.plan.pack_entries(step, slot)
        for entry in entries[:1]:  # The copies are right in any case, so there is no hurry to see every file.
            self.index_of(entry).refuse_if_original_edited(int(entry["row"]))

        samples = {}
        skipped = []
        for number in range(len(entries)) if wanted is None else wanted:
            entry = entries[number]
            # A pair must get the pixels that the reference got, whichever other samples are loaded beside it.
            rng = np.random.default_rng([*seed, number + 1]) if self.config.train.learns_from_pairs else pack_rng
            try:
                sample = _as_tensors(entry, self.load(entry, rng))
                samples[number] = sample if references is None else _with_reference(sample, references[number])
            except BadSample as error:
                skipped.append(self.index_of(entry).skip(int(entry["row"]), error))

        passes = build_passes(samples, self._samples_by_pass(step, slot), self.pack_format, pack_seed, slot)
        passes[0] = replace(passes[0], skipped=skipped)
        return [self._with_stored_outputs(pack) for pack in passes]

    def _with_stored_outputs(self, pack: Pack) -> Pack:
        if self.tile_store is None:
            return pack
        entries = pack.entries
        # A video's frames are drawn anew for each epoch.
        comes_again = np.isin(entries["source"], list(self.tile_store.sources)) & (entries["videos"] == 0)
        positions = np.flatnonzero(comes_again.repeat(entries["tiles"])).tolist()
        keys = dict(zip(positions, tile_checksums(pack.tiles[positions]), strict=True))
        stored_tiles, stored_outputs = self.tile_store.look_up(keys)
        return replace(pack, stored_tiles=stored_tiles, stored_outputs=stored_outputs)

    def load(self, entry: np.void, rng: np.random.Generator) -> RenderedSample:
        """Read an entry's row, and render the part that the entry keeps. Raise `BadSample` if it is not as planned."""
        index = self.index_of(entry)
        sample = _read_as_indexed(index, int(entry["row"]))
        if sample.is_document:
            piece = range(entry["start"], entry["stop"])
        else:
            piece = None
            sample = sample.first_answers(int(entry["stop"]))
        settings = RenderSettings(
            tiles_per_image=int(entry["tiles_per_image"]),
            frames=int(entry["frames"]),
            timestamps=bool(entry["timestamps"]),
            motion=MotionMeter(index.files[0].cache) if index.source.frame_sampling == "motion" else None,
            augment=index.source.data_augment,
            piece=piece,
        )
        rendered = render(sample, settings, self.chat, self.tile, rng)
        if not _is_as_planned(rendered, entry, self.chat):
            raise BadSample("the row or its image has changed since it was indexed", RowFault.CHANGED)
        return rendered

    def index_of(self, entry: np.void) -> SourceIndex:
        """Return the index of the entry's source."""
        return self.indexes[self.plan.sources[entry["source"]]]

    @property
    def pack_format(self) -> PackFormat:
        return PackFormat(
            tile=self.tile,
            context_ids=self.chat.context_ids,
            filler_token_id=self.chat.turn_end_id,
            weighting=self.config.train.weighting,
            has_pairs=self.config.train.learns_from_pairs,
        )

    def _samples_by_pass(self, step: int, slot: int) -> SamplesByPass:
        """Return, for each pass of the pack, the numbers of its samples."""
        entries = self.plan.pack_entries(step, slot)
        if self.splitter is None:
            return [list(range(len(entries)))]
        if not self.splitter.in_lockstep:
            return self.splitter.split(entries)
        # Ranks take the slots in turn, and those that run their packs side by side need equally many passes.
        first_slot = slot - slot % self.packs_at_once
        side_by_side = [self.plan.pack_entries(step, first_slot + rank) for rank in range(self.packs_at_once)]
        return self.splitter.split(entries, side_by_side)


def _as_tensors(entry: np.void, rendered: RenderedSample) -> LoadedSample:
    return LoadedSample(
        entry=entry,
        ids=torch.cat([torch.tensor(branch.ids) for branch in rendered.branches]),
        labels=torch.cat([torch.tensor(branch.labels) for branch in rendered.branches]),
        tiles=[picture.tiles for picture in rendered.pictures],
        rejected=SequenceShape(len(rendered.rejected.ids), rendered.shared_tokens) if rendered.rejected else None,
        grids=rendered.grids,
    )


def _with_reference(sample: LoadedSample, reference: tuple[float, float] | None) -> LoadedSample:
    if reference is None:
        raise BadSample("it failed to load when the reference ran; the next start tries it again")
    return sample._replace(reference=reference)


def _read_as_indexed(index: SourceIndex, row: int) -> Sample:
    """Read a row and its files. Raise `BadSample` if one of those alone has gone or changed."""
    record = index.find(row)
    try:
        return index.read_with_media(record)
    except BadSample as error:
        refuse_if_outage(index, record, error)
    try:
        return index.read_with_media(record)  # The fault may have passed.
    except BadSample:
        index.mark_as_stale(row)
        raise


def _is_as_planned(rendered: RenderedSample, entry: np.void, chat: ChatFormat) -> bool:
    """Tell whether the sample has the tiles, the supervised tokens and the tokens that its entry says."""
    tiles = sum(len(picture.tiles) for picture in rendered.pictures)
    tokens = sum(len(branch.ids) for branch in rendered.branches)
    supervised = sum(branch.supervised for branch in rendered.branches)
    if tiles != entry["tiles"] or supervised != entry["supervised"]:
        return False
    # Timestamps are planned at their longest, so a sample that has them may come out shorter.
    shows_times = entry["timestamps"] or (entry["videos"] and chat.markup.always_shows_times)
    return bool(shows_times or tokens == entry["tokens"])
