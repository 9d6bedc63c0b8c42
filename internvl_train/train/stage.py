"""One stage, from its open folder to its saved model."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

import torch

from internvl_train.config import Stage
from internvl_train.config.recipe import Optimization, Trained
from internvl_train.data.fitted import FittedSource
from internvl_train.data.plan import Plan
from internvl_train.data.skipped import SKIPPED
from internvl_train.devices import reusing_freed_memory
from internvl_train.errors import Stopped
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.loading import map_model
from internvl_train.model.packed import PackedModel
from internvl_train.model.saving import Shapes, stored_shapes
from internvl_train.model.sizes import Sizes
from internvl_train.train.branching import open_origin
from internvl_train.train.building import build_model
from internvl_train.train.checkpoints.reading import Checkpoint, load_checkpoint, newest_checkpoint
from internvl_train.train.checkpoints.writing import CheckpointWriter
from internvl_train.train.engines import Engine, Layout, build_engine
from internvl_train.train.engines.choice import choose_layout, survey
from internvl_train.train.feed import Feed, Guards
from internvl_train.train.footprint import Footprint
from internvl_train.train.guards.failures import Failures
from internvl_train.train.guards.memory import advising, try_pack
from internvl_train.train.guards.stalls import StallWatch
from internvl_train.train.guards.stopping import StopRequests
from internvl_train.train.logs import SkipLog, start_logs
from internvl_train.train.loop import Loop
from internvl_train.train.peak_rate import peak_rate
from internvl_train.train.planning import cost_of, pack_reader, remarks
from internvl_train.train.reporting import recording
from internvl_train.train.result import Result
from internvl_train.train.run_folder import Run
from internvl_train.train.validation import Validation
from internvl_train.train.world import World
from internvl_train.wording import counted


@dataclass
class StageTrainer:
    stage: Stage
    run: Run
    blueprint: Blueprint
    sources: list[FittedSource]
    held_out: list[FittedSource]
    dtype: torch.dtype
    world: World

    @cached_property
    def _plan(self) -> Plan:
        return Plan(self.run.folder / "plan")

    def train(self, stops: StopRequests, failures: Failures, is_last: bool) -> None:
        run, plan, world = self.run, self._plan, self.world
        guards = Guards(stops, StallWatch(run.config.train.stall_limit, world.rank, failures))
        with guards.stalls.watching(), ExitStack() as stack:
            start = own = newest_checkpoint(run.folder, world)
            if not own and run.config.branch.checkpoint:
                start = open_origin(run.config.branch, run.identity, plan, world)
            done, updates = (start.manifest.step, start.manifest.updates) if start else (0, 0)
            # Before the model: a forked worker keeps its own copy of all the memory that is rewritten after it starts.
            reader = pack_reader(plan, self.sources, run.config, self.blueprint)
            feed = stack.enter_context(
                closing(Feed(reader, run.steps_after(done, plan.steps), world, guards, "step {:,}"))
            )

            vlm = map_model(self.blueprint, run.config.seed)
            footprint = self._choose(Sizes.of(vlm.config))
            plain_shapes = stored_shapes(vlm)  # Before any adapters are added.
            model = build_model(vlm, self.blueprint.preprocessing, footprint, world.device)
            shapes, layout = stored_shapes(vlm), footprint.layout
            self._announce(footprint)
            if start:
                world.say(f"  Resuming after step {done:,}." if own else f"  Branching from {start.folder}.")
            saved = done if own else 0
            unusable = (skip for source in chain(self.sources, self.held_out) for skip in source.skipped())
            world.on_main(partial(start_logs, run.folder, saved, unusable))
            validation = Validation(run.config, self.held_out, self.blueprint, world) if self.held_out else None
            engine = self._start_engine(model, layout, shapes, start, guards.stalls)

            writer = stack.enter_context(CheckpointWriter(run, shapes, engine, layout.offload, world))
            skip_log = SkipLog(run.folder, self.sources, plan)
            stack.enter_context(stops.listening([run.folder, self.stage.run_dir]))
            cost, rate = cost_of(run.config, self.blueprint), sum(world.gather(peak_rate(world.device, self.dtype)))
            parts = run, model, engine, feed, validation, writer, skip_log, guards, world
            if world.device.type == "cpu" and layout.backend == "ddp":
                stack.enter_context(reusing_freed_memory())
            with advising("while training", run.config, layout, started=True):
                self._loop(Loop(*parts, cost, rate, done, updates, saved))
            guards.stalls.note(lambda: "saving the model.", patient=True)
            result = Result(run.config, self.blueprint, plan, vlm, engine, self.dtype, world)
            result.save(plain_shapes, shapes)
            world.say(f"{self.stage.name}: saved {run.folder / 'model'}")
            engine.close()  # Not after a failure, as it may wait for a device that waits for other ranks.
            self._stop_if_asked(stops, is_last)

    def _choose(self, sizes: Sizes) -> Footprint:
        config, hardware = self.run.config, survey(self.world)
        trained = sizes.count_trained(Trained.of(config))
        layout = choose_layout(self.stage.config, self.dtype, sizes.count(), trained, hardware)
        return Footprint(config, sizes, self._plan.largest(config.data), layout, hardware)

    def _announce(self, footprint: Footprint) -> None:
        run, plan, world, layout = self.run, self._plan, self.world, footprint.layout
        parameters, trained = footprint.sizes.count(), footprint.sizes.count_trained(footprint.trained)
        recomputed = footprint.recomputed()
        needed, memory = footprint.total(recomputed) / 2**30, footprint.hardware.bytes_per_rank / 2**30
        lines = [
            f"{self.stage.name}: training {footprint.trained} ({trained / 1e6:,.1f}M "
            f"of {parameters / 1e6:,.1f}M parameters) on {world.size} x {world.device.type} with {layout}",
            f"{counted(plan.steps, 'step')}, {counted(plan.packs, 'pack')}, {counted(len(plan.entries), 'sample')}",
            f"Recomputing {footprint.describe(recomputed)}, a rank should need {needed:,.1f} of its {memory:,.1f} GiB.",
        ]
        if run.config.engine.compile and not footprint.is_fused:
            lines.append("engine.compile has no effect under ZeRO-3. FSDP2 shards as much, and compiles.")
        if skipped := sum(source.counts["skipped"] for source in chain(self.sources, self.held_out)):
            lines.append(f"Unusable rows: {skipped:,}, listed in {run.folder / SKIPPED}")
        world.say("\n  ".join(lines + remarks(self.stage.config, plan, world.size)))

    def _start_engine(
        self, model: PackedModel, layout: Layout, shapes: Shapes, start: Checkpoint | None, stalls: StallWatch
    ) -> Engine:
        config, plan, world = self.run.config, self._plan, self.world
        advice = partial(advising, config=config, layout=layout, started=start is not None)
        stalls.note(lambda: "reading the weights.", patient=True)
        with advice("while loading the model"):
            decay = Optimization.of(config.train).weight_decay
            engine = build_engine(layout, model, world, decay, config.train.max_grad_norm)
        world.wait_for_all()  # Some nodes read more slowly than others, which is no stall.

        entries = plan.pack_entries(*plan.place_of(self.run.heaviest_pack))
        size = f"{counted(entries['tokens'].sum(), 'token')} and {counted(entries['tiles'].sum(), 'tile')}"
        world.say(f"  Trying the heaviest pack: {size}.")
        stalls.note(lambda: "trying the heaviest pack.")
        with advice(f"on the heaviest pack, of {size}"):
            try_pack(engine, entries, self.blueprint, accumulates=plan.packs_per_step > world.size)

        stalls.note(lambda: "reading the checkpoint.", patient=True)
        if start:
            load_checkpoint(start, shapes, engine)
        world.wait_for_all()
        return engine

    def _loop(self, loop: Loop) -> None:
        try:
            with recording(self.run, self.stage.name, loop.updated, self._plan.steps, self.world) as recorder:
                loop.train(recorder)
        except Stopped as reason:
            saved = f"step {loop.saved:,} is saved" if loop.saved else "no step was done"
            self.world.say(f"{self.stage.name}: stopped by {reason}; {saved}. The same command goes on.")
            raise

    def _stop_if_asked(self, stops: StopRequests, is_last: bool) -> None:
        """A request that came too late for this stage holds for the next."""
        try:
            stops.check(at_once=True)
        except Stopped as reason:
            if not is_last:
                self.world.say(f"Stopped by {reason} before the next stage. The same command goes on.")
                raise
