"""Writes the page of `report RUN [RUN ...]`, from the runs' folders alone: it needs neither data nor weights."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from internvl_train.config.documents import read_mapping
from internvl_train.errors import UserError
from internvl_train.model.formats.checkpoints import linked_step
from internvl_train.model.formats.run_states import stage_folders
from internvl_train.report.charts import is_validation_figure, metric_charts, source_colour
from internvl_train.report.mix_weights import MixWeights, mix_weights_of
from internvl_train.report.pages import COMPARISON, write_page
from internvl_train.train.log_files import METRICS, read_step_lines
from internvl_train.wording import shortened

# The palette has this many colours.
_MAX_RUNS = 20
_MAX_CHARACTERS = 300


@dataclass(frozen=True)
class _Run:
    """One stage of one run."""

    name: str
    settings: dict[str, str]
    lines: list[dict[str, Any]]
    best_step: int | None
    mix_weights: MixWeights | None

    @property
    def figures(self) -> dict[str, float]:
        """Return the validation's figures at the best step, or else the last ones."""
        validated = {line["step"]: line for line in self.lines if any(map(is_validation_figure, line))}
        line = validated.get(self.best_step) or validated.get(max(validated, default=0), {})
        return {key: value for key, value in line.items() if is_validation_figure(key)}


def write_comparison(run_folders: Sequence[Path], stage_name: str | None, path: Path) -> None:
    """Write one page with the curves of all the runs' stages, or of those with that name."""
    folders = [stage for folder in run_folders for stage in _stages_in(folder, stage_name)]
    if len(folders) > _MAX_RUNS:
        raise UserError(f"A page has room for {_MAX_RUNS} stages, not {len(folders):,}. Name fewer, or one --stage.")
    runs = [_read_run(folder) for folder in folders]
    keys = sorted({key for run in runs for key in run.settings} - {"output_dir"})
    values_by_key = {key: [run.settings.get(key, "null") for run in runs] for key in keys}
    write_page(
        path,
        COMPARISON,
        {"colour": source_colour},
        title=", ".join(folder.resolve().name for folder in run_folders),
        runs=runs,
        figure_keys=list(dict.fromkeys(key for run in runs for key in run.figures)),
        charts=metric_charts([run.lines for run in runs]),
        differences={
            key: [shortened(value, _MAX_CHARACTERS) for value in values]
            for key, values in values_by_key.items()
            if len(set(values)) > 1
        },
    )


def _stages_in(folder: Path, stage_name: str | None) -> list[Path]:
    stages = stage_folders(folder)
    if not stages:
        raise UserError(f"{folder}: is not the folder of a run. Name only runs, or one config and its overrides.")
    if stage_name is None or stages == [folder]:
        return stages
    chosen = [stage for stage in stages if stage_name in (stage.name, stage.name.removeprefix("stage"))]
    if not chosen:
        raise UserError(f"--stage: {folder} has no `{stage_name}`. It has {', '.join(stage.name for stage in stages)}.")
    return chosen


def _read_run(folder: Path) -> _Run:
    config_file = folder / "config.yaml"
    settings = dict(_flattened(read_mapping(config_file))) if config_file.is_file() else {}
    # Files of one name may have had other content. The identity knows that, and what each default came to.
    identity = read_mapping(folder / "run.json").get("identity", {})
    settings |= {key: _as_text(value) for key, value in identity.items() if key != "data.validation"}
    return _Run(
        str(folder), settings, list(read_step_lines(folder / METRICS)), linked_step(folder), mix_weights_of(folder)
    )


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _as_text(value)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
