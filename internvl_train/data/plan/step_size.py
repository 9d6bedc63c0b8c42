"""Chooses how many packs make a step, and how large they are. This depends on the data, and never on the launch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from internvl_train.config import Config
from internvl_train.config.recipe import GPUS_PER_NODE, auto_samples_per_step, default_packs_per_step
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.tables import IntArray

_SAMPLES_FOR_AN_ESTIMATE = 1024
# With room for exactly n mean samples, every other pack of nearly equal samples would hold only n - 1.
_SPARE_SAMPLES = 0.25


class StepSize(NamedTuple):
    packs: int
    # Packs are filled to this many tokens. It may be less than `data.pack_tokens`, which still limits a sample.
    pack_tokens: int


def choose_step_size(sources: Sequence[EntryTable], counts: IntArray, config: Config) -> StepSize:
    """Return the size of a step, given how often an epoch draws each source."""
    data = config.data
    train = config.train
    if train.packs_per_step:
        return StepSize(train.packs_per_step, data.pack_tokens)
    epoch_tokens, epoch_tiles = _estimate_epoch(sources, counts)
    pack_tiles = data.pack_tiles * sources[0].tile.per_unit
    full_packs_per_epoch = max(epoch_tokens / data.pack_tokens, epoch_tiles / pack_tiles)
    if not train.samples_per_step:
        return StepSize(default_packs_per_step(train.stage, full_packs_per_epoch), data.pack_tokens)

    epoch_samples = int(counts.sum())
    samples = auto_samples_per_step(epoch_samples) if train.samples_per_step == "auto" else train.samples_per_step
    full_packs = full_packs_per_epoch * samples / epoch_samples
    packs = min(samples, GPUS_PER_NODE * math.ceil(full_packs / GPUS_PER_NODE))
    samples_per_pack = round(samples / packs)
    pack_tokens = math.ceil((samples_per_pack + _SPARE_SAMPLES) * epoch_tokens / epoch_samples)
    return StepSize(packs, min(pack_tokens, data.pack_tokens))


def _estimate_epoch(sources: Sequence[EntryTable], counts: IntArray) -> tuple[float, float]:
    """Estimate an epoch's tokens and tiles from some entries of each source."""
    tokens = 0.0
    tiles = 0.0
    for source, count in zip(sources, counts, strict=True):
        size = source.counts["entries"]
        rng = np.random.default_rng(0)
        numbers = rng.choice(size, min(size, _SAMPLES_FOR_AN_ESTIMATE), replace=False)
        entries = source.draw(numbers, rng)
        tokens += count * entries["tokens"].mean()
        tiles += count * entries["tiles"].mean()
    return tokens, tiles
