"""Carries out `eval`, `predict` and `pairs` for `api.py`: it reads the questions, opens the model, and joins ranks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from internvl_train.config import ModelConfig, Source, load_stages
from internvl_train.data.sources.rows import Answers
from internvl_train.distributed.context import DistributedContext, join_ranks
from internvl_train.errors import BadSample, UserError
from internvl_train.infer.answer_log import AnswerLog, ReplyLog, refuse_foreign_output
from internvl_train.infer.evaluation import EvaluationSettings, evaluate
from internvl_train.infer.pair_folder import PairsResult, refuse_foreign_folder, write_pairs
from internvl_train.infer.pairing import PairMaker, PairSettings
from internvl_train.infer.prediction import predict
from internvl_train.infer.predictions_file import as_csv, as_json_lines, log_folder_of, write_predictions
from internvl_train.infer.questions import (
    Question,
    Questions,
    Reader,
    folder_readers,
    source_readers,
    validation_readers,
)
from internvl_train.infer.requests import Answerer
from internvl_train.infer.result import EvaluationResult, PredictResult, RankResult, join_results
from internvl_train.io.cache import cache_folder
from internvl_train.io.locks import lock_folder
from internvl_train.io.progress import progress
from internvl_train.report.worst_answers import write_worst_answers

# `pairs` keeps its log of answers in this folder.
_REPLIES = ".answers"


@dataclass(frozen=True)
class AnsweringJob:
    """The arguments that `api.evaluate`, `api.predict` and `api.pairs` have in common."""

    model: str
    url: str | None
    batch_size: int
    limit: int | None
    cache_dir: Path | None

    def open_model(self) -> Answerer:
        """Return the model. transformers is imported only for one that runs here, and openai only for a served one."""
        if self.url:
            from internvl_train.infer.served_model import ServedModel

            return ServedModel(self.url, self.model, self.batch_size)
        from internvl_train.infer.generation import AnswerGenerator
        from internvl_train.model.blueprint import read_blueprint

        return AnswerGenerator.load(read_blueprint(ModelConfig(path=self.model)), self.batch_size)


def run_evaluation(
    job: AnsweringJob,
    sources: dict[str, Source] | None,
    settings: EvaluationSettings,
    output: Path | None,
    page: Path | None,
) -> EvaluationResult:
    """Score the model on the sources, or without any, on the validation data of its run."""
    with join_ranks() as distributed:
        if sources is None:
            readers = _readers_of_run(job, distributed)
        else:
            readers = source_readers(sources, cache_folder(job.cache_dir), Answers.TO_LEARN, job.limit)
        questions = Questions(readers, settings.check)
        questions.refuse_if_too_many()

        def evaluate_share(rank: int, world_size: int) -> RankResult[Any]:
            answerer = job.open_model()
            with _watching(questions, distributed) as watch:
                return evaluate(answerer, questions, settings, rank, world_size, watch)

        predictions, failed = join_results(distributed.on_each(evaluate_share))
    questions.refuse_if_too_many(failed)
    result = EvaluationResult(predictions, questions.skipped + failed, page)
    if output and page and distributed.is_main:
        write_predictions(output, predictions)
        write_worst_answers(page, job.model, result, questions, settings.metrics)
    return result


def _readers_of_run(job: AnsweringJob, distributed: DistributedContext) -> dict[str, Reader]:
    from internvl_train.model.blueprint import read_blueprint
    from internvl_train.model.formats.run_states import stage_of
    from internvl_train.train.planning import measure_data

    stage_folder = None if job.url else stage_of(job.model)
    if stage_folder is None:
        raise UserError(f"{job.model}: is no run's folder, nor in one. Check the path, or name the data after it.")
    overrides = {"data.cache_dir": job.cache_dir} if job.cache_dir else None
    config = load_stages(stage_folder / "config.yaml", overrides)[-1].config
    if not config.data.sources:
        raise UserError(f"{stage_folder / 'config.yaml'}: the data is no longer where this says. Correct its paths.")
    if config.train.objective == "distill":
        raise UserError(f"{stage_folder}: distils, and has no answers to score. Name a later stage, or the data.")
    if not config.data.validation:
        raise UserError(f"{stage_folder}: has no data.validation. Name the data after the model.")
    _, tables = measure_data(config, read_blueprint(ModelConfig(path=job.model)), distributed)
    return validation_readers(tables, config.data, job.limit)


def run_prediction(
    job: AnsweringJob, sources: dict[str, Source], prompt: str | None, max_new_tokens: int | None, output: Path | None
) -> PredictResult:
    """Answer every row of the sources. With an `output`, go on from what an earlier start has answered."""
    with join_ranks() as distributed, ExitStack() as held_locks:
        if output:
            distributed.on_main(partial(_claim_output, output, held_locks))
        questions = Questions(_open_readers(job, sources, prompt, keeps_answers=False))
        questions.refuse_if_too_many()

        answerer = job.open_model()
        log = None
        if output:
            inputs = [source.annotation for source in sources.values()]
            log = AnswerLog(output, [answerer.fingerprint(), inputs, prompt, max_new_tokens], job.limit)
            distributed.on_main(log.prepare)

        def predict_share(rank: int, world_size: int) -> RankResult[Any]:
            with _watching(questions, distributed) as watch:
                return predict(answerer, questions, max_new_tokens, log, rank, world_size, watch)

        rank_results = distributed.on_each(predict_share)
        answers, failed = join_results(rank_results)
        questions.refuse_if_too_many(failed)
        if output and log:
            encode = as_csv if output.suffix.lower() == ".csv" else as_json_lines
            distributed.on_main(lambda: log.write_output(encode(answers)))
    return PredictResult(answers, questions.skipped + failed, sum(result.reused for result in rank_results))


def run_pairing(
    job: AnsweringJob, sources: dict[str, Source], prompt: str | None, settings: PairSettings, folder: Path
) -> PairsResult:
    """Make pairs of the model's answers to the sources, and write them into the folder."""
    with join_ranks() as distributed, ExitStack() as held_locks:
        distributed.on_main(partial(refuse_foreign_folder, folder, sources))
        methods: set[str] = set()

        def check(question: Question) -> None:
            settings.check(question)
            methods.add(settings.method_for(question))

        questions = Questions(_open_readers(job, sources, prompt, keeps_answers=True), check)
        questions.refuse_if_too_many()
        answerer = job.open_model()
        if "completion" in methods:
            answerer.check_continues_answers()
        lock = lock_folder(folder / _REPLIES, "another job is making pairs there. Wait for it", "name another folder")
        distributed.on_main(lambda: held_locks.enter_context(lock))
        log = ReplyLog(folder / _REPLIES, answerer.fingerprint())

        def pair_share(rank: int, world_size: int) -> int:
            """Put this rank's answers into the log. Return how many requests it had already."""
            maker = PairMaker(answerer, settings, log)
            done: RankResult[None] = RankResult()
            with _watching(questions, distributed) as watch:
                for row in maker.pair_rows(questions.share_of(rank, world_size)):
                    if isinstance(row.outcome, BadSample):
                        done.failed.append(row.question.skipped(row.outcome))
                    else:
                        done.answers[row.number] = None
                    watch(done)
            return maker.reused

        def write() -> PairsResult:
            """Pair all the rows again, from the log, so that no rank has to send its texts or pictures."""
            rows = PairMaker(answerer, settings, log).pair_rows(enumerate(questions))
            return write_pairs(folder, rows, sources, job.model, questions.skipped)

        reused = sum(distributed.on_each(pair_share))
        return replace(distributed.on_main(write), reused=reused)


def _open_readers(
    job: AnsweringJob, sources: dict[str, Source], prompt: str | None, keeps_answers: bool
) -> dict[str, Reader]:
    """Return readers for rows that need no answer, or for the images of a folder."""
    prompted = {name: source.with_prompt(prompt) for name, source in sources.items()}
    return folder_readers(sources, prompt, job.limit, keeps_answers) or source_readers(
        prompted, cache_folder(job.cache_dir), Answers.TO_GENERATE, job.limit
    )


def _claim_output(output: Path, held_locks: ExitStack) -> None:
    refuse_foreign_output(output)
    problem = f"another job is answering into {output.name}. Wait for it"
    held_locks.enter_context(lock_folder(log_folder_of(output), problem, other_way="name another --output"))


@contextmanager
def _watching(questions: Questions, distributed: DistributedContext) -> Iterator[Callable[[RankResult[Any]], None]]:
    """Yield a function that shows the progress, judged by rank 0's share, and stops a job whose rows keep failing."""
    with progress("Answering", len(questions), visible=distributed.is_main) as report:
        failures_checked = 0

        def watch(result: RankResult[Any]) -> None:
            nonlocal failures_checked
            done = (len(result.answers) + len(result.failed)) * distributed.world_size
            report(min(done, len(questions)))
            if len(result.failed) > failures_checked:
                failures_checked = len(result.failed)
                questions.refuse_if_too_many(result.failed)

        yield watch
