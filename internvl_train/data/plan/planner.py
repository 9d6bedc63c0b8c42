"""Plans a whole stage before it trains: which samples make each pack, and which packs make each step.

In come the sources' *entries* (from `index/pack_limits.py`): each sample's row, tokens and tiles, as integers.
Out goes the plan, a folder that holds those entries in training order, with the bounds of packs and steps.

A `Mixture` gives the order of an epoch's samples: each source is shuffled from the seed, and the sources take turns.
That order is cut into *segments*, which are packed independently, on all cores. The `PlanWriter` appends their packs,
and ends a step after every `packs_per_step` of them. Each *phase* of a curriculum has a mixture of its own.

Next: `packer.py` groups a segment's samples into packs.
"""

from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from internvl_train.config import Config
from internvl_train.data.index.entries import ENTRY
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.data.plan.mixture import Mixture, apportion, epoch_counts, first_offsets
from internvl_train.data.plan.packer import flatten_packs, plan_packs
from internvl_train.data.plan.plan import PackSize
from internvl_train.data.plan.plan_writer import PlanWriter, open_plan_writer
from internvl_train.data.plan.step_size import choose_step_size
from internvl_train.data.tables import IntArray, Table, positions_by_value, segment_sums
from internvl_train.distributed.workers import available_cores, map_in_processes
from internvl_train.io.progress import progress

# The packer's memory is that of one segment, whatever the size of the data.
SAMPLES_PER_SEGMENT = 2**17
_PARALLEL_FROM_SEGMENTS = 4
# A run of more samples or steps than this shows its progress, even if its epochs are short.
_LONG_RUN = 10_000
# It ends the seed of the frame counts, and keeps their random stream apart from others with the same numbers.
_FRAME_STREAM = 1


def write_plan(folder: Path, sources: Sequence[EntryTable], config: Config, cost: FlopCost) -> None:
    """Plan the stage that the config describes, and write the plan into the folder."""
    Planner(sources, config, cost).write_run(folder)


class Cursor(NamedTuple):
    """How far a run has come through its data."""

    epoch: int
    # How often each source has been drawn in this epoch.
    drawn: list[int]
    # See `Mixture`.
    offsets: list[float]


class _Phase(NamedTuple):
    """A part of a plan in which the sources' weights stay the same."""

    # Where it ends, in steps or in samples from the start of the plan.
    end: int
    # How often each source would be drawn in a whole epoch under its weights.
    counts: IntArray  # [sources]
    # No phase goes on after the run's last, so its packs need not hold every sample up to some position.
    ends_the_run: bool


class Planner:
    """Plans a stage: the whole of it, or under an adaptive mix, one stretch of steps after another."""

    def __init__(self, sources: Sequence[EntryTable], config: Config, cost: FlopCost) -> None:
        data = config.data
        self._sources = sources
        self._config = config
        self._sizes = np.array([source.counts["entries"] for source in sources])
        repeats = [data.sources[source.name].repeat_time for source in sources]
        # How often an epoch draws each source, before a curriculum or an adaptive mix changes that.
        self.counts = epoch_counts(self._sizes.tolist(), repeats, square_root=data.balance == "sqrt")
        self._epoch_length = int(self.counts.sum())
        self._packs_per_step, pack_tokens = choose_step_size(sources, self.counts, config)
        # A step's only pack keeps no other waiting, so its cost need not be evened.
        pack_tiles = data.pack_tiles * sources[0].tile.per_unit
        self._packer = _SegmentPacker(sources, pack_tokens, pack_tiles, cost if self._packs_per_step > 1 else None)
        self.start = self._start_of_epoch(0)

    def write_run(self, folder: Path) -> None:
        """Write the whole stage. Its length, and each phase's, is in steps under `max_steps`, and else in samples."""
        train = self._config.train
        run_length = train.max_steps or max(1, round(train.epochs * self._epoch_length))
        with self._open_writer(folder) as writer:
            self._write_phases(writer, self._phases(run_length), self.start, in_steps=bool(train.max_steps))
            if mix := self._config.data.adaptive_mix:
                writer.notes = {"steps_per_stretch": mix.every} | self._largest_possible()

    def write_stretch(
        self, folder: Path, steps: range, run_steps: int, factors: Sequence[float], start: Cursor, notes: dict[str, Any]
    ) -> None:
        """Write some of the run's steps, with each source's share times its factor. The header gets the `cursor`."""
        steps_before = steps.start - 1
        phases = [
            _Phase(
                end=min(phase.end - steps_before, len(steps)),
                counts=apportion(self._epoch_length, phase.counts * factors),
                ends_the_run=phase.ends_the_run and steps[-1] == run_steps,
            )
            for phase in self._phases(run_steps)
        ]
        with self._open_writer(folder) as writer:
            writer.notes = notes | {"cursor": self._write_phases(writer, phases, start, in_steps=True)}

    def _open_writer(self, folder: Path) -> AbstractContextManager[PlanWriter]:
        names = [source.name for source in self._sources]
        return open_plan_writer(folder, names, self._packs_per_step, self._config.train.weighting)

    def _phases(self, run_length: int) -> list[_Phase]:
        """Return the run's phases. The first has the plain mix, and lasts until a curriculum starts."""
        data = self._config.data
        counts_by_phase = [self.counts]
        for phase in data.curriculum:
            weights = [data.weight_of(source.name, phase) for source in self._sources]
            # A source with a tiny share can be left with no sample in an epoch, and still be all that a phase has.
            counts_by_phase.append(apportion(self._epoch_length, np.maximum(self.counts, 1) * weights))
        ends = [*(round(phase.start * run_length) for phase in data.curriculum), run_length]
        return [_Phase(end, counts, end == run_length) for end, counts in zip(ends, counts_by_phase, strict=True)]

    def _write_phases(self, writer: PlanWriter, phases: Sequence[_Phase], start: Cursor, in_steps: bool) -> Cursor:
        """Write packs, phase by phase and epoch by epoch, and return where they end. A step never spans two epochs."""

        def length_written() -> int:
            return writer.steps if in_steps else writer.samples

        cursor = start
        length = phases[-1].end
        shows_progress = self._epoch_length > SAMPLES_PER_SEGMENT or length > _LONG_RUN
        # A later stretch is planned while the training's own bar is showing.
        with progress("Planning", length, visible=shows_progress, plain=start != self.start) as report:
            for phase in phases:
                # Each round goes on to the end of the epoch or to the end of the phase, whichever comes first.
                while length_written() < phase.end:
                    drawn = np.array(cursor.drawn)
                    offsets = np.array(cursor.offsets)
                    mixture = Mixture(self._sizes, phase.counts, self._config.seed, cursor.epoch, drawn, offsets)
                    samples_to_draw = self._epoch_length - int(drawn.sum())
                    if not in_steps:
                        samples_to_draw = min(samples_to_draw, phase.end - writer.samples)

                    with closing(self._packer.pack_segments(mixture, samples_to_draw)) as segments:
                        for segment in segments:
                            # Only packing shows how many samples a number of steps takes, so the excess is cut here.
                            if in_steps and phase.ends_the_run:
                                segment = segment.first_packs(writer.packs_until(phase.end))
                            elif in_steps:
                                segment = segment.until_packs_opened(writer.packs_until(phase.end))
                            writer.add_packs(segment.entries, segment.samples_per_pack)
                            report(length_written())
                            if length_written() >= phase.end:
                                break

                    position = int(segment.positions.max()) + 1
                    drawn = mixture.drawn_until(position)
                    if drawn.sum() == self._epoch_length:
                        writer.end_step()
                        cursor = self._start_of_epoch(cursor.epoch + 1)
                    else:
                        cursor = Cursor(cursor.epoch, drawn.tolist(), mixture.offsets_at(position).tolist())
            writer.end_step()
            report(length_written())
        return cursor

    def _start_of_epoch(self, epoch: int) -> Cursor:
        source_count = len(self._sources)
        return Cursor(epoch, [0] * source_count, first_offsets(source_count, self._config.seed, epoch).tolist())

    def _largest_possible(self) -> dict[str, PackSize]:
        """Return the largest sample and pack that any mix could have, by their keys in a plan's header."""
        sample = PackSize._make(
            max(int(source.entries[field].max()) for source in self._sources) for field in PackSize._fields
        )
        tokens = max(sample.tokens, self._packer.pack_tokens)
        tiles = self._packer.pack_tiles if sample.tiles else 0
        return {"largest_sample": sample, "largest_pack": PackSize(tokens, tiles, supervised=tokens)}


class _Segment(NamedTuple):
    """A stretch of the mixture, packed."""

    # The samples pack by pack, and the position that each has in the mixture.
    entries: Table  # [samples]
    positions: IntArray  # [samples]
    samples_per_pack: IntArray  # [packs]

    def first_packs(self, packs: int) -> "_Segment":
        """Return that many packs as they are. Samples that still waited in later packs are passed over."""
        samples = self.samples_per_pack[:packs].sum()
        return _Segment(self.entries[:samples], self.positions[:samples], self.samples_per_pack[:packs])

    def until_packs_opened(self, packs: int) -> "_Segment":
        """Return that many packs, as they were when the packer opened one more.

        They hold exactly the samples before some position. So the next phase goes on there, and passes none over.
        """
        if packs >= len(self.samples_per_pack):
            return self
        pack_starts = self.samples_per_pack.cumsum() - self.samples_per_pack
        opened_at = self.positions[pack_starts]
        stop_position = np.partition(opened_at, packs)[packs]
        is_kept = self.positions < stop_position
        kept_per_pack = segment_sums(is_kept, self.samples_per_pack)
        return _Segment(self.entries[is_kept], self.positions[is_kept], kept_per_pack[kept_per_pack > 0])


@dataclass(frozen=True)
class _SegmentPacker:
    """Draws a mixture's entries from the sources, and packs them. Worker processes get a pickled copy."""

    sources: Sequence[EntryTable]
    pack_tokens: int
    pack_tiles: int
    # With it, the packs also cost about the same.
    cost: FlopCost | None

    def pack_segments(self, mixture: Mixture, samples: int) -> Generator[_Segment, None, None]:
        """Yield the mixture's first so many samples, segment by segment."""
        starts = range(0, samples, SAMPLES_PER_SEGMENT)
        first, *others = (range(start, min(start + SAMPLES_PER_SEGMENT, samples)) for start in starts)
        yield self.pack_segment(mixture, first)  # A short run needs no more, and no workers.
        workers = available_cores() if len(others) >= _PARALLEL_FROM_SEGMENTS else 1
        yield from map_in_processes(partial(self.pack_segment, mixture), others, workers)

    def pack_segment(self, mixture: Mixture, positions: range) -> _Segment:
        entries = self._draw_entries(mixture, positions)
        packs = plan_packs(
            entries["tokens"].clip(max=self.pack_tokens),  # A longer sample gets a pack to itself.
            entries["tiles"],
            max_tokens=self.pack_tokens,
            max_tiles=self.pack_tiles,
            cost=self.cost.of(entries) if self.cost else None,
        )
        order, samples_per_pack = flatten_packs(list(packs))
        return _Segment(entries[order], positions.start + order, samples_per_pack)

    def _draw_entries(self, mixture: Mixture, positions: range) -> Table:
        """Return the entry at each of these positions of the mixture, with its videos' frame counts drawn."""
        source_numbers, sample_numbers = mixture.draw(positions.start, positions.stop)
        position_in_epoch = mixture.drawn_before.sum() + positions.start
        rng = np.random.default_rng([mixture.seed, mixture.epoch, position_in_epoch, _FRAME_STREAM])
        entries = np.empty(len(positions), ENTRY)
        for source_number, in_source in positions_by_value(source_numbers):
            entries[in_source] = self.sources[source_number].draw(sample_numbers[in_source], rng)
        entries["source"] = source_numbers
        return entries
