"""The plan: which samples make each pack, and which packs make each step.

It is a pure function of config, data and seed. World size and workers only decide who loads a pack.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from internvl_train.config import Config
from internvl_train.config.recipe import default_packs_per_step
from internvl_train.data.fitting import ENTRY, FittedSource
from internvl_train.data.mixture import Mixture
from internvl_train.data.packer import plan_packs
from internvl_train.data.tables import Table, open_table

# Segments are packed independently, so the packer's memory does not grow with the data.
SAMPLES_PER_SEGMENT = 2**18
END = np.dtype("<i8")


class Plan:
    """A written plan, memory-mapped. Steps count from 1."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.entries = open_table(folder / "entries.bin", ENTRY)
        self._pack_bounds = open_table(folder / "packs.bin", END)
        self._step_bounds = open_table(folder / "steps.bin", END)
        header = json.loads((folder / "plan.json").read_bytes())
        self.sources: list[str] = header["sources"]
        self.packs_per_step: int = header["packs_per_step"]
        self.steps = len(self._step_bounds) - 1
        self.packs = len(self._pack_bounds) - 1

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned loader worker maps the files itself instead of getting a copy.
        return type(self), (self._folder,)

    def packs_in(self, step: int) -> int:
        return int(self._step_bounds[step] - self._step_bounds[step - 1])

    def pack_entries(self, step: int, slot: int) -> Table:
        """Empty for a slot past the step's last pack."""
        if slot >= self.packs_in(step):
            return self.entries[:0]
        pack = self._step_bounds[step - 1] + slot
        return self.entries[self._pack_bounds[pack] : self._pack_bounds[pack + 1]]

    def step_entries(self, step: int) -> Table:
        start, stop = self._pack_bounds[self._step_bounds[step - 1 : step + 1]]
        return self.entries[start:stop]


def write_plan(folder: Path, sources: Sequence[FittedSource], config: Config) -> None:
    data, train = config.data, config.train
    repeats = [data.sources[source.name].repeat_time for source in sources]
    mixture = Mixture([len(source.entries) for source in sources], repeats, config.seed)
    packs_per_step = train.packs_per_step or default_packs_per_step(
        train.stage, _fewest_packs(sources, mixture, config)
    )

    entry_count = pack_count = 0
    with (
        (folder / "entries.bin").open("wb") as entries_file,
        (folder / "packs.bin").open("wb") as packs_file,
        (folder / "steps.bin").open("wb") as steps_file,
    ):
        for file in (packs_file, steps_file):
            file.write(np.array(0, END).tobytes())
        for step in islice(_steps(sources, mixture, config, packs_per_step), train.max_steps):
            for pack in step:
                entries_file.write(pack.tobytes())
                entry_count += len(pack)
                packs_file.write(np.array(entry_count, END).tobytes())
            pack_count += len(step)
            steps_file.write(np.array(pack_count, END).tobytes())
    header = {"sources": [source.name for source in sources], "packs_per_step": packs_per_step}
    (folder / "plan.json").write_text(json.dumps(header))


def _fewest_packs(sources: Sequence[FittedSource], mixture: Mixture, config: Config) -> float:
    def epoch_total(field: str) -> float:
        return float(np.dot([source.entries[field].mean() for source in sources], mixture.counts))

    return max(epoch_total("tokens") / config.data.pack_tokens, epoch_total("tiles") / config.data.pack_tiles)


def _steps(
    sources: Sequence[FittedSource], mixture: Mixture, config: Config, packs_per_step: int
) -> Iterator[list[Table]]:
    """A step never spans two epochs, so an epoch's last one may be short."""
    total = max(1, round(config.train.epochs * len(mixture)))
    for epoch in count():
        samples = len(mixture) if config.train.max_steps else min(len(mixture), total - epoch * len(mixture))
        if samples <= 0:
            return
        packs = _epoch_packs(sources, mixture, config, epoch, samples)
        while step := list(islice(packs, packs_per_step)):
            yield step


def _epoch_packs(
    sources: Sequence[FittedSource], mixture: Mixture, config: Config, epoch: int, samples: int
) -> Iterator[Table]:
    for start in range(0, samples, SAMPLES_PER_SEGMENT):
        source_numbers, sample_numbers = mixture.draw(epoch, start, min(samples, start + SAMPLES_PER_SEGMENT))
        entries = np.empty(len(sample_numbers), ENTRY)
        for number, source in enumerate(sources):
            own = source_numbers == number
            entries[own] = source.entries[sample_numbers[own]]
        limits = {"max_tokens": config.data.pack_tokens, "max_tiles": config.data.pack_tiles}
        for pack in plan_packs(entries["tokens"], entries["tiles"], **limits):
            yield entries[pack]
