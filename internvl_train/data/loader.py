"""Loads the plan's packs. A pack is a function of its step and slot, so workers hold no state."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from internvl_train.config import Config
from internvl_train.data.chat import UNSUPERVISED, ChatFormat, Encoded
from internvl_train.data.index import Index
from internvl_train.data.parallel import cores
from internvl_train.data.plan import Plan
from internvl_train.data.rendering import Rendered, Rendering, render
from internvl_train.data.shortcuts import shortcuts
from internvl_train.data.skipped import Skipped
from internvl_train.data.tables import Table
from internvl_train.data.tiles import join_tiles
from internvl_train.data.tiling import TileShape
from internvl_train.data.weights import token_weights
from internvl_train.errors import STOP_SIGNALS, BadSample, UserError


class Pack(NamedTuple):
    """One forward pass. Its samples lie end to end, without padding."""

    # The keyword arguments of the packed model.
    tensors: dict[str, Tensor]
    lengths: list[int]
    seed: int
    # The samples that were loaded. A pack that only keeps a rank in step has none.
    entries: Table
    tokens: int
    skipped: list[Skipped]

    @property
    def samples(self) -> int:
        return len(self.entries)

    @property
    def tiles(self) -> int:
        return int(self.entries["tiles"].sum())

    def tensors_on(self, device: torch.device) -> dict[str, Tensor]:
        """On a GPU they are copied beside the work on the pack before, which the host is ahead of."""
        if device.type != "cuda":
            return {name: tensor.to(device) for name, tensor in self.tensors.items()}
        copying, computing = _copying_stream(device), torch.cuda.current_stream(device)
        with torch.cuda.stream(copying):
            copies = {name: tensor.to(device, non_blocking=True) for name, tensor in self.tensors.items()}
        computing.wait_stream(copying)
        for copy in copies.values():
            copy.record_stream(computing)  # Or the next pack could be given its memory too early.
        return copies


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@dataclass
class PackReader:
    plan: Plan
    indexes: dict[str, Index]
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
                samples.append(self.load(entry, random))
            except BadSample as error:
                skipped.append(self.index_of(entry).skip(int(entry["row"]), str(error)))
                loaded[number] = False
        entries, tokens = entries[loaded], sum(len(sample.text.ids) for sample in samples)

        # Every rank must run the model equally often, so an empty pack is one unsupervised token.
        samples = samples or [Rendered(Encoded([self.chat.turn_end_id], [UNSUPERVISED]), [])]
        average = self.config.train.loss_average
        return Pack(
            self._tensors(samples, token_weights(entries, average).repeat(entries["supervised"])),
            [len(sample.text.ids) for sample in samples],
            seed,
            entries,
            tokens,
            skipped,
        )

    def index_of(self, entry: np.void) -> Index:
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
            raise BadSample("the row or its image has changed since it was indexed")
        return rendered

    def _tensors(self, samples: list[Rendered], weights: np.ndarray) -> dict[str, Tensor]:
        ids = torch.from_numpy(np.concatenate([sample.text.ids for sample in samples]))
        labels = torch.from_numpy(np.concatenate([sample.text.labels for sample in samples]))
        # A sample's first token is never supervised, so the position before a target is in the same sample.
        supervised = (labels != UNSUPERVISED).nonzero()[:, 0]
        no_tiles = torch.empty(0, 3, self.tile.size, self.tile.size, dtype=torch.uint8)
        lengths, images = (
            [len(sample.text.ids) for sample in samples],
            (ids == self.chat.image_context_id).nonzero()[:, 0],
        )
        return {
            "input_ids": ids,
            "position_ids": torch.cat([torch.arange(length) for length in lengths]),
            "tiles": join_tiles([no_tiles, *(picture.tiles for sample in samples for picture in sample.pictures)]),
            "image_positions": images,
            "predicting_positions": supervised - 1,
            "targets": labels[supervised],
            "weights": torch.from_numpy(weights).float(),
        } | shortcuts(lengths, ids, images, supervised - 1)


@dataclass
class _Refusals(Dataset[Pack | UserError]):
    """Hands a worker's refusal over as a value. Raised there, its message would be wrapped in a traceback."""

    reader: PackReader

    def __getitem__(self, place: tuple[int, int]) -> Pack | UserError:
        try:
            return self.reader[place]
        except UserError as error:
            return error
        except OSError as error:
            return UserError(f"{error}. Restore the file, and run the same command again.")


def slots_of(plan: Plan, step: int, rank: int, world_size: int) -> range:
    """Every rank gets equally many, so the last may lie past the step's packs."""
    return range(rank, -(-plan.packs_in(step) // world_size) * world_size, world_size)


def load_packs(
    reader: PackReader, steps: Iterable[int], rank: int, world_size: int, pin_memory: bool
) -> Generator[Pack, None, None]:
    """This rank's packs of those steps. The workers start at once, and end when the result is closed."""
    places = ((step, slot) for step in steps for slot in slots_of(reader.plan, step, rank, world_size))
    workers = min(reader.config.data.workers, cores())
    loader = DataLoader(
        _Refusals(reader),
        batch_size=None,
        sampler=places,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pin_memory,
        worker_init_fn=_start_worker,
    )
    return _raising_refusals(iter(loader))


def _raising_refusals(packs: Iterator[Pack | UserError]) -> Generator[Pack, None, None]:
    for pack in packs:
        if isinstance(pack, UserError):
            raise pack
        yield pack


def _unchanged(pack: Any) -> Any:
    return pack


def _start_worker(_: int) -> None:
    # Slurm and DeepSpeed signal the workers too, and a dead worker would end its rank before it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)
