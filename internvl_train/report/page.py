"""Writes the HTML file of `report`, by filling in page.html with each stage's figures, charts and samples."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from internvl_train.config import Stage
from internvl_train.data.plan.plan import Plan
from internvl_train.data.sources.skipped import SKIPPED_FILE
from internvl_train.report.charts import metric_charts, mix_chart, source_colour
from internvl_train.report.mix_weights import mix_weights_of
from internvl_train.report.pages import DATA_REPORT, write_page
from internvl_train.report.plan_summary import summarise_stage
from internvl_train.report.planned_stage import temporary_plan
from internvl_train.report.sample_views import pack_views, sample_views
from internvl_train.train.log_files import METRICS, last_metrics, read_step_lines
from internvl_train.train.planning import pack_reader

# This many are shown of the rows that each source's index skipped, and as many of those that failed in the run.
_SKIPPED_ROWS_SHOWN = 20


def write_report(stages: Sequence[Stage], world_size: int, path: Path) -> None:
    """Write one self-contained page with a section for each stage."""
    title = (stages[0].config_file or stages[0].run_dir).name
    sections = [_stage_section(stage, world_size) for stage in stages]
    write_page(path, DATA_REPORT, {"colour": source_colour}, title=title, stages=sections)


def _stage_section(stage: Stage, world_size: int) -> dict[str, Any]:
    """Return what the template shows of a stage: the fields of its `StageSummary`, and those added here."""
    folder = stage.config.output_dir
    with temporary_plan(stage) as planned:
        reader = pack_reader(planned.plan, planned.sources, stage.config, planned.blueprint)
        section = asdict(summarise_stage(planned, world_size))
        if _run_has_other_plan(folder, planned.plan):
            section["remarks"].append(
                f"The run in {folder} had other settings or data. Only the curves and the factors are that run's."
            )
        skipped_by_index = [row for source in planned.sources for row in islice(source.skipped(), _SKIPPED_ROWS_SHOWN)]
        skipped_in_run = islice(read_step_lines(folder / SKIPPED_FILE), _SKIPPED_ROWS_SHOWN)
        return section | {
            "data": stage.config.data,
            "tokens_per_tile": reader.tile.tokens,
            "tiles_per_pack": stage.config.data.pack_tiles * reader.tile.per_unit,
            "mix_chart": mix_chart(planned.plan),
            "mix_weights": mix_weights_of(folder),
            "pack_views": pack_views(planned.plan),
            "sample_views": sample_views(reader),
            "skipped_rows": [*skipped_by_index, *skipped_in_run],
            "steps_done": last_metrics(folder).get("step", 0),
            "metric_charts": metric_charts([read_step_lines(folder / METRICS)]),
        }


def _run_has_other_plan(folder: Path, plan: Plan) -> bool:
    """Return whether `folder` holds a run whose stored plan differs from `plan`."""
    if not (folder / "plan").is_dir():
        return False
    stored = Plan(folder / "plan")
    return stored.steps != plan.steps or stored.sources != plan.sources or stored.totals != plan.totals
