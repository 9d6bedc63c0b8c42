"""One stage, from its open folder to its saved model."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import torch

from internvl_train.config import Stage
from internvl_train.config.recipe import Optimization, Trained
from internvl_train.data.fitted import FittedSource
from internvl_train.data.loader.made_up import made_up_pack
from internvl_train.data.loader.pack import PackFormat
from internvl_train.data.plan import Plan
from internvl_train.data.skipped import SKIPPED
from internvl_train.devices import compute_dtype, reusing_freed_memory
from internvl_train.errors import Stopped
from internvl_train.model.blocks.kernels import Kernels, using
from internvl_train.model.blocks.transformers_decoder import check_isolation
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.estimates.activation_memory import trace_activations
from internvl_train.model.layers import has_our_blocks
from internvl_train.model.loading import map_model
from internvl_train.model.prepare import prepare_model
from internvl_train.model.weight_map import stored_shapes
from internvl_train.train.branching import open_origin
from internvl_train.train.checkpoints.reading import Checkpoint, load_checkpoint, newest_checkpoint
from internvl_train.train.checkpoints.writing import CheckpointWriter
from internvl_train.train.engines import Engine, Objective, build_engine
from internvl_train.train.engines.choice import choose_layout, survey
from internvl_train.train.footprint import Footprint
from internvl_train.train.guards.failures import Failures
from internvl_train.train.guards.fast_path import FastPathCheck, has_native_kernels, wanted_kernels
from internvl_train.train.guards.memory import advising, full_pass, trial_passes, try_passes
from internvl_train.train.guards.stalls import StallWatch
from internvl_train.train.guards.stopping import StopRequests
from internvl_train.train.logs import SkipLog, start_logs
from internvl_train.train.loop import Loop
from internvl_train.train.objectives.supervised import SupervisedObjective
from internvl_train.train.pack_loader import Guards, PackLoader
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
    world: World

    @cached_property
    def _plan(self) -> Plan:
        return Plan(self.run.folder / "plan")

    def train(self, stops: StopRequests, failures: Failures, is_last: bool) -> None:
        run, plan, world = self.run, self._plan, self.world
        guards = Guards(stops, StallWatch(run.config.train.stall_limit, world.rank, failures))
        with guards.stalls.watching(), ExitStack() as stack:
            start = newest_checkpoint(run.folder, world)
            resumes = start is not None
            if not resumes and run.config.branch.checkpoint:
                start = open_origin(run.config.branch, run.identity, plan, world)
            done, updates = (start.manifest.step, start.manifest.updates) if start else (0, 0)
            footprint = self._footprint()
            layout = footprint.layout
            # Before the model: a forked worker keeps its own copy of all the memory that is rewritten after it starts.
            reader = pack_reader(plan, self.sources, run.config, self.blueprint)
            reader = replace(reader, splitter=footprint.splitter, world_size=world.size)
            loader = PackLoader(reader, run.steps_after(done, plan.steps), world, guards, "step {:,}")
            stack.enter_context(closing(loader))

            vlm = map_model(self.blueprint, run.config.seed)
            plain_shapes = stored_shapes(vlm)  # Before any adapters are added.
            if not has_our_blocks(vlm.config.text_config):
                check_isolation(vlm.model.language_model)
            self._announce(footprint)
            kernels = self._choose_kernels(footprint, guards.stalls)
            stack.enter_context(using(kernels))
            model = prepare_model(vlm, self.blueprint.preprocessing, run.config, kernels, footprint.recomputed_for)
            objective = SupervisedObjective(model, run.config.train.loss_average)

            if start:
                world.say(f"  Resuming after step {done:,}." if resumes else f"  Branching from {start.folder}.")
            saved = done if resumes else 0
            unusable = (skip for source in chain(self.sources, self.held_out) for skip in source.skipped())
            world.on_main(partial(start_logs, run.folder, saved, unusable))
            validation = Validation(run.config, self.held_out, self.blueprint, world) if self.held_out else None
            engine = self._start_engine(objective, footprint, reader.form, start, guards.stalls)

            writer = stack.enter_context(CheckpointWriter(run, model.weights.shapes, engine, layout.offload, world))
            stack.enter_context(stops.listening([run.folder, self.stage.run_dir]))
            loop = Loop(
                run=run,
                objective=objective,
                engine=engine,
                loader=loader,
                validation=validation,
                checkpoints=writer,
                skip_log=SkipLog(run.folder, self.sources, plan),
                guards=guards,
                world=world,
                cost=cost_of(run.config, self.blueprint, run.config.train.drop_path or 0),
                peak_rate=sum(world.gather(peak_rate(world.device, layout.dtype))),
                updated=done,
                updates=updates,
                saved=saved,
            )
            if world.device.type == "cpu" and layout.backend == "ddp":
                stack.enter_context(reusing_freed_memory())
            with advising("while training", run.config, layout, started=True):
                self._loop(loop)
            guards.stalls.note(lambda: "saving the model.", patient=True)
            Result(run.config, self.blueprint, plan, vlm, model.weights, engine, layout.dtype, world).save(plain_shapes)
            world.say(f"{self.stage.name}: saved {run.folder / 'model'}")
            engine.close()  # Not after a failure, as it may wait for a device that waits for other ranks.
            self._stop_if_asked(stops, is_last)

    def _footprint(self) -> Footprint:
        config, device, sizes = self.run.config, self.world.device, self.blueprint.sizes
        hardware = survey(self.world)
        dtype = compute_dtype(config.engine.precision, device)
        trained = sizes.count_trained(Trained.of(config))
        layout = choose_layout(self.stage.config, dtype, sizes.count(), trained, hardware)
        pack = self._plan.largest(config.data)
        # All ranks must split alike, also where their GPUs differ.
        native = all(self.world.gather(has_native_kernels(device, dtype)))
        activations = trace_activations(self.blueprint.config, config, pack, dtype, native)
        return Footprint(config, sizes, activations, pack, self._plan.largest_sample(config.data), layout, hardware)

    def _announce(self, footprint: Footprint) -> None:
        run, plan, world, layout = self.run, self._plan, self.world, footprint.layout
        parameters, trained = footprint.sizes.count(), footprint.sizes.count_trained(footprint.trained)
        needed, memory = footprint.total / 2**30, footprint.hardware.bytes_per_rank / 2**30
        lines = [
            f"{self.stage.name}: training {footprint.trained} ({trained / 1e6:,.1f}M "
            f"of {parameters / 1e6:,.1f}M parameters) on {world.size} x {world.device.type} with {layout}",
            f"{counted(plan.steps, 'step')}, {counted(plan.packs, 'pack')}, {counted(len(plan.entries), 'sample')}",
            f"A full pack runs {footprint.summary()}. A rank should need {needed:,.1f} of its {memory:,.1f} GiB.",
        ]
        if run.config.engine.compile is True and layout.zero_stage == 3:
            lines.append("engine.compile has no effect under ZeRO-3. FSDP2 shards as much, and compiles.")
        if run.config.engine.precision == "fp8":
            emulated = "" if world.device.type == "cuda" else ", which a CPU emulates, more slowly than bf16"
            lines.append(f"The large products run in FP8{emulated}.")
            if layout.shards_weights and parameters > trained:
                lines.append("Frozen weights are sharded in bf16, so they are quantized each time they are gathered.")
        if skipped := sum(source.counts["skipped"] for source in chain(self.sources, self.held_out)):
            lines.append(f"Unusable rows: {skipped:,}, listed in {run.folder / SKIPPED}")
        world.say("\n  ".join(lines + remarks(self.stage.config, self.blueprint, plan, world.size)))

    def _choose_kernels(self, footprint: Footprint, stalls: StallWatch) -> Kernels:
        config, layout, world = self.run.config, footprint.layout, self.world
        wanted = wanted_kernels(config.engine, layout, world.device)
        if wanted.compiled:
            world.say("  Compiling the blocks, and checking them against the plain ones.")
        stalls.note(lambda: "compiling and checking the fast path.", patient=True)
        with advising("while checking the fast path", config, layout, started=False):
            check = FastPathCheck(self.blueprint.config, config, layout, full_pass(footprint), world.device)
            kernels = check.choose(wanted, world)
        torch.cuda.empty_cache()  # NCCL allocates outside torch's cache.
        return kernels

    def _start_engine(
        self, objective: Objective, footprint: Footprint, form: PackFormat, start: Checkpoint | None, stalls: StallWatch
    ) -> Engine:
        config, plan, world, layout = self.run.config, self._plan, self.world, footprint.layout
        advice = partial(advising, config=config, layout=layout, started=start is not None)
        stalls.note(lambda: "reading the weights.", patient=True)
        with advice("while loading the model"):
            decay = Optimization.of(config.train).weight_decay
            engine = build_engine(layout, objective, world, decay, config.train.max_grad_norm)
        world.wait_for_all()  # Some nodes read more slowly than others, which is no stall.

        entries = plan.pack_entries(*plan.place_of(self.run.heaviest_pack))
        size = f"{counted(entries['tokens'].sum(), 'token')} and {counted(entries['tiles'].sum(), 'tile')}"
        world.say(f"  Trying the heaviest pack: {size}.")
        stalls.note(lambda: "trying the heaviest pack.")
        made_up = partial(made_up_pack, form=form, vocabulary=footprint.sizes.vocabulary)
        with advice(f"on the heaviest pack, of {size}"):
            passes = [made_up(sizes).to(world.device) for sizes in trial_passes(entries, footprint)]
            # DDP's gradient sums exist from the start.
            accumulates = layout.backend != "ddp" and (plan.packs_per_step > world.size or len(passes) > 1)
            try_passes(engine, passes, made_up([]).to(world.device) if accumulates else None)

        stalls.note(lambda: "reading the checkpoint.", patient=True)
        if start:
            load_checkpoint(start, objective.model.weights.shapes, engine)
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
