"""A job trains a config's stages in turn, each from the model that the one before it saved. `stage.py` is next."""

import gc
import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from internvl_train.config import Config, ModelConfig, Stage
from internvl_train.distributed.context import DistributedContext, join_ranks
from internvl_train.distributed.devices import resolve_precision
from internvl_train.errors import Stopped, UserError
from internvl_train.io.locks import lock_folder
from internvl_train.model.blueprint import Blueprint, read_blueprint
from internvl_train.train.answer_scores import metrics_of
from internvl_train.train.defaults import settle_defaults
from internvl_train.train.guards import Guards
from internvl_train.train.guards.failures import FailureReporter
from internvl_train.train.guards.stalls import StallWatch
from internvl_train.train.guards.stopping import STOP_FILE, StopRequests
from internvl_train.train.planning import measure_data, measure_sources, refuse_overlong_sources
from internvl_train.train.recorder import OnStep
from internvl_train.train.run_folder import check_finished_run, is_finished, open_run
from internvl_train.train.stage import StageTrainer
from internvl_train.train.trackers import prepare_trackers


def train(stages: Sequence[Stage], on_step: OnStep | None = None, owns_process: bool = False) -> None:
    """Train each stage in turn. Raise `Stopped` if the run is asked to stop. `api.train` explains the arguments."""
    # `accelerate launch` may set it, and transformers would then give all ranks but one blank weights.
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    prepare_trackers(stages)
    for stage in stages:
        metrics_of(stage)  # A wrong name should not wait for the data to be indexed.
    with join_ranks() as distributed:
        failures = FailureReporter(distributed, owns_process)
        with failures.watching():
            stop_requests = StopRequests(distributed, owns_process)
            finished = distributed.on_main(lambda: [is_finished(stage.config) for stage in stages])
            unfinished = [stage for stage, is_done in zip(stages, finished, strict=True) if not is_done]
            for stage in unfinished:
                distributed.on_main(partial(stage.config.engine.packs_at_once, distributed.world_size))
            # A fault in the last stage's data should not wait for the first stage to finish.
            for stage in unfinished[1:]:
                _check_data(stage, distributed)
            for stage, is_done in zip(stages, finished, strict=True):
                if is_done:
                    _check_finished_stage(stage, distributed, compares_data=not unfinished)
                    continue
                is_last_stage = stage is stages[-1]
                with _freeing_the_model():
                    _train_stage(stage, distributed, stop_requests, failures, on_step, is_last_stage)


@contextmanager
def _freeing_the_model() -> Iterator[None]:
    """Wrap a stage, so that its model does not stay on the GPU beside that of the next stage or the next call."""
    try:
        yield
    except (Stopped, UserError) as error:
        # A notebook keeps its last error, and with it the variables of every frame. These two need no debugger.
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise
    finally:
        gc.collect()  # Engines and hooks form cycles.


def _check_data(stage: Stage, distributed: DistributedContext) -> None:
    """Index and check the sources of a stage whose starting model does not exist yet."""
    blueprint = _read_blueprint_main_first(stage.planning_model, stage.planning_teacher, distributed)
    blueprint = blueprint.as_trained_on(stage.config.data)
    sources, _ = measure_data(stage.config, blueprint, distributed)
    distributed.on_main(partial(refuse_overlong_sources, sources, stage.config, blueprint))


def _check_finished_stage(stage: Stage, distributed: DistributedContext, compares_data: bool) -> None:
    """Say that the stage is finished, unless it had other settings. It needs none of its data.

    Someone who starts a whole finished run again may have changed its data, so that is compared if it can be read.
    """
    blueprint = _read_blueprint_main_first(stage.config.model, stage.config.train.teacher, distributed)
    blueprint = blueprint.as_trained_on(stage.config.data)
    stage = settle_defaults(stage, blueprint, distributed)
    sources = []
    if compares_data:
        with suppress(UserError):
            sources = measure_sources(stage.config, blueprint, distributed)
    distributed.on_main(partial(check_finished_run, stage, blueprint, sources))
    distributed.print_on_main(f"{stage.name}: already finished. The model is in {stage.config.result_folder}")
    if compares_data and not sources:
        distributed.print_on_main("  Its data cannot be read now, and was not compared with what it trained on.")


def _read_blueprint_main_first(model: ModelConfig, teacher: str | None, distributed: DistributedContext) -> Blueprint:
    """Read the blueprint on rank 0 before the others, so that one rank downloads, and a refusal comes once."""
    if distributed.world_size > 1:
        distributed.on_main(lambda: read_blueprint(model, teacher).tile_size)
    return read_blueprint(model, teacher)


def _train_stage(
    stage: Stage,
    distributed: DistributedContext,
    stop_requests: StopRequests,
    failures: FailureReporter,
    on_step: OnStep | None,
    is_last_stage: bool,
) -> None:
    """Index the stage's data, lock and open its folder, and train it."""
    folder = stage.config.output_dir
    blueprint = _read_blueprint_main_first(stage.config.model, stage.config.train.teacher, distributed)
    blueprint = blueprint.as_trained_on(stage.config.data)
    sources, validation_sources = measure_data(stage.config, blueprint, distributed)
    by_motion = [source for source in sources if source.frame_limits.by_motion]
    video_sources = distributed.on_main(lambda: [source.name for source in by_motion if source.entries["videos"].any()])
    blueprint = blueprint.as_trained_on(stage.config.data, video_sources)
    distributed.on_main(blueprint.weights_fingerprint)  # This downloads the weights, on which a default depends.
    distributed.on_main(blueprint.teacher_fingerprint)
    stage = settle_defaults(stage, blueprint, distributed)
    precision = resolve_precision(stage.config.engine.precision, distributed.device)
    with ExitStack() as held_locks:
        if distributed.on_main(partial(_lock_and_see_if_finished, stage.config, held_locks)):
            _check_finished_stage(stage, distributed, compares_data=True)
            return
        run = distributed.on_main(partial(open_run, stage, blueprint, sources, precision))
        _check_nodes_agree(folder, blueprint, distributed)
        guards = Guards(stop_requests, StallWatch(run.config.train.stall_limit, distributed.rank, failures), failures)
        trainer = StageTrainer(stage, run, blueprint, sources, validation_sources, distributed, guards, on_step)
        trainer.train(is_last_stage)


def _lock_and_see_if_finished(config: Config, held_locks: ExitStack) -> bool:
    """Take the folder's lock, and return whether the job that held it has finished the stage."""
    folder = config.output_dir
    if_taken = f"another job is training there. Wait for it, stop it by creating {folder / STOP_FILE}"
    held_locks.enter_context(lock_folder(folder, if_taken))
    return is_finished(config)


def _check_nodes_agree(folder: Path, blueprint: Blueprint, distributed: DistributedContext) -> None:
    """Refuse nodes that do not see the same output folder, or the same starting weights."""
    if not all(distributed.gather((folder / "plan").is_dir())):
        raise UserError(f"output_dir: not every node sees {folder}. Use a folder that all of them share.")
    # Each rank reads its own share of the weights.
    fingerprints = set(distributed.gather((blueprint.weights_fingerprint(), blueprint.teacher_fingerprint())))
    if len(fingerprints) > 1:
        raise UserError("model: the nodes have different weights under that name. Copy the same files to all.")
