"""Validation measures the loss and `train.metrics` on held-out samples. It changes nothing in the training."""

import hashlib
import json
from functools import partial

from internvl_train.config import Config
from internvl_train.config.sections import VALIDATION_KEY_PREFIX
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.loader.reader import PackOrder
from internvl_train.data.plan.plan import Plan
from internvl_train.data.sources.skipped import VALIDATION_PREFIX
from internvl_train.distributed.context import DistributedContext
from internvl_train.infer.metrics import Metric
from internvl_train.model.blueprint import Blueprint
from internvl_train.train.answer_scores import AnswerScores, is_lower_figure_better
from internvl_train.train.checkpoints.best import BestCheckpoint
from internvl_train.train.engines import Engine
from internvl_train.train.guards import Guards
from internvl_train.train.objectives import Objective, evaluation_mode
from internvl_train.train.pack_loader import OrderFor, PackLoader
from internvl_train.train.planning import flop_cost_of, pack_reader, replace_plan, validation_config
from internvl_train.train.reference import Reference
from internvl_train.train.skip_log import SkipLog
from internvl_train.train.step_metrics import MetricSums

# The validation's plan has all of its samples in one step.
_ONLY_STEP = 1


class Validation:
    """This holds the validation's plan and workers. Every start plans it anew, so its sources may change."""

    def __init__(
        self,
        config: Config,
        metrics: dict[str, Metric],
        sources: list[EntryTable],
        blueprint: Blueprint,
        distributed: DistributedContext,
        guards: Guards,
    ) -> None:
        self._config = validation_config(config)
        self._run_config = config
        self._metrics = metrics
        self._sources = sources
        self._distributed = distributed
        self._flop_cost = flop_cost_of(self._config, blueprint)
        plan_folder = config.output_dir / "plan" / "validation"
        distributed.on_main(partial(replace_plan, plan_folder, sources, self._config, self._flop_cost))
        # The reader gets no splitter: no activations are kept, so no pack needs several passes.
        self._reader = pack_reader(Plan(plan_folder), sources, self._config, blueprint)
        self._skip_log = SkipLog(config.output_dir, sources, self._reader.plan)
        self._scores = AnswerScores(config, metrics, sources, blueprint, distributed, guards) if metrics else None
        # The workers start now, and wait. A later fork could copy a lock that the checkpoint's thread holds.
        self._loader = PackLoader(self._reader, distributed, guards, step_label="the validation")
        self._order_for: OrderFor = PackOrder

    def use_reference(self, reference: Reference) -> None:
        self._order_for = reference.complete(self._loader, [_ONLY_STEP], "to validate on")

    def is_due(self, step: int) -> bool:
        """Return whether a validation follows this step. An adaptive mix needs one before each decision."""
        train = self._run_config.train
        mix = self._run_config.data.adaptive_mix
        return step % (train.validate_steps or train.save_steps) == 0 or bool(mix and step % mix.every == 0)

    def close(self) -> None:
        self._loader.close()

    def best_so_far(self, steps_done: int) -> BestCheckpoint | None:
        """Return the best checkpoint of the steps that are done, or None if the run keeps no best one."""
        train = self._run_config.train
        if not train.best_by:
            return None
        metric = self._metrics.get(train.best_by.removeprefix(VALIDATION_KEY_PREFIX).partition("/")[0])
        lower_is_better = is_lower_figure_better(train.best_by, self._metrics)
        contents = [(source.name, source.index.fingerprint, source.counts["entries"]) for source in self._sources]
        fingerprint = hashlib.sha256(
            json.dumps([contents, train.metric_samples if metric else None]).encode()
        ).hexdigest()
        return self._distributed.on_main(
            partial(BestCheckpoint.so_far, self._run_config, lower_is_better, fingerprint, steps_done)
        )

    def measure(self, objective: Objective, engine: Engine, step: int) -> dict[str, float]:
        """Return the figures after a training step, by their keys in metrics.jsonl, or none if no sample loaded."""
        with evaluation_mode(objective):
            losses = self._measure_losses(objective, engine, step)
            return losses | self._scores.measure(engine) if losses and self._scores else losses

    def _measure_losses(self, objective: Objective, engine: Engine, step: int) -> dict[str, float]:
        plan = self._reader.plan
        sums = MetricSums([name.removeprefix(VALIDATION_PREFIX) for name in plan.sources], objective, self._flop_cost)
        loader = self._loader
        loader.restart([_ONLY_STEP], self._order_for)
        for pack, _ in loader.passes_of(_ONLY_STEP):
            with engine.no_grad():
                output = engine.module(pack.to(self._distributed.device))
                sums.add(pack, output.terms)
        metrics = sums.all_reduce(self._distributed, loader.seconds_waited)
        if metrics.skipped:
            self._distributed.on_main(partial(self._skip_log.add, metrics.skipped, step, plan.entries))

        if not metrics.samples:
            return {}
        figures = {VALIDATION_KEY_PREFIX + key: value for key, value in metrics.figures.items()}
        for source, source_figures in metrics.figures_by_source.items():
            figures |= {f"{VALIDATION_KEY_PREFIX}{key}/{source}": value for key, value in source_figures.items()}
        return figures
