"""Runs a config's stages, each from the model that the one before it saved."""

import gc
import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from internvl_train.config import ModelConfig, Stage
from internvl_train.distributed.context import DistributedContext, join_ranks
from internvl_train.distributed.devices import resolve_precision
from internvl_train.errors import UserError
from internvl_train.io.locks import lock_folder
from internvl_train.model.blueprint import Blueprint, read_blueprint
from internvl_train.train.guards.failures import Failures
from internvl_train.train.guards.stopping import StopRequests
from internvl_train.train.planning import measure_sources, measure_validation
from internvl_train.train.reporting import OnStep
from internvl_train.train.run_folder import is_finished, open_run
from internvl_train.train.stage import StageTrainer
from internvl_train.train.trackers import prepare_trackers


def train(stages: Sequence[Stage], on_step: OnStep | None = None, owns_process: bool = False) -> None:
    """Train each stage in turn. Raise `Stopped` if the run is asked to stop. `api.train` explains the arguments."""
    # `accelerate launch` may set it, and transformers would then give all ranks but one blank weights.
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    prepare_trackers(stages)
    with join_ranks() as distributed, (failures := Failures(distributed, owns_process)).shared():
        stops = StopRequests(distributed, owns_process)
        # A fault in the last stage's data should not wait for the first stage to finish.
        for stage in stages[1:]:
            blueprint = _describe(stage.stand_in, distributed)
            measure_sources(stage.config, blueprint, distributed)
            measure_validation(stage.config, blueprint, distributed)
        for stage in stages:
            _train_stage(stage, distributed, stops, failures, on_step, is_last=stage is stages[-1])
            # Engines and hooks form cycles, which would keep this stage's model on the GPU beside the next one's.
            gc.collect()


def _describe(model: ModelConfig, distributed: DistributedContext) -> Blueprint:
    """Rank 0 goes first, so that one rank downloads, and a refusal comes once."""
    if distributed.world_size > 1:
        distributed.on_main(lambda: read_blueprint(model).tile_size)
    return read_blueprint(model)


def _train_stage(
    stage: Stage,
    distributed: DistributedContext,
    stops: StopRequests,
    failures: Failures,
    on_step: OnStep | None,
    is_last: bool,
) -> None:
    folder, blueprint = stage.config.output_dir, _describe(stage.config.model, distributed)
    sources = measure_sources(stage.config, blueprint, distributed)
    held_out = measure_validation(stage.config, blueprint, distributed)
    precision = resolve_precision(stage.config.engine.precision, distributed.device)
    with ExitStack() as lock:
        taken = f"another job is training there. Wait for it, stop it by creating {folder / 'STOP'}"
        distributed.on_main(lambda: is_finished(folder) or lock.enter_context(lock_folder(folder, taken)))
        run = distributed.on_main(partial(open_run, stage, blueprint, sources, precision))
        if run is None:
            distributed.print_on_main(f"{stage.name}: already finished. The model is in {folder / 'model'}")
            return
        if not all(distributed.gather((folder / "plan").is_dir())):
            raise UserError(f"output_dir: not every node sees {folder}. Use a folder that all of them share.")
        if len(set(distributed.gather(blueprint.weights_fingerprint()))) > 1:  # Each rank reads its own share of them.
            raise UserError("model: the nodes have different weights under that name. Copy the same files to all.")
        StageTrainer(stage, run, blueprint, sources, held_out, distributed, on_step).train(stops, failures, is_last)
