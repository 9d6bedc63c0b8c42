"""Plans a stage as `train` would, without reading weights and without touching the output folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from internvl_train.config import Stage
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.plan.plan import Plan
from internvl_train.data.plan.planner import write_plan
from internvl_train.io.cache import cache_folder
from internvl_train.model.blueprint import Blueprint, read_blueprint
from internvl_train.train.planning import flop_cost_of, measure_sources, measure_validation, refuse_overlong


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
    config = stage.config
    blueprint = read_blueprint(stage.planning_model)
    sources = measure_sources(config, blueprint)
    validation_sources = measure_validation(config, blueprint)
    # The plan goes into the cache, since the system's temporary folder may be in memory.
    with tempfile.TemporaryDirectory(dir=cache_folder(config.data.cache_dir), ignore_cleanup_errors=True) as folder:
        write_plan(Path(folder), sources, config, flop_cost_of(config, blueprint))
        plan = Plan(Path(folder))
        refuse_overlong(plan, config, blueprint)
        yield PlannedStage(stage, blueprint, sources, validation_sources, plan)
