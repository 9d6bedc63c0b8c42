"""Gathers each stage's figures, charts and examples, and fills in the page."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from internvl_train.config import Stage
from internvl_train.data.plan.plan import Plan
from internvl_train.data.sources.skipped import SKIPPED
from internvl_train.io.atomic import atomic_file
from internvl_train.report.charts import colour_of, curves, mix_over_the_run
from internvl_train.report.examples import some_packs, some_samples
from internvl_train.report.plan_summary import planned, summarise
from internvl_train.train.logs import METRICS, logged_steps
from internvl_train.train.planning import pack_reader

SKIPPED_ROWS_PER_SOURCE = 20


def write_report(stages: Sequence[Stage], world_size: int, path: Path) -> None:
    environment = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": "{:,}".format, "percent": "{:.1%}".format, "colour": colour_of}
    page = environment.get_template("page.html").render(
        title=(stages[0].config_file or stages[0].run_dir).name,
        stages=[_section(stage, world_size) for stage in stages],
    )
    with atomic_file(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def _section(stage: Stage, world_size: int) -> dict[str, Any]:
    folder = stage.config.output_dir
    with planned(stage) as one:
        reader = pack_reader(one.plan, one.sources, stage.config, one.blueprint)
        before = [skip for source in one.sources for skip in islice(source.skipped(), SKIPPED_ROWS_PER_SOURCE)]
        figures, ran = summarise(one, world_size), Plan(folder / "plan") if (folder / "plan").is_dir() else one.plan
        if (ran.steps, ran.sources, ran.totals) != (one.plan.steps, one.plan.sources, one.plan.totals):
            figures["remarks"].append(
                f"The run in {folder} had other settings or data. Only the curves are that run's."
            )
        return figures | {
            "data": stage.config.data,
            "tile_tokens": reader.tile.tokens,
            "timeline": mix_over_the_run(one.plan),
            "pack_views": some_packs(reader),
            "sample_views": some_samples(reader),
            "skipped_rows": [*before, *islice(logged_steps(folder / SKIPPED), SKIPPED_ROWS_PER_SOURCE)],
            "steps_done": max((line["step"] for line in logged_steps(folder / METRICS)), default=0),
            "curves": curves(logged_steps(folder / METRICS)),
        }
