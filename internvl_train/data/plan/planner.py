"""Plans a whole stage before it trains: which samples make each pack, and which packs make each step.

In come the sources' *entries* (from `index/pack_limits.py`): each sample's row, tokens and tiles, as integers.
Out goes the plan, a folder that holds those entries in training order, with the bounds of packs and steps.

A `Mixture` gives the order of an epoch's samples: each source is shuffled from the seed, and the sources take turns.
That order is cut into *segments*, which are packed independently, on all cores. The `PlanWriter` appends their packs,
and ends a step after every `packs_per_step` of them. Each *phase* of a curriculum has a mixture of its own.

Next: `packer.py` groups a segment's samples into packs.
"""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from internvl_train.config import Config, DataConfig
from internvl_train.data.index.entries import ENTRY
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.data.plan.mixture import Mixture, apportion, epoch_counts
from internvl_train.data.plan.packer import flatten_packs, plan_packs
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
    data = config.data
    train = config.train
    sizes = [source.counts["entries"] for source in sources]
    repeats = [data.sources[source.name].repeat_time for source in sources]
    counts = epoch_counts(sizes, repeats, square_root=data.balance == "sqrt")
    packs_per_step, pack_tokens = choose_step_size(sources, counts, config)

    # A step's only pack keeps no other waiting, so its cost need not be evened.
    packer = _SegmentPacker(sources, pack_tokens, data.pack_tiles, cost if packs_per_step > 1 else None)
    phases = _phases(sources, counts, data)
    with open_plan_writer(folder, [source.name for source in sources], packs_per_step, train.loss_average) as writer:
        _write_run(writer, packer, phases, np.array(sizes), int(counts.sum()), config)


class _Phase(NamedTuple):
    """A part of the run in which the sources' weights stay the same."""

    # Where it ends, as a share of the run.
    end: float
    # How often each source would be drawn in a whole epoch under its weights.
    counts: IntArray  # [sources]


def _write_run(
    writer: PlanWriter,
    packer: "_SegmentPacker",
    phases: Sequence[_Phase],
    sizes: IntArray,
    epoch_length: int,
    config: Config,
) -> None:
    """Write packs, phase by phase and epoch by epoch, until the run is long enough. A step never spans two epochs.

    The length of the run, and with it the end of each phase, is in steps if it has `max_steps`, and else in samples.
    """
    max_steps = config.train.max_steps
    run_length = max_steps or max(1, round(config.train.epochs * epoch_length))

    def length_written() -> int:
        return writer.steps if max_steps else writer.samples

    epoch = 0
    drawn = np.zeros_like(sizes)  # How often each source has been drawn in this epoch.
    shows_progress = epoch_length > SAMPLES_PER_SEGMENT or run_length > _LONG_RUN
    with progress("Planning", run_length, visible=shows_progress) as report:
        for phase in phases:
            phase_end = round(phase.end * run_length)
            # Each round goes on to the end of the epoch or to the end of the phase, whichever comes first.
            while length_written() < phase_end:
                mixture = Mixture(sizes, phase.counts, config.seed, epoch, drawn_before=drawn)
                samples_to_draw = epoch_length - int(drawn.sum())
                if not max_steps:
                    samples_to_draw = min(samples_to_draw, phase_end - writer.samples)

                with closing(packer.pack_segments(mixture, samples_to_draw)) as segments:
                    for segment in segments:
                        # Only packing shows how many samples a number of steps takes, so the excess is cut off here.
                        if max_steps and phase_end == run_length:
                            segment = segment.first_packs(writer.packs_until(phase_end))
                        elif max_steps:
                            segment = segment.until_packs_opened(writer.packs_until(phase_end))
                        writer.add_packs(segment.entries, segment.samples_per_pack)
                        report(length_written())
                        if length_written() >= phase_end:
                            break

                drawn = mixture.drawn_until(int(segment.positions.max()) + 1)
                if drawn.sum() == epoch_length:
                    writer.end_step()
                    epoch += 1
                    drawn = np.zeros_like(sizes)
        writer.end_step()
        report(length_written())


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


def _phases(sources: Sequence[EntryTable], counts: IntArray, data: DataConfig) -> list[_Phase]:
    """Return the run's phases. The first has the plain mix, and lasts until the curriculum starts, if there is one."""
    counts_by_phase = [counts]
    for phase in data.curriculum:
        weights = [data.weight_of(source.name, phase) for source in sources]
        # A source with a tiny share can be left with no sample in an epoch, and still be all that a phase has.
        counts_by_phase.append(apportion(int(counts.sum()), np.maximum(counts, 1) * weights))
    ends = [*(phase.start for phase in data.curriculum), 1]
    return [_Phase(end, phase_counts) for end, phase_counts in zip(ends, counts_by_phase, strict=True)]
