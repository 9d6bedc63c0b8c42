"""What Python programs call: `train`, `plan`, `evaluate`, `curate` and `export`. The command line calls the same.

A config is a file's path, a shipped config's name or a dict. A mistake raises `UserError`, and most do so before torch
is imported. That is why the heavy imports are inside the functions.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, ValidationError

from internvl_train.config import ModelConfig, load_stages
from internvl_train.config.documents import ConfigInput
from internvl_train.config.meta import load_sources
from internvl_train.config.overrides import Overrides
from internvl_train.config.problems import refusal
from internvl_train.config.schema import Name, PositiveCount, Section
from internvl_train.config.stages import select_stages
from internvl_train.distributed.ranks import launched_world_size
from internvl_train.errors import Stopped, UserError
from internvl_train.extras import require_extra
from internvl_train.infer.metrics import Metric, metrics_by_name
from internvl_train.infer.predictions_file import check_predictions_path, write_predictions
from internvl_train.process_setup import allow_many_open_files, importing_libraries

if TYPE_CHECKING:
    from internvl_train.curate.result import CurationResult
    from internvl_train.infer.evaluation import Evaluation
    from internvl_train.model.formats.export.run import ExportResult
    from internvl_train.train.reporting import OnStep

__all__ = ["StageResult", "Stopped", "TrainResult", "UserError", "curate", "evaluate", "export", "plan", "train"]

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class StageResult:
    """A finished stage."""

    name: str
    folder: Path
    model: Path
    # The last step's line of metrics.jsonl.
    metrics: dict[str, Any]


@dataclass(frozen=True)
class TrainResult:
    """A finished run."""

    # The folder of the last stage's model.
    model: Path
    stages: list[StageResult]


def train(
    config: ConfigInput,
    overrides: Overrides | None = None,
    *,
    on_step: OnStep | None = None,
    owns_process: bool = False,
) -> TrainResult:
    """Train the config's stages. The same call resumes a run, and returns a finished one's result.

    `on_step` is called on rank 0 after each step. A signal, the stop file or the time limit saves a checkpoint, and
    raises `Stopped`. With `owns_process`, a stall or another rank's failure ends this process, as in the command line.
    """
    stages = load_stages(config, overrides)
    allow_many_open_files()
    with importing_libraries():
        from internvl_train.train.logs import last_metrics
        from internvl_train.train.stages import train as train_stages

    train_stages(stages, on_step, owns_process)
    results = []
    for stage in stages:
        folder = stage.config.output_dir
        results.append(StageResult(stage.name, folder, folder / "model", last_metrics(folder)))
    return TrainResult(results[-1].model, results)


def plan(
    config: ConfigInput,
    overrides: Overrides | None = None,
    *,
    world_size: int = 1,
    gpu_memory: float = 80,
    stage: str | None = None,
) -> dict[str, Any]:
    """Index the data, and return what `train` would do on that many GPUs of `gpu_memory` GiB. No weights are read."""
    _check_arguments("plan", world_size=world_size, gpu_memory=gpu_memory)
    stages = select_stages(load_stages(config, overrides), stage)
    allow_many_open_files()
    with importing_libraries():
        from internvl_train.report.plan_summary import preview

    return preview(stages, world_size, gpu_memory)


def evaluate(
    model: StrPath,
    sources: ConfigInput,
    *,
    metrics: Sequence[str | Metric] = (),
    cot: bool = False,
    votes: int = 1,
    temperature: float = 0.7,
    seed: int = 0,
    batch_size: int = 16,
    max_new_tokens: int | None = None,
    output: StrPath | None = None,
    cache_dir: StrPath | None = None,
) -> Evaluation:
    """Generate each sample's last answer, and score it by exact match and by `metrics`.

    `sources` is a meta file, or a dict like its content. The predictions are also written to `output`, if it is given.
    Under a launcher the ranks share the rows, and each returns the whole result.
    """
    _check_arguments(
        "evaluate",
        model=os.fspath(model),
        votes=votes,
        temperature=temperature,
        batch_size=batch_size,
        max_new_tokens=max_new_tokens,
    )
    named_metrics = metrics_by_name([metrics] if isinstance(metrics, str) else metrics)
    named_sources = load_sources(sources)
    if output:
        check_predictions_path(Path(output))
    with importing_libraries():
        from internvl_train.distributed.context import join_ranks
        from internvl_train.infer import evaluation
        from internvl_train.infer.generation import AnswerGenerator
        from internvl_train.model.blueprint import read_blueprint

    method = evaluation.Method(named_metrics, cot, votes, temperature, seed, batch_size, max_new_tokens)
    cache = Path(cache_dir) if cache_dir else None

    def evaluate_share(rank: int, world_size: int) -> Evaluation:
        generator = AnswerGenerator(read_blueprint(ModelConfig(path=os.fspath(model))))
        return evaluation.evaluate(generator, named_sources, method, cache, rank, world_size)

    with join_ranks() as distributed:
        shares = distributed.on_each(evaluate_share)
    result = evaluation.Evaluation.joined(shares, list(named_sources))
    if output and distributed.is_main:
        write_predictions(Path(output), map(asdict, result.predictions))
    return result


def curate(config: ConfigInput, overrides: Overrides | None = None) -> CurationResult:
    """Filter and rewrite data into a meta file that trains as it is. The same call goes on where one stopped."""
    require_extra("curate", "Curation")
    from internvl_train.curate.run import curate as run_curation
    from internvl_train.curate.settings import load_curation

    curation = load_curation(config, overrides)
    allow_many_open_files()
    if launched_world_size() == 1:  # The rules need no torch, which takes seconds to import.
        return run_curation(curation)
    from internvl_train.distributed.context import join_ranks

    with join_ranks() as distributed:
        return run_curation(curation, distributed)


def export(
    model: StrPath,
    output: StrPath,
    *,
    layout: Literal["transformers", "original"] = "transformers",
    part: Literal["all", "vision", "projector"] = "all",
    precision: Literal["bf16", "fp16", "fp32"] | None = None,
    base: StrPath | None = None,
    code_from: StrPath | None = None,
) -> ExportResult:
    """Write a model, or an adapter merged into its model, to a new folder: in either layout, whole or in part."""
    _check_arguments("export", model=os.fspath(model), layout=layout, part=part, precision=precision)
    folder = Path(output).expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder}: exists, and an export replaces nothing. Name a new folder.")
    if code_from and layout != "original":
        raise UserError("--code-from: only the original layout has code. Add --layout original.")
    with importing_libraries():
        from internvl_train.model.formats.export.run import export as write_export

    base_name = os.fspath(base) if base else None
    code_name = os.fspath(code_from) if code_from else None
    return write_export(os.fspath(model), folder.resolve(), layout, part, precision, base_name, code_name)


class _Arguments(Section):
    """The limits of the functions' arguments. The command line's options have the same."""

    model: Name | None = None
    world_size: PositiveCount = 1
    gpu_memory: Annotated[float, Field(ge=1e-6, le=1e6)] = 80
    votes: Annotated[int, Field(ge=1, le=1024)] = 1
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1
    batch_size: PositiveCount = 1
    max_new_tokens: PositiveCount | None = None
    layout: Literal["transformers", "original"] = "transformers"
    part: Literal["all", "vision", "projector"] = "all"
    precision: Literal["bf16", "fp16", "fp32"] | None = None


def _check_arguments(function: str, **arguments: Any) -> None:
    try:
        _Arguments.model_validate(arguments, strict=True)
    except ValidationError as error:
        raise refusal(error, lambda _: function) from None
