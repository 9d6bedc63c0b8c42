"""Loads the plan's packs. A pack is a function of its step and slot, so workers hold no state."""

import os
from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from internvl_train.config import Config
from internvl_train.data.chat import UNSUPERVISED, ChatFormat
from internvl_train.data.jsonl import read_sample
from internvl_train.data.plan import Plan
from internvl_train.data.skipped import Skipped
from internvl_train.data.tiles import load_tiles, recompress
from internvl_train.data.tiling import TileShape
from internvl_train.data.weights import token_weights, total_weight
from internvl_train.errors import BadSample


class Pack(NamedTuple):
    """One forward pass. Its samples lie end to end, without padding."""

    # The keyword arguments of the packed model.
    tensors: dict[str, Tensor]
    lengths: list[int]
    seed: int
    # What was loaded. A pack that only keeps a rank in step counts nothing.
    samples: int
    tokens: int
    tiles: int
    weight: float
    skipped: list[Skipped]

    def tensors_on(self, device: torch.device) -> dict[str, Tensor]:
        return {name: tensor.to(device, non_blocking=True) for name, tensor in self.tensors.items()}


class _Loaded(NamedTuple):
    ids: list[int]
    labels: list[int]
    tiles: list[Tensor]


@dataclass
class PackReader(Dataset[Pack]):
    plan: Plan
    config: Config
    chat: ChatFormat
    tile: TileShape

    def __getitem__(self, place: tuple[int, int]) -> Pack:
        step, slot = place
        random = np.random.default_rng([self.config.seed, int(self.config.train.stage * 10), step, slot])
        seed = int(random.integers(2**63))
        entries = self.plan.pack_entries(step, slot)
        samples, skipped = [], []
        loaded = np.ones(len(entries), bool)
        for number, entry in enumerate(entries):
            try:
                samples.append(self._load(entry, random))
            except BadSample as error:
                skipped.append(Skipped(self.plan.sources[entry["source"]], int(entry["row"]), str(error)))
                loaded[number] = False
        entries = entries[loaded]

        # Every rank must run the model equally often, so an empty pack is one unsupervised token.
        samples = samples or [_Loaded([self.chat.turn_end_id], [UNSUPERVISED], [])]
        average = self.config.train.loss_average
        return Pack(
            self._tensors(samples, token_weights(entries, average).repeat(entries["supervised"])),
            [len(sample.ids) for sample in samples],
            seed,
            samples=len(entries),
            tokens=int(entries["tokens"].sum()),
            tiles=int(entries["tiles"].sum()),
            weight=total_weight(entries, average),
            skipped=skipped,
        )

    def _load(self, entry: np.void, random: np.random.Generator) -> _Loaded:
        source = self.config.data.sources[self.plan.sources[entry["source"]]]
        sample = read_sample(source.annotation, int(entry["offset"])).first_answers(int(entry["answers"]))
        images = [
            load_tiles(source.root / path, int(entry["tiles_per_image"]), self.tile.size) for path in sample.images
        ]
        if source.data_augment:
            images = [recompress(tiles, random) for tiles in images]
        ids, labels = self.chat.encode(sample, [len(tiles) * self.tile.tokens for tiles in images])
        found = (len(ids), sum(map(len, images)), len(labels) - labels.count(UNSUPERVISED))
        if found != entry[["tokens", "tiles", "supervised"]].item():
            raise BadSample("the row or its image has changed since it was indexed; clear data.cache_dir to use it")
        return _Loaded(ids, labels, images)

    def _tensors(self, samples: list[_Loaded], weights: np.ndarray) -> dict[str, Tensor]:
        ids = torch.from_numpy(np.concatenate([sample.ids for sample in samples]))
        labels = torch.from_numpy(np.concatenate([sample.labels for sample in samples]))
        # A sample's first token is never supervised, so the position before a target is in the same sample.
        supervised = (labels != UNSUPERVISED).nonzero()[:, 0]
        no_tiles = torch.empty(0, 3, self.tile.size, self.tile.size, dtype=torch.uint8)
        return {
            "input_ids": ids,
            "position_ids": torch.cat([torch.arange(len(sample.ids)) for sample in samples]),
            "tiles": torch.cat([no_tiles, *(tiles for sample in samples for tiles in sample.tiles)]),
            "image_positions": (ids == self.chat.image_context_id).nonzero()[:, 0],
            "predicting_positions": supervised - 1,
            "targets": labels[supervised],
            "weights": torch.from_numpy(weights).float(),
        }


def packs_per_rank(plan: Plan, step: int, world_size: int) -> int:
    return -(-plan.packs_in(step) // world_size)


def load_packs(
    reader: PackReader, first_step: int, rank: int, world_size: int, pin_memory: bool
) -> Generator[Pack, None, None]:
    """This rank's packs from `first_step` on: `packs_per_rank` of them for each step."""
    plan = reader.plan
    places = (
        (step, turn * world_size + rank)
        for step in range(first_step, plan.steps + 1)
        for turn in range(packs_per_rank(plan, step, world_size))
    )
    workers = min(reader.config.data.workers, os.cpu_count() or 1)
    yield from DataLoader(reader, batch_size=None, sampler=places, num_workers=workers, pin_memory=pin_memory)
