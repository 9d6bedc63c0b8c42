"""The training loop."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from internvl_train.config.recipe import Optimization
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.distributed.context import DistributedContext
from internvl_train.errors import Stopped
from internvl_train.train.checkpoints.writing import CheckpointWriter
from internvl_train.train.engines import Engine
from internvl_train.train.guards.non_finite import NonFiniteSteps
from internvl_train.train.logs import SkipLog, metrics_of
from internvl_train.train.metrics import StepMetrics
from internvl_train.train.objectives.supervised import SupervisedObjective
from internvl_train.train.optimizer import learning_rate_at, set_learning_rate
from internvl_train.train.pack_loader import Guards, PackLoader
from internvl_train.train.reporting import Recorder
from internvl_train.train.run_folder import Run
from internvl_train.train.step import train_step
from internvl_train.train.validation import Validation


@dataclass
class Loop:
    run: Run
    objective: SupervisedObjective
    engine: Engine
    loader: PackLoader
    validation: Validation | None
    checkpoints: CheckpointWriter
    skip_log: SkipLog
    guards: Guards
    distributed: DistributedContext
    cost: FlopCost
    # In FLOP/s, of all ranks together.
    peak_rate: float
    # The last step that changed the weights, how many have, and the last one that has a checkpoint here.
    updated: int
    updates: int
    saved: int

    def train(self, recorder: Recorder | None) -> None:
        """Ends with a checkpoint, also when it is asked to stop. Packs of an unfinished step are then dropped."""
        try:
            self._catch_up(recorder)
            self._take_steps(recorder)
        except Stopped:
            self._save(in_background=False)
            raise
        self._save(in_background=False)

    def _catch_up(self, recorder: Recorder | None) -> None:
        if self.saved < self.updated:  # A branch should not depend on the other run's pruning.
            self._save(in_background=True)
        line = self.distributed.on_main(partial(metrics_of, self.run.folder, self.updated))
        if line and "validation_loss" not in line:  # A stop may have cut it short.
            self._validate_if_due(self.updated, recorder)

    def _take_steps(self, recorder: Recorder | None) -> None:
        plan, train = self.loader.reader.plan, self.run.config.train
        non_finite = NonFiniteSteps(self.run.folder, self.loader.reader, self.distributed)
        for step in self.run.steps_after(self.updated, plan.steps):
            started = time.perf_counter()
            rate_at, settings = partial(learning_rate_at, step, plan.steps), Optimization.of(train)
            part_rates = {
                part: rate_at(replace(settings, learning_rate=peak)) for part, peak in train.own_learning_rates.items()
            }
            set_learning_rate(self.engine.optimizer, learning_rate := rate_at(settings), **part_rates)
            sums, grad_norm = train_step(step, self.objective, self.engine, self.loader, self.cost, self.distributed)
            seconds = time.perf_counter() - started

            if sums.skipped:
                self.distributed.on_main(partial(self.skip_log.add, sums.skipped, step, plan.step_entries(step)))
            if math.isfinite(grad_norm):
                self.updated, self.updates, non_finite.streak = step, self.updates + 1, []
            else:
                non_finite.add(step, sums)
            if recorder:
                recorder.add_step(self._metrics(step, sums, grad_norm, learning_rate, seconds))
            if non_finite.are_too_many(self._is_last(step), self.updates):
                self.checkpoints.finish()
                raise non_finite.refusal()

            self.checkpoints.check()
            if self.updated // train.save_steps > self.saved // train.save_steps:
                self._save(in_background=not self._is_last(step))
            self._validate_if_due(step, recorder)
            if recorder:
                self.guards.stalls.note(lambda: "in the caller's `on_step`.", patient=True)
                recorder.end_step()
            self.guards.stops.enforce(train.time_limit)

    def _is_last(self, step: int) -> bool:
        return next(self.run.steps_after(step, self.loader.reader.plan.steps), None) is None

    def _validate_if_due(self, step: int, recorder: Recorder | None) -> None:
        train = self.run.config.train
        if self.validation and (step % (train.validate_steps or train.save_steps) == 0 or self._is_last(step)):
            losses = self.validation.measure(self.objective, self.engine, self.guards, step)
            if recorder and losses:
                recorder.add_validation(step, losses)

    def _save(self, in_background: bool) -> None:
        self.guards.stalls.note(lambda: f"saving step {self.updated:,}.", patient=True)
        if self.saved < self.updated:
            self.checkpoints.save(self.updated, self.updates, in_background)
            self.saved = self.updated
        if not in_background:
            self.checkpoints.finish()

    def _metrics(self, step: int, sums: StepMetrics, grad_norm: float, rate: float, seconds: float) -> dict[str, Any]:
        plan = self.loader.reader.plan
        line = {"step": step, "loss": sums.loss, "grad_norm": grad_norm, "learning_rate": rate}
        line |= {"packs": plan.packs_in(step), "samples": sums.samples, "tokens": sums.tokens, "tiles": sums.tiles}
        by_source = {f"loss/{name}": loss for name, loss in sums.loss_by_source(plan.sources).items()}
        line |= {"seconds": round(seconds, 4), "data_seconds": round(sums.seconds_waited, 4)}
        return line | {"mfu": round(sums.flops / seconds / self.peak_rate, 5)} | by_source
