"""This computes what the stage's starting model makes of each pair, before the steps that need it.

DPO and MPO compare the model with a frozen *reference*, which is that starting model. No second model is held for it:
the engine itself runs the pairs ahead, without dropout or drop path. If it has trained already, as when an adaptive
mix plans further steps, it takes up the starting weights for that long, and then goes back to its checkpoint.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from internvl_train.data.loader.reader import PackOrder
from internvl_train.data.tables import Table
from internvl_train.distributed.context import DistributedContext
from internvl_train.errors import UserError
from internvl_train.io.progress import progress
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.formats.loading import memory_map_model
from internvl_train.model.formats.trained_weights import WEIGHTS_KEY
from internvl_train.model.lora import add_adapters
from internvl_train.train.checkpoints.reading import reload_step
from internvl_train.train.engines import Engine
from internvl_train.train.guards import Guards
from internvl_train.train.objectives import Objective, evaluation_mode
from internvl_train.train.objectives.preference import log_probs_in
from internvl_train.train.pack_loader import OrderFor, PackLoader
from internvl_train.train.reference_store import RECORD, Keys, ReferenceFiles, VisitKeys
from internvl_train.train.run_folder import Run
from internvl_train.train.state import TrainingState
from internvl_train.wording import counted

# A killed job loses at most this much of the work.
_SECONDS_BETWEEN_FILES = 30


@dataclass
class Reference:
    """Every rank has one, with all the values, and makes the same calls."""

    run: Run
    blueprint: Blueprint
    objective: Objective
    engine: Engine
    dtype: torch.dtype
    state: TrainingState
    guards: Guards
    distributed: DistributedContext

    def __post_init__(self) -> None:
        self._records = np.empty(0, RECORD)
        self._remember([self.distributed.on_main(self._files.read)])

    @cached_property
    def _files(self) -> ReferenceFiles:
        return ReferenceFiles(self.run)

    def complete(self, loader: PackLoader, steps: Sequence[int], purpose: str) -> OrderFor:
        """Compute the values that these steps lack. Return what orders their packs from the loader, with the values."""
        visit_keys = VisitKeys(loader.reader)
        keys_by_step = {step: visit_keys.of_step(step) for step in steps}
        if wanted_by_step := self._first_unknown_visits(keys_by_step):
            pairs = sum(int(wanted.sum()) for wanted in wanted_by_step.values())
            self.distributed.print_on_main(f"  Running the starting model on {counted(pairs, 'pair')} {purpose}.")
            with self._starting_weights(), evaluation_mode(self.objective):
                self._compute(loader, keys_by_step, wanted_by_step)

        def order_for(step: int, slot: int) -> PackOrder:
            keys = _in_pack(keys_by_step[step], loader, step, slot)
            return PackOrder(step, slot, references=[self._look_up(key) for key in keys])

        return order_for

    def _first_unknown_visits(self, keys_by_step: Mapping[int, Keys]) -> dict[int, NDArray[np.bool_]]:
        """Mark one visit for each key that has no value. Steps without any are left out."""
        keys = np.concatenate([np.empty(0, np.uint64), *keys_by_step.values()])
        distinct_keys, first_visits = np.unique(keys, return_index=True)
        is_wanted = np.zeros(len(keys), bool)
        is_wanted[first_visits] = ~np.isin(distinct_keys, self._keys)
        step_ends = np.cumsum([len(step_keys) for step_keys in keys_by_step.values()], dtype=int)
        by_step = zip(keys_by_step, np.split(is_wanted, step_ends), strict=False)
        return {step: wanted for step, wanted in by_step if wanted.any()}

    def _compute(
        self, loader: PackLoader, keys_by_step: Mapping[int, Keys], wanted_by_step: Mapping[int, NDArray[np.bool_]]
    ) -> None:
        def order_of_wanted_pairs(step: int, slot: int) -> PackOrder:
            wanted = _in_pack(wanted_by_step[step], loader, step, slot)
            # The objective needs some reference to run. Of what it returns, only the log-probabilities are kept.
            return PackOrder(step, slot, np.flatnonzero(wanted).tolist(), references=[(0.0, 0.0)] * len(wanted))

        loader.restart(wanted_by_step, order_of_wanted_pairs)
        records: list[Table] = []
        written = 0
        written_at = time.monotonic()
        # Later stretches are computed while the training's own bar is showing.
        is_plain = bool(self.state.num_updates)
        try:
            with progress("Reference", len(wanted_by_step), visible=self.distributed.is_main, plain=is_plain) as report:
                for done, step in enumerate(wanted_by_step, 1):
                    records += self.distributed.gather(self._run_step(loader, step, keys_by_step[step]))
                    self.guards.stop_requests.set_time_limit(self.run.config.train.time_limit)
                    report(done)
                    if self.distributed.is_main and time.monotonic() > written_at + _SECONDS_BETWEEN_FILES:
                        self._files.add(records[written:])
                        written = len(records)
                        written_at = time.monotonic()
        finally:
            if self.distributed.is_main:
                self._files.add(records[written:])
        self._remember(records)

    def _run_step(self, loader: PackLoader, step: int, keys: Keys) -> Table:
        """Return the records of this rank's packs. A pair that fails to load gets none, and its step reports it."""
        loaded_keys = []
        log_probs = []
        for pack, _ in loader.passes_of(step):
            pack_keys = _in_pack(keys, loader, step, pack.origin.slot)
            counted_pairs = list(pack.origin.sample_numbers) if pack.is_counted_here else []
            loaded_keys.append(pack_keys[counted_pairs])
            with self.engine.no_grad():
                terms = self.engine.module(pack.to(self.distributed.device)).terms
                log_probs.append(log_probs_in(terms)[: len(counted_pairs)])
        records = np.empty(sum(map(len, loaded_keys)), RECORD)
        records["key"] = np.concatenate(loaded_keys)
        records["log_probs"] = torch.cat(log_probs).cpu().numpy()
        return records

    @contextmanager
    def _starting_weights(self) -> Iterator[None]:
        """Give the engine the stage's starting weights, and afterwards its own again.

        Its own are in a checkpoint first. So a stop or a failure meanwhile finds nothing to save, and saves nothing.
        """
        if not self.state.num_updates:
            yield
            return
        config = self.run.config
        self.guards.stalls.begin("loading the starting weights for the reference.", may_be_slow=True)
        self.state.save(in_background=False)
        self.distributed.on_each(lambda *_: self._refuse_other_starting_weights())
        vlm = memory_map_model(self.blueprint, config.seed)
        if config.train.lora_ranks:
            add_adapters(vlm, config.train, config.seed)
        tensors = vlm.state_dict()
        for name, shard in self.engine.shards().items():
            shard.master.copy_(tensors[name].flatten()[shard.start : shard.start + shard.size].to(self.dtype))
        self.engine.apply_master_weights()
        self.distributed.barrier()
        yield
        self.guards.stalls.begin("going back to the checkpoint after the reference.", may_be_slow=True)
        shapes = self.objective.model.weights.shapes
        reload_step(self.run.folder, self.state.last_updated_step, shapes, self.engine, self.distributed)
        self.distributed.barrier()

    def _refuse_other_starting_weights(self) -> None:
        if self.blueprint.weights_fingerprint() != self.run.identity[WEIGHTS_KEY]:
            raise UserError(
                f"{self.blueprint.base.name}: the starting model has changed during the run, and is still needed as "
                "the reference. Restore it, and run the same command again."
            )

    def _remember(self, records: Sequence[Table]) -> None:
        joined = np.concatenate([self._records, *records])
        self._keys, first_records = np.unique(joined["key"], return_index=True)
        self._records = joined[first_records]

    def _look_up(self, key: np.uint64) -> tuple[float, float] | None:
        position = self._keys.searchsorted(key)
        if position == len(self._keys) or self._keys[position] != key:
            return None
        chosen, rejected = self._records[position]["log_probs"].tolist()
        return chosen, rejected


def _in_pack(by_visit: Table, loader: PackLoader, step: int, slot: int) -> Table:
    """Return one pack's part of what a step has for each of its visits."""
    samples_per_pack = loader.reader.plan.samples_per_pack(step)
    return by_visit[samples_per_pack[:slot].sum() : samples_per_pack[: slot + 1].sum()]
