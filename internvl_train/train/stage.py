"""One stage, from its open folder to its saved model."""

from collections import deque
from contextlib import closing
from functools import partial
from itertools import chain

import numpy as np
import torch

from internvl_train.config import Config, Stage
from internvl_train.config.recipe import TRAINED_PARTS, Optimization
from internvl_train.data.fitted import FittedSource
from internvl_train.data.plan import Plan
from internvl_train.data.skipped import SKIPPED
from internvl_train.errors import Stopped
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.loading import map_model
from internvl_train.model.packed import PackedModel
from internvl_train.model.saving import save_model, stored_shapes
from internvl_train.model.trainable import add_drop_path, checkpoint_activations, train_only
from internvl_train.train.branching import open_origin
from internvl_train.train.checkpoints.reading import Checkpoint, load_checkpoint, newest_checkpoint
from internvl_train.train.checkpoints.writing import CheckpointWriter
from internvl_train.train.engines import Engine, build_engine
from internvl_train.train.engines.choice import choose_layout, survey
from internvl_train.train.feed import Guards
from internvl_train.train.guards.failures import Failures
from internvl_train.train.guards.memory import advising, try_pack
from internvl_train.train.guards.stalls import StallWatch
from internvl_train.train.guards.stopping import StopRequests
from internvl_train.train.logs import SkipLog, start_logs
from internvl_train.train.loop import Loop
from internvl_train.train.optimizer import trained_parameters
from internvl_train.train.planning import pack_reader, remarks
from internvl_train.train.reporting import recording
from internvl_train.train.run_folder import Run
from internvl_train.train.validation import Validation
from internvl_train.train.world import World
from internvl_train.wording import counted


def build_model(config: Config, blueprint: Blueprint, dtype: torch.dtype, device: torch.device) -> PackedModel:
    """Still mapped from its files, for an engine to take over."""
    model = PackedModel(map_model(blueprint, config.seed), blueprint.preprocessing)
    train_only(model.vlm, TRAINED_PARTS[config.train.stage])
    model.check_isolation(device, dtype)
    add_drop_path(model.vlm, config.train.drop_path or 0)
    recompute = config.engine.activation_checkpointing
    if recompute is True or (recompute == "auto" and device.type == "cuda"):
        checkpoint_activations(model.vlm)
    return model


class StageTrainer:
    def __init__(
        self,
        stage: Stage,
        run: Run,
        blueprint: Blueprint,
        sources: list[FittedSource],
        held_out: list[FittedSource],
        dtype: torch.dtype,
        world: World,
    ) -> None:
        self._stage, self._run, self._blueprint, self._world = stage, run, blueprint, world
        self._sources, self._held_out, self._plan = sources, held_out, Plan(run.folder / "plan")
        self._model = build_model(run.config, blueprint, dtype, world.device)
        self._shapes = stored_shapes(self._model.vlm)
        parameters = self._model.vlm.num_parameters()
        trained = sum(parameter.numel() for parameter in trained_parameters(self._model).values())
        self._layout = choose_layout(stage.config, dtype, parameters, trained, survey(world))
        world.say(self._opening(parameters, trained))

    def train(self, stops: StopRequests, failures: Failures, is_last: bool) -> None:
        run, world, name = self._run, self._world, self._stage.name
        guards = Guards(stops, StallWatch(run.config.train.stall_limit, world.rank, failures))
        with guards.stalls.watching():
            loop = self._prepare(guards)
            with (
                closing(loop.checkpoints),
                stops.listening([run.folder, self._stage.run_dir]),
                advising("while training", run.config, self._layout, started=True),
            ):
                try:
                    with recording(run, name, loop.updated, self._plan.steps, world) as recorder:
                        loop.train(recorder)
                except Stopped as reason:
                    saved = f"step {loop.saved:,} is saved" if loop.saved else "no step was done"
                    world.say(f"{name}: stopped by {reason}; {saved}. The same command goes on.")
                    raise
                guards.stalls.note(lambda: "saving the model.", patient=True)
                self._save_model(loop.engine)
                world.say(f"{name}: saved {run.folder / 'model'}")
                self._stop_if_asked(stops, is_last)
        loop.engine.close()

    def _stop_if_asked(self, stops: StopRequests, is_last: bool) -> None:
        """A request that came too late for this stage holds for the next."""
        try:
            stops.check(at_once=True)
        except Stopped as reason:
            if not is_last:
                self._world.say(f"Stopped by {reason} before the next stage. The same command goes on.")
                raise

    def _prepare(self, guards: Guards) -> Loop:
        run, plan, world = self._run, self._plan, self._world
        start = own = newest_checkpoint(run.folder, world)
        if not own and run.config.branch.checkpoint:
            start = open_origin(run.config.branch, run.identity, plan, world)
        step, updates = (start.manifest.step, start.manifest.updates) if start else (0, 0)
        if start:
            world.say(f"  Resuming after step {step:,}." if own else f"  Branching from {start.folder}.")
        unusable = (skip for source in chain(self._sources, self._held_out) for skip in source.skipped())
        world.on_main(partial(start_logs, run.folder, step if own else 0, unusable))

        engine = self._start_engine(start, guards.stalls)
        writer = CheckpointWriter(run, self._shapes, engine, self._layout.offload, world)
        reader = pack_reader(plan, self._sources, run.config, self._blueprint)
        validation = Validation(run.config, self._held_out, self._blueprint, world) if self._held_out else None
        skip_log = SkipLog(run.folder, self._sources, plan)
        saved = step if own else 0
        return Loop(run, self._model, engine, reader, validation, writer, skip_log, guards, world, step, updates, saved)

    def _start_engine(self, start: Checkpoint | None, stalls: StallWatch) -> Engine:
        config, plan, world = self._run.config, self._plan, self._world
        advice = partial(advising, config=config, layout=self._layout, started=start is not None)
        stalls.note(lambda: "reading the weights.", patient=True)
        with advice("while loading the model"):
            decay = Optimization.of(config.train).weight_decay
            engine = build_engine(self._layout, self._model, world, decay, config.train.max_grad_norm)
        world.wait_for_all()  # Reading a large model takes longer on some nodes than a collective may wait.

        entries = plan.pack_entries(*plan.place_of(self._run.heaviest_pack))
        size = f"{counted(entries['tokens'].sum(), 'token')} and {counted(entries['tiles'].sum(), 'tile')}"
        world.say(f"  Trying the heaviest pack: {size}.")
        stalls.note(lambda: "trying the heaviest pack.")
        with advice(f"on the heaviest pack, of {size}"):
            try_pack(engine, entries, self._blueprint, accumulates=plan.packs_per_step > world.size)

        stalls.note(lambda: "reading the checkpoint and planning the validation.", patient=True)
        if start:
            load_checkpoint(start, self._shapes, engine)
        world.wait_for_all()
        return engine

    def _save_model(self, engine: Engine) -> None:
        run, plan, tensors = self._run, self._plan, map(engine.whole, self._shapes)
        # A processor has one tile limit: that of the source that most tiles came from.
        max_tiles = run.config.data.max_tiles_of(plan.sources[np.argmax(plan.totals["tiles"])])
        if self._world.is_main:
            vlm, dtype = self._model.vlm, self._layout.dtype
            save_model(vlm, self._shapes, tensors, dtype, self._blueprint, max_tiles, run.folder / "model")
        else:
            deque(tensors, maxlen=0)  # Every rank takes part in gathering.
        self._world.wait_for_all()

    def _opening(self, parameters: int, trained: int) -> str:
        run, plan, world = self._run, self._plan, self._world
        lines = [
            f"{self._stage.name}: training {', '.join(TRAINED_PARTS[run.config.train.stage])} ({trained / 1e6:,.1f}M "
            f"of {parameters / 1e6:,.1f}M parameters) on {world.size} x {world.device.type} with {self._layout}",
            f"{counted(plan.steps, 'step')}, {counted(plan.packs, 'pack')}, {counted(len(plan.entries), 'sample')}",
        ]
        if skipped := sum(source.counts["skipped"] for source in chain(self._sources, self._held_out)):
            lines.append(f"Unusable rows: {skipped:,}, listed in {run.folder / SKIPPED}")
        return "\n  ".join(lines + remarks(self._stage.config, plan, world.size))
