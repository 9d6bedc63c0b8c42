"""The training loop takes a stage's steps, and records, saves and validates between them. `step.py` is next."""

import math
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from internvl_train.config.recipe import Optimization
from internvl_train.config.sections import VALIDATION_LOSS
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.data.plan.plan import Plan
from internvl_train.distributed.context import DistributedContext
from internvl_train.errors import Stopped, UserError
from internvl_train.train.checkpoints.best import BestCheckpoint
from internvl_train.train.engines import Engine
from internvl_train.train.guards import Guards
from internvl_train.train.guards.non_finite import NonFiniteSteps
from internvl_train.train.log_files import finite_or_none, metrics_of_step
from internvl_train.train.objectives import Objective
from internvl_train.train.optimizer import set_learning_rate
from internvl_train.train.pack_loader import PackLoader
from internvl_train.train.recorder import Recorder
from internvl_train.train.run_folder import Run
from internvl_train.train.schedule import learning_rate_at
from internvl_train.train.skip_log import SkipLog
from internvl_train.train.state import TrainingState
from internvl_train.train.step import accumulate_step, update_weights
from internvl_train.train.step_metrics import StepMetrics
from internvl_train.train.step_supply import StepSupply
from internvl_train.train.validation import Validation


@dataclass
class TrainingLoop:
    """This runs the steps that a stage has left, on every rank. Only rank 0 has a recorder."""

    run: Run
    objective: Objective
    engine: Engine
    loader: PackLoader
    supply: StepSupply
    validation: Validation | None
    best: BestCheckpoint | None
    state: TrainingState
    skip_log: SkipLog
    guards: Guards
    distributed: DistributedContext
    flop_cost: FlopCost
    # This is in FLOP/s, of all ranks together.
    total_peak_rate: float

    def train(self, recorder: Recorder | None) -> None:
        """Take the steps, and end with a checkpoint. So does a stop, which drops the packs of an unfinished step."""
        try:
            self._catch_up(recorder)
            self._take_steps(recorder)
        except Stopped:
            self._save(in_background=False)
            raise
        self._save(in_background=False)

    @property
    def _plan(self) -> Plan:
        return self.loader.reader.plan

    def _catch_up(self, recorder: Recorder | None) -> None:
        """Give the step that the run starts from the checkpoint and the validation that it may still lack."""
        # A branch should not depend on the other run's pruning.
        if self.state.last_saved_step < self.state.last_updated_step:
            self._save(in_background=True)
        if self.best and self.best.step:  # Otherwise any earlier best stays until there is a new one.
            self.state.checkpoints.mark_best(self.best.step)
        line = self.distributed.on_main(partial(metrics_of_step, self.run.folder, self.state.last_updated_step))
        if line and VALIDATION_LOSS not in line:  # A stop may have cut the validation short.
            self._validate_if_due(self.state.last_updated_step, recorder)

    def _take_steps(self, recorder: Recorder | None) -> None:
        state = self.state
        non_finite = NonFiniteSteps(self.run.folder, self.loader.reader, self.distributed)
        for step in self.run.steps_after(state.last_updated_step, self._plan.steps):
            if self.best and self.best.has_run_out_of_patience:
                self.distributed.print_on_main(
                    f"Stopping early: {self.best.key} has not improved since step {self.best.step:,}."
                )
                return
            self.supply.prepare(step)
            started = time.perf_counter()
            learning_rate = self._set_learning_rates(step)
            metrics = accumulate_step(step, self.objective, self.engine, self.loader, self.flop_cost, self.distributed)
            if metrics.skipped:
                planned = self._plan.step_entries(step)
                self.distributed.on_main(partial(self.skip_log.add, metrics.skipped, step, planned))
            if not metrics.samples and self._is_last(step):
                self._refuse_if_nothing_trained()

            with state.holding_off_saves():
                with state.updating():
                    grad_norm = update_weights(self.engine, metrics)
                    if math.isfinite(grad_norm):
                        state.count_update(step)
                        self.objective.finish_step(metrics.sums)
                if recorder:
                    seconds = time.perf_counter() - started
                    recorder.add_step(self._metrics_line(step, metrics, grad_norm, learning_rate, seconds))
            if recorder:
                recorder.show_step()

            if math.isfinite(grad_norm):
                non_finite.end_streak()
            else:
                non_finite.add(step, metrics)
            if non_finite.are_too_many(self._is_last(step), state.num_updates):
                state.distrust()
                raise non_finite.error()

            self._save_if_due(step)
            self._validate_if_due(step, recorder)
            if recorder:
                self.guards.stalls.begin("in the caller's `on_step`.", may_be_slow=True)
                recorder.end_step()
            self.guards.stop_requests.set_time_limit(self.run.config.train.time_limit)

    def _refuse_if_nothing_trained(self) -> None:
        try:
            self.distributed.on_main(self.skip_log.refuse_if_nothing_trained)
        except UserError:
            self.state.distrust()  # A checkpoint would keep the run from starting over once the data is mended.
            raise

    def _set_learning_rates(self, step: int) -> float:
        """Set the rate of each part of the model for this step, and return the rate of those without their own."""
        train_config = self.run.config.train
        optimization = Optimization.of(train_config)
        scheduled = partial(learning_rate_at, step, self._plan.steps, optimization.warmup_steps)
        learning_rate = scheduled(optimization.learning_rate)
        by_part = {part: scheduled(peak) for part, peak in train_config.part_learning_rates.items()}
        set_learning_rate(self.engine.optimizer, learning_rate, by_part)
        return learning_rate

    def _is_last(self, step: int) -> bool:
        return next(self.run.steps_after(step, self._plan.steps), None) is None

    def _save_if_due(self, step: int) -> None:
        self.state.checkpoints.raise_if_failed()
        # The step at a multiple of the interval may have been skipped. The first update after it is then saved.
        interval = self.run.config.train.save_steps
        if self.state.last_updated_step // interval > self.state.last_saved_step // interval:
            self._save(in_background=not self._is_last(step))

    def _save(self, in_background: bool) -> None:
        self.guards.stalls.begin(f"saving step {self.state.last_updated_step:,}.", may_be_slow=True)
        self.state.save(in_background)

    def _validate_if_due(self, step: int, recorder: Recorder | None) -> None:
        if self.validation and (self.validation.is_due(step) or self._is_last(step)):
            figures = self.validation.measure(self.objective, self.engine, step)
            if recorder and figures:
                recorder.add_validation(step, figures)
            self._keep_if_best(step, figures)

    def _keep_if_best(self, step: int, figures: dict[str, float]) -> None:
        if not self.best or self.best.key not in figures:
            return
        # A step that was skipped has no checkpoint of its own.
        was_update = step == self.state.last_updated_step
        if self.best.add(step, finite_or_none(figures[self.best.key]), has_weights=was_update):
            self._save(in_background=True)
            self.state.checkpoints.mark_best(step)

    def _metrics_line(
        self, step: int, metrics: StepMetrics, grad_norm: float, learning_rate: float, seconds: float
    ) -> dict[str, Any]:
        """Return the step's line of metrics.jsonl. `step` must come first, as a resume finds the line by it."""
        line = {
            "step": step,
            **metrics.figures,
            "grad_norm": grad_norm,
            "learning_rate": learning_rate,
            "packs": self._plan.packs_in(step),
            "samples": metrics.samples,
            "tokens": metrics.tokens,
            "tiles": metrics.tiles,
            "seconds": round(seconds, 4),
            "data_seconds": round(metrics.seconds_waited, 4),
            "mfu": round(metrics.flops / seconds / self.total_peak_rate, 5),
        }
        for source_name, figures in metrics.figures_by_source.items():
            line[f"loss/{source_name}"] = figures["loss"]
        return line
