"""What programs and the command line call: `train`, `plan`, `evaluate`, `predict`, `pairs`, `curate` and `export`.

    from internvl_train import api

    result = api.train("run.yaml", {"train.max_steps": 10}, on_step=print)
    print(api.evaluate(result.model, "test.json", metrics=["anls"]).scores())

A config is a file's path, a shipped config's name or a dict. Overrides are a dict with dotted keys, or a list of
`KEY=VALUE`. The types of the results can be imported from here too.

A mistake raises `UserError`, and most do so before torch is imported. That is why the heavy imports are inside the
functions.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from internvl_train.api_arguments import check_arguments
from internvl_train.config import load_stages
from internvl_train.config.documents import ConfigInput
from internvl_train.config.meta import load_sources
from internvl_train.config.overrides import Overrides
from internvl_train.config.stages import select_stages
from internvl_train.distributed.ranks import launched_world_size
from internvl_train.errors import BadSample, Stopped, UserError
from internvl_train.extras import require_extra
from internvl_train.infer.limits import ANSWERS_TO_SAMPLE, BATCH_SIZE, PAIRS_PER_ROW
from internvl_train.infer.metrics import Metric, Truth, metrics_by_name
from internvl_train.infer.predictions_file import check_predictions_path, refuse_unwritable
from internvl_train.io.atomic import is_occupied
from internvl_train.io.paths import local_path
from internvl_train.process_setup import allow_many_open_files, importing_libraries
from internvl_train.report.pages import WORST_ANSWERS, check_page_path
from internvl_train.report.plan_result import PlanResult, StagePlan

if TYPE_CHECKING:
    from internvl_train.answering import AnsweringJob
    from internvl_train.curate.result import CurationResult as CurationResult
    from internvl_train.infer.pair_folder import PairsResult
    from internvl_train.infer.result import Answer, EvaluationResult, Prediction, PredictResult
    from internvl_train.model.formats.export.run import ExportResult
    from internvl_train.train.recorder import OnStep, StepReport
else:
    # These modules bring in NumPy or torch.
    _MODULES_OF_TYPES = {
        "Answer": "infer.result",
        "CurationResult": "curate.result",
        "EvaluationResult": "infer.result",
        "ExportResult": "model.formats.export.run",
        "PairsResult": "infer.pair_folder",
        "Prediction": "infer.result",
        "PredictResult": "infer.result",
        "StepReport": "train.recorder",
    }

    def __getattr__(name: str) -> type:
        """Import a result's type when it is asked for."""
        if name not in _MODULES_OF_TYPES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"internvl_train.{_MODULES_OF_TYPES[name]}"), name)


# `CurationResult` is public too. It is left out so that `import *` works without the `curate` extra.
__all__ = [
    "Answer",
    "BadSample",
    "EvaluationResult",
    "ExportResult",
    "Metric",
    "PairsResult",
    "PlanResult",
    "PredictResult",
    "Prediction",
    "StagePlan",
    "StageResult",
    "StepReport",
    "Stopped",
    "TrainResult",
    "Truth",
    "UserError",
    "curate",
    "evaluate",
    "export",
    "pairs",
    "plan",
    "predict",
    "train",
]

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class StageResult:
    """A finished stage."""

    name: str
    folder: Path
    model: Path
    # The best checkpoint by `train.best_by`, or None if the stage had no validation.
    best: Path | None
    # The last step's line of metrics.jsonl.
    metrics: dict[str, Any]


@dataclass(frozen=True)
class TrainResult:
    """A finished run."""

    # The folder of the last stage's model, or of its adapter if it wrote no merged model.
    model: Path
    stages: list[StageResult]

    @property
    def best(self) -> Path | None:
        return self.stages[-1].best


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
    check_arguments("train", config=config, overrides=overrides, on_step=on_step)
    stages = load_stages(config, overrides)
    allow_many_open_files()
    with importing_libraries():
        from internvl_train.model.formats.checkpoints import BEST
        from internvl_train.train.job import train as train_stages
        from internvl_train.train.log_files import last_metrics

    train_stages(stages, on_step, owns_process)
    stage_results = []
    for stage in stages:
        folder = stage.config.output_dir
        best = folder / BEST if (folder / BEST).exists() else None
        stage_results.append(StageResult(stage.name, folder, stage.config.result_folder, best, last_metrics(folder)))
    return TrainResult(stage_results[-1].model, stage_results)


def plan(
    config: ConfigInput,
    overrides: Overrides | None = None,
    *,
    world_size: int = 1,
    gpu_memory: float = 80,
    stage: str | None = None,
) -> PlanResult:
    """Index the data, and return what `train` would do on `world_size` GPUs of `gpu_memory` GiB. No weights are read.

    `stage` limits it to the stage of that name.
    """
    check_arguments(
        "plan", config=config, overrides=overrides, world_size=world_size, gpu_memory=gpu_memory, stage=stage
    )
    stages = select_stages(load_stages(config, overrides), stage)
    allow_many_open_files()
    with importing_libraries():
        from internvl_train.report.plan_summary import summarise_run

    return summarise_run(stages, world_size, gpu_memory)


def evaluate(
    model: StrPath,
    sources: ConfigInput | None = None,
    *,
    metrics: Sequence[str | Metric] | str | Metric = (),
    cot: bool = False,
    votes: int = 1,
    temperature: float = 0.7,
    seed: int = 0,
    limit: int | None = None,
    url: str | None = None,
    batch_size: int = BATCH_SIZE,
    max_new_tokens: int | None = None,
    output: StrPath | None = None,
    cache_dir: StrPath | None = None,
) -> EvaluationResult:
    """Generate each sample's last answer, and score it by exact match and by `metrics`.

    `sources` is a data file or folder, a meta file, or a dict like its content. By default it is the validation data
    of the model's run. `limit` takes only so many rows of each source. `output` gets the predictions, and a page of the
    worst goes beside it. Under a launcher the ranks share the rows, and each returns the whole result.

    With `url`, an OpenAI-compatible server answers, and `model` is the name that it serves.

    A metric is the name of one of ours, or a function `(answer: str, truth: Truth) -> float`. A function is first
    called with the expected answer, so that it can raise `BadSample` to skip a row before that row is answered.

    `cot` asks for a chain of thought, and scores its final answer. With several `votes`, that many answers are sampled
    at `temperature` from `seed`, and the commonest is scored.
    """
    if isinstance(metrics, str) or callable(metrics):
        metrics = [metrics]
    check_arguments(
        "evaluate",
        model=model,
        sources={} if sources is None else sources,
        limit=limit,
        url=url,
        metrics=metrics,
        votes=votes,
        temperature=temperature,
        seed=seed,
        batch_size=batch_size,
        max_new_tokens=max_new_tokens,
        output=output,
        cache_dir=cache_dir,
    )
    named_metrics = metrics_by_name(metrics)
    named_sources = None
    if sources is not None:
        named_sources = {name: source.for_held_out_data() for name, source in load_sources(sources).items()}
    output_path = local_path(output) if output else None
    page_path = None
    if output_path:
        check_predictions_path(output_path)
        page_path = output_path.with_suffix(".html")
        if page_path == output_path:
            raise UserError(
                f"--output: {output_path} is the name that the page of worst answers gets. End it in .jsonl."
            )
        check_page_path(page_path, WORST_ANSWERS)
    job = _answering_job(model, url, batch_size, limit, cache_dir)
    from internvl_train.answering import run_evaluation
    from internvl_train.infer.evaluation import EvaluationSettings

    settings = EvaluationSettings(
        metrics=named_metrics,
        chain_of_thought=cot,
        votes=votes,
        temperature=temperature,
        seed=seed,
        max_new_tokens=max_new_tokens,
    )
    return run_evaluation(job, named_sources, settings, output_path, page_path)


def predict(
    model: StrPath,
    sources: ConfigInput,
    output: StrPath | None = None,
    *,
    prompt: str | None = None,
    limit: int | None = None,
    url: str | None = None,
    batch_size: int = BATCH_SIZE,
    max_new_tokens: int | None = None,
    cache_dir: StrPath | None = None,
) -> PredictResult:
    """Answer each row of `sources`, or each image of a folder. `prompt` is the question for those that have none.

    `output` is a .jsonl or a .csv file. With one, the same call goes on where it was stopped.
    The other arguments are as in `evaluate`.
    """
    check_arguments(
        "predict",
        model=model,
        sources=sources,
        output=output,
        prompt=prompt,
        limit=limit,
        url=url,
        batch_size=batch_size,
        max_new_tokens=max_new_tokens,
        cache_dir=cache_dir,
    )
    named_sources = {name: source.for_held_out_data() for name, source in load_sources(sources).items()}
    output_path = local_path(output) if output else None
    if output_path:
        if output_path.suffix.lower() not in (".jsonl", ".csv"):
            raise UserError(f"--output: {output_path} must end in .jsonl or .csv.")
        refuse_unwritable(output_path)
    job = _answering_job(model, url, batch_size, limit, cache_dir)
    from internvl_train.answering import run_prediction

    return run_prediction(job, named_sources, prompt, max_new_tokens, output_path)


def pairs(
    model: StrPath,
    sources: ConfigInput,
    output_dir: StrPath,
    *,
    method: Literal["auto", "correctness", "completion"] = "auto",
    metric: str | Metric | None = None,
    threshold: float = 0.5,
    samples: int = ANSWERS_TO_SAMPLE,
    pairs_per_row: int = PAIRS_PER_ROW,
    temperature: float = 1.0,
    seed: int = 0,
    cot: bool = False,
    prompt: str | None = None,
    limit: int | None = None,
    url: str | None = None,
    batch_size: int = BATCH_SIZE,
    max_new_tokens: int | None = None,
    cache_dir: StrPath | None = None,
) -> PairsResult:
    """Make preference pairs from the model's own answers, and write them with a meta file. The same call resumes.

    `correctness` draws `samples` answers to a row, and sets those that reach `threshold` under `metric`, by default
    exact match, against the others. `completion` sets an answer against its first half, completed without the pictures.
    `auto` takes the first for a row whose answer can be checked. The rest is as in `evaluate` and `predict`.
    """
    check_arguments(
        "pairs",
        model=model,
        sources=sources,
        output_dir=output_dir,
        method=method,
        threshold=threshold,
        samples=samples,
        pairs_per_row=pairs_per_row,
        temperature=temperature,
        seed=seed,
        prompt=prompt,
        limit=limit,
        url=url,
        batch_size=batch_size,
        max_new_tokens=max_new_tokens,
        cache_dir=cache_dir,
    )
    metrics = metrics_by_name([metric] if metric else [], where="metric")
    named_sources = load_sources(sources)
    folder = local_path(output_dir).absolute()
    refuse_unwritable(folder / "meta.json", "--output-dir")
    job = _answering_job(model, url, batch_size, limit, cache_dir)
    from internvl_train.answering import run_pairing
    from internvl_train.infer.evaluation import EvaluationSettings
    from internvl_train.infer.pairing import PairSettings

    sampling = EvaluationSettings(metrics, cot, samples, temperature, seed, max_new_tokens)
    return run_pairing(job, named_sources, prompt, PairSettings(sampling, method, threshold, pairs_per_row), folder)


def _answering_job(
    model: StrPath, url: str | None, batch_size: int, limit: int | None, cache_dir: StrPath | None
) -> AnsweringJob:
    if url:
        require_extra("server", "--url")
    else:
        with importing_libraries():
            import_module("internvl_train.infer.generation")
    from internvl_train.answering import AnsweringJob

    return AnsweringJob(os.fspath(model), url, batch_size, limit, Path(cache_dir) if cache_dir else None)


def curate(config: ConfigInput, overrides: Overrides | None = None) -> CurationResult:
    """Filter, rewrite and make data into a meta file that trains as it is. The same call goes on where one stopped."""
    check_arguments("curate", config=config, overrides=overrides)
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
    """Write a model, or any state that a run has saved, to a new folder: in either layout, whole or in part.

    `precision` defaults to the model's own. `base` is where an adapter's model is, if that has moved. `code_from` is a
    released model, whose code for `trust_remote_code` is copied into an export in the original layout.
    """
    check_arguments(
        "export",
        model=model,
        output=output,
        layout=layout,
        part=part,
        precision=precision,
        base=base,
        code_from=code_from,
    )
    if output is None:
        raise UserError("export: output: must be a path, not None.")
    folder = local_path(output)
    if is_occupied(folder):
        raise UserError(f"{folder}: exists, and an export replaces nothing. Name a new folder.")
    if code_from and layout != "original":
        raise UserError("--code-from: only the original layout has code. Add --layout original.")
    with importing_libraries():
        from internvl_train.model.formats.export.run import export as write_export

    base_name = os.fspath(base) if base else None
    code_name = os.fspath(code_from) if code_from else None
    return write_export(os.fspath(model), folder.resolve(), layout, part, precision, base_name, code_name)
