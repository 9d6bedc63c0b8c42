"""Writes the plan: mixes and packs the run in independent segments, on all cores, and deals the packs into steps."""

import json
import math
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from internvl_train.config import Config, DataConfig, LossAverage
from internvl_train.config.recipe import default_packs_per_step
from internvl_train.data.index.entries import ENTRY
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.data.plan.loss_weights import sample_weights
from internvl_train.data.plan.mixture import Mixture, apportion, epoch_counts
from internvl_train.data.plan.packer import plan_packs
from internvl_train.data.plan.plan import BOUND, PackSize
from internvl_train.data.tables import IntArray, Table, positions_by_value, segment_sums
from internvl_train.distributed.workers import available_cores, map_in_processes
from internvl_train.io.progress import progress

# The packer's memory is that of one segment, whatever the size of the data.
SAMPLES_PER_SEGMENT = 2**17
_PARALLEL_FROM_SEGMENTS = 4
_SAMPLES_FOR_AN_ESTIMATE = 1024


class _Segment(NamedTuple):
    # In the order of their packs.
    entries: Table
    positions: IntArray
    pack_sizes: IntArray

    def first_packs(self, count: int) -> "_Segment":
        end = self.pack_sizes[:count].sum()
        return _Segment(self.entries[:end], self.positions[:end], self.pack_sizes[:count])

    def first_samples(self, packs: int) -> "_Segment":
        """As if the segment ended where the packer opened one pack more than that, so no sample is passed over."""
        if packs >= len(self.pack_sizes):
            return self
        opened_at = self.positions[self.pack_sizes.cumsum() - self.pack_sizes]
        kept = self.positions < np.partition(opened_at, packs)[packs]
        sizes = segment_sums(kept, self.pack_sizes)
        return _Segment(self.entries[kept], self.positions[kept], sizes[sizes > 0])


def _pack_segment(
    sources: Sequence[EntryTable], data: DataConfig, cost: FlopCost | None, mixture: Mixture, positions: range
) -> _Segment:
    source_numbers, sample_numbers = mixture.draw(positions.start, positions.stop)
    random = np.random.default_rng([mixture.seed, mixture.epoch, mixture.drawn_before.sum() + positions.start, 1])
    entries = np.empty(len(positions), ENTRY)
    for number, own in positions_by_value(source_numbers):
        entries[own] = sources[number].draw(sample_numbers[own], random)
    entries["source"] = source_numbers
    limits = {"max_tokens": data.pack_tokens, "max_tiles": data.pack_tiles}
    packs = list(plan_packs(entries["tokens"], entries["tiles"], cost=cost.of(entries) if cost else None, **limits))
    order = np.fromiter(chain.from_iterable(packs), np.int64)
    return _Segment(entries[order], positions.start + order, np.fromiter(map(len, packs), np.int64))


def _pack_segments(
    sources: Sequence[EntryTable], data: DataConfig, cost: FlopCost | None, mixture: Mixture, length: int
) -> Generator[_Segment, None, None]:
    first, *others = (
        range(length)[start : start + SAMPLES_PER_SEGMENT] for start in range(0, length, SAMPLES_PER_SEGMENT)
    )
    pack = partial(_pack_segment, sources, data, cost, mixture)
    yield pack(first)  # A short run needs no more, and no workers.
    yield from map_in_processes(pack, others, available_cores() if len(others) >= _PARALLEL_FROM_SEGMENTS else 1)


@dataclass
class _Writer:
    files: dict[str, BinaryIO]
    packs_per_step: int
    average: LossAverage
    totals: dict[str, Table]
    entries: int = 0
    packs: int = 0
    steps: int = 0
    packs_in_open_step: int = 0
    largest_sample: PackSize = field(default_factory=lambda: PackSize(0, 0, 0))

    def add(self, segment: _Segment) -> None:
        entries, count = segment.entries, len(segment.pack_sizes)
        self.files["entries"].write(entries.tobytes())
        self.write_bounds("packs", self.entries + segment.pack_sizes.cumsum())
        step_ends = np.arange(self.packs_per_step - self.packs_in_open_step, count + 1, self.packs_per_step)
        self.write_bounds("steps", self.packs + step_ends)
        self.entries += len(entries)
        self.packs += count
        self.steps += len(step_ends)
        self.packs_in_open_step = (self.packs_in_open_step + count) % self.packs_per_step
        sizes = self.largest_sample._asdict().items()
        self.largest_sample = PackSize(*(int(entries[key].max(initial=largest)) for key, largest in sizes))
        amounts = {"samples": None, "weight": sample_weights(entries, self.average)}
        for key, total in self.totals.items():
            total += np.bincount(entries["source"], amounts[key] if key in amounts else entries[key], len(total))

    def end_step(self) -> None:
        if self.packs_in_open_step:
            self.write_bounds("steps", [self.packs])
            self.steps, self.packs_in_open_step = self.steps + 1, 0

    def packs_until(self, step: int) -> int:
        return (step - self.steps) * self.packs_per_step - self.packs_in_open_step

    def write_bounds(self, table: str, bounds: IntArray | list[int]) -> None:
        self.files[table].write(np.asarray(bounds, BOUND).tobytes())


def write_plan(folder: Path, sources: Sequence[EntryTable], config: Config, cost: FlopCost) -> None:
    data, train = config.data, config.train
    sizes = [source.counts["entries"] for source in sources]
    counts = epoch_counts(sizes, [data.sources[source.name].repeat_time for source in sources], data.balance == "sqrt")
    packs_per_step = train.packs_per_step or default_packs_per_step(train.stage, _fewest_packs(sources, counts, data))
    totals = {key: np.zeros(len(sources)) for key in ("samples", "tokens", "tiles", "supervised", "weight")}
    with ExitStack() as stack:
        files = {
            table: stack.enter_context((folder / f"{table}.bin").open("wb")) for table in ("entries", "packs", "steps")
        }
        writer = _Writer(dict(files), packs_per_step, train.loss_average, totals)
        writer.write_bounds("packs", [0])
        writer.write_bounds("steps", [0])
        # A step's only pack keeps no other waiting.
        _write_run(writer, sources, counts, config, cost if packs_per_step > 1 else None)
    header = {
        "sources": [source.name for source in sources],
        "packs_per_step": packs_per_step,
        "largest_sample": writer.largest_sample,
        "totals": {
            key: (total if key == "weight" else total.astype(np.int64)).tolist() for key, total in totals.items()
        },
    }
    (folder / "plan.json").write_text(json.dumps(header))


def _fewest_packs(sources: Sequence[EntryTable], counts: IntArray, data: DataConfig) -> float:
    """An estimate, for an epoch."""
    tokens = tiles = 0.0
    for source, count in zip(sources, counts, strict=True):
        size, random = source.counts["entries"], np.random.default_rng(0)
        entries = source.draw(random.choice(size, min(size, _SAMPLES_FOR_AN_ESTIMATE), replace=False), random)
        tokens, tiles = tokens + count * entries["tokens"].mean(), tiles + count * entries["tiles"].mean()
    return max(tokens / data.pack_tokens, tiles / data.pack_tiles)


def _phases(sources: Sequence[EntryTable], counts: IntArray, data: DataConfig) -> list[tuple[float, IntArray]]:
    """Where each phase ends, as a share of the run, and what a whole epoch would hold under its weights."""
    weights = [[data.weight_of(source.name, phase) for source in sources] for phase in data.curriculum]
    # A source with a tiny share can be left with no sample in an epoch, and still be all that a phase has.
    mixes = [counts, *(apportion(int(counts.sum()), np.maximum(counts, 1) * own) for own in weights)]
    return list(zip([*(phase.start for phase in data.curriculum), 1], mixes, strict=True))


def _write_run(
    writer: _Writer, sources: Sequence[EntryTable], counts: IntArray, config: Config, cost: FlopCost | None
) -> None:
    """A run is measured in steps if it has `max_steps`, else in samples. A step never spans two epochs."""
    max_steps, epoch_length = config.train.max_steps, int(counts.sum())
    run_length = max_steps or max(1, round(config.train.epochs * epoch_length))
    sizes = np.array([source.counts["entries"] for source in sources])
    epoch, drawn = 0, np.zeros_like(sizes)

    def done() -> int:
        return writer.steps if max_steps else writer.entries

    with progress("Planning", run_length, visible=epoch_length > SAMPLES_PER_SEGMENT or run_length > 10_000) as report:
        for share, mix in _phases(sources, counts, config.data):
            end = round(share * run_length)
            while done() < end:
                mixture = Mixture(sizes, mix, config.seed, epoch, drawn)
                length = int(min(epoch_length - drawn.sum(), math.inf if max_steps else end - done()))
                with closing(_pack_segments(sources, config.data, cost, mixture, length)) as segments:
                    for segment in segments:
                        if max_steps:
                            cut = segment.first_packs if end == run_length else segment.first_samples
                            segment = cut(writer.packs_until(end))
                        writer.add(segment)
                        report(done())
                        if done() >= end:
                            break
                drawn = mixture.drawn_by(int(segment.positions.max()) + 1)
                if drawn.sum() == epoch_length:
                    writer.end_step()
                    epoch, drawn = epoch + 1, np.zeros_like(sizes)
        writer.end_step()
        report(done())
