"""For `train.metrics`, the model that is training answers validation samples, through the engine that holds it."""

import math
from pathlib import Path

import torch
from torch import Tensor

from internvl_train.config import Config, Stage
from internvl_train.config.sections import VALIDATION_KEY_PREFIX, VALIDATION_LOSS
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.sources.skipped import refusal
from internvl_train.distributed.context import DistributedContext
from internvl_train.distributed.devices import compute_dtype
from internvl_train.errors import UserError
from internvl_train.infer.evaluation import EvaluationSettings, evaluate
from internvl_train.infer.generation import AnswerGenerator
from internvl_train.infer.metrics import Metric, is_lower_better, metrics_by_name
from internvl_train.infer.questions import Questions, validation_readers
from internvl_train.infer.result import EvaluationResult, join_results
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.kv_cache import GenerationPass
from internvl_train.train.engines import Engine
from internvl_train.train.guards import Guards
from internvl_train.wording import counted

# A validation on pairs has these figures too. Unlike a loss, they rise as the model learns.
_REWARD_ACCURACY = "validation_reward_accuracy"
_REWARD_MARGIN = "validation_reward_margin"
_MPO_TERMS = ("validation_dpo_loss", "validation_bco_loss", "validation_sft_loss")


def is_lower_figure_better(key: str, metrics: dict[str, Metric]) -> bool:
    """Return whether a key of metrics.jsonl, which `metrics_of` has accepted, is a loss or counts errors."""
    key = key.partition("/")[0]
    metric = metrics.get(key.removeprefix(VALIDATION_KEY_PREFIX))
    return is_lower_better(metric) if metric else key.endswith("_loss")


def metrics_of(stage: Stage) -> dict[str, Metric]:
    """Return the stage's `train.metrics` by name. Refuse a setting that names a figure which is not measured."""
    config = stage.config
    config_folder = stage.config_file.parent if stage.config_file else Path()
    metrics = metrics_by_name(config.train.metrics, config_folder, "train.metrics")
    overall_keys = [VALIDATION_LOSS, *(VALIDATION_KEY_PREFIX + name for name in metrics)]
    if config.train.learns_from_pairs:
        overall_keys.append(_REWARD_ACCURACY)
    mix = config.data.adaptive_mix
    if mix and mix.by not in overall_keys:
        raise UserError(
            f"data.adaptive_mix.by: `{mix.by}` is not measured. Add it to train.metrics, or name "
            f"{' or '.join(overall_keys)}."
        )
    if config.train.learns_from_pairs:
        overall_keys.append(_REWARD_MARGIN)
    if config.train.objective == "mpo":
        overall_keys += _MPO_TERMS
    key, _, source = (config.train.best_by or VALIDATION_LOSS).partition("/")
    if key not in overall_keys:
        raise UserError(
            f"train.best_by: `{key}` is not measured. Add it to train.metrics, or name {' or '.join(overall_keys)}."
        )
    sources = config.data.validation if isinstance(config.data.validation, dict) else config.data.sources
    if source and sources and source not in sources:
        raise UserError(f"train.best_by: the validation has no source `{source}`. It has {', '.join(sources)}.")
    return metrics


class AnswerScores:
    """This holds the questions, which are the same at every validation."""

    def __init__(
        self,
        config: Config,
        metrics: dict[str, Metric],
        sources: list[EntryTable],
        blueprint: Blueprint,
        distributed: DistributedContext,
        guards: Guards,
    ) -> None:
        self._settings = EvaluationSettings(metrics)
        self._blueprint = blueprint
        self._dtype = compute_dtype(config.engine.precision, distributed.device)
        self._distributed = distributed
        self._guards = guards
        rows_per_source = math.ceil(config.train.metric_samples / len(sources))
        self._questions = Questions(validation_readers(sources, config.data, rows_per_source), self._settings.check)
        unscored = self._questions.skipped
        if not len(self._questions):
            raise refusal(unscored, "train.metrics can score none of its validation samples")
        total = sum(source.counts["entries"] for source in sources)
        if len(self._questions) < total:
            example = (
                f" It cannot score {counted(len(unscored), 'row')}, such as this one. {unscored[0]}" if unscored else ""
            )
            distributed.print_on_main(
                f"train.metrics takes {len(self._questions):,} of the {total:,} validation samples.{example}"
            )

    def measure(self, engine: Engine) -> dict[str, float]:
        """Return the scores by their keys in metrics.jsonl. Every rank must call this."""
        distributed = self._distributed

        def run_pass(inputs: GenerationPass) -> Tensor:
            with engine.no_grad():
                logits: Tensor = engine.module(inputs)
            return logits

        def agree(kind: int) -> int:
            self._guards.stalls.begin("generating answers for the validation.")
            self._guards.stop_requests.check()
            return distributed.start_all_reduce_max(int(kind))()

        generator = AnswerGenerator(self._blueprint, run_pass, distributed.device, self._dtype, agree=agree)
        own_result = evaluate(generator, self._questions, self._settings, distributed.rank, distributed.world_size)
        # The validation's loss has met, and reported, any row that fails to load.
        predictions, _ = join_results(distributed.gather(own_result))
        torch.cuda.empty_cache()  # The cache's blocks have other sizes than training's.
        if not predictions:
            return {}
        result = EvaluationResult(predictions)
        figures: dict[str, float] = {}
        for source in (None, *result.sources):
            scores = result.scores(source)
            suffix = f"/{source}" if source else ""
            figures |= {f"{VALIDATION_KEY_PREFIX}{name}{suffix}": scores[name] for name in self._settings.metrics}
        return figures
