"""Plans a stage as `train` would, without reading weights and without touching the output folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from internvl_train.config import Stage
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.plan.plan import Plan
from internvl_train.errors import UserError
from internvl_train.model.blueprint import Blueprint, read_blueprint
from internvl_train.train.answer_scores import metrics_of
from internvl_train.train.defaults import settle_defaults
from internvl_train.train.planning import measure_data, refuse_overlong, trial_plan


@dataclass(frozen=True)
class PlannedStage:
    """A stage with its indexed sources and its plan."""

    stage: Stage
    blueprint: Blueprint
    sources: list[EntryTable]
    validation_sources: list[EntryTable]
    plan: Plan


@contextmanager
def temporary_plan(stage: Stage) -> Iterator[PlannedStage]:
    """Index the stage's data, and plan it in a folder that is deleted on exit."""
    if not stage.config.data.sources:
        raise UserError(
            f"{stage.name}: is finished, and its data has gone from where the config says. Check its `annotation`, "
            "or plan only another stage, with --stage."
        )
    metrics_of(stage)
    blueprint = read_blueprint(stage.planning_model, stage.config.train.teacher).as_trained_on(stage.config.data)
    stage = settle_defaults(stage, blueprint)
    config = stage.config
    sources, validation_sources = measure_data(config, blueprint)
    with trial_plan(sources, config, blueprint) as plan:
        refuse_overlong(plan, config, blueprint)
        yield PlannedStage(stage, blueprint, sources, validation_sources, plan)
