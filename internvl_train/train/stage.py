"""One stage, from its open folder to its saved model."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import torch

from internvl_train.config import Stage
from internvl_train.config.recipe import Optimization, TrainedParts
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.loader.pack import PackFormat
from internvl_train.data.loader.random_packs import random_pack
from internvl_train.data.plan.plan import Plan
from internvl_train.data.sources.skipped import SKIPPED
from internvl_train.distributed.context import DistributedContext
from internvl_train.distributed.devices import compute_dtype, reusing_freed_memory
from internvl_train.errors import Stopped
from internvl_train.model.blocks.kernels import Kernels, using_kernels
from internvl_train.model.blocks.transformers_decoder import check_isolation
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.estimates.activation_memory import trace_activations
from internvl_train.model.formats.loading import map_model
from internvl_train.model.layers import has_our_blocks
from internvl_train.model.prepare import prepare_model
from internvl_train.model.weight_map import stored_shapes
from internvl_train.train.branching import open_origin
from internvl_train.train.checkpoints.reading import Checkpoint, load_checkpoint, newest_checkpoint
from internvl_train.train.checkpoints.writing import CheckpointWriter
from internvl_train.train.engines import Engine, Objective, build_engine
from internvl_train.train.engines.choice import choose_layout, detect_hardware
from internvl_train.train.final_model import FinalModel
from internvl_train.train.guards.failures import Failures
from internvl_train.train.guards.fast_path import FastPathCheck, has_native_kernels, wanted_kernels
from internvl_train.train.guards.memory import advising, full_pass, trial_passes, try_passes
from internvl_train.train.guards.stalls import StallWatch
from internvl_train.train.guards.stopping import StopRequests
from internvl_train.train.logs import SkipLog, start_logs
from internvl_train.train.loop import Loop
from internvl_train.train.memory_plan import MemoryPlan
from internvl_train.train.objectives.supervised import SupervisedObjective
from internvl_train.train.pack_loader import Guards, PackLoader
from internvl_train.train.peak_rate import peak_rate
from internvl_train.train.planning import cost_of, pack_reader, remarks
from internvl_train.train.reporting import OnStep, recording
from internvl_train.train.run_folder import Run
from internvl_train.train.validation import Validation
from internvl_train.wording import counted


@dataclass
class StageTrainer:
    stage: Stage
    run: Run
    blueprint: Blueprint
    sources: list[EntryTable]
    held_out: list[EntryTable]
    distributed: DistributedContext
    on_step: OnStep | None

    @cached_property
    def _plan(self) -> Plan:
        return Plan(self.run.folder / "plan")

    def train(self, stops: StopRequests, failures: Failures, is_last: bool) -> None:
        run, plan, distributed = self.run, self._plan, self.distributed
        guards = Guards(stops, StallWatch(run.config.train.stall_limit, distributed.rank, failures))
        with guards.stalls.watching(), ExitStack() as stack:
            start = newest_checkpoint(run.folder, distributed)
            resumes = start is not None
            if not resumes and run.config.branch.checkpoint:
                start = open_origin(run.config.branch, run.identity, plan, distributed)
            done, updates = (start.manifest.step, start.manifest.updates) if start else (0, 0)
            memory_plan = self._memory_plan()
            layout = memory_plan.layout
            # Before the model: a forked worker keeps its own copy of all the memory that is rewritten after it starts.
            reader = pack_reader(plan, self.sources, run.config, self.blueprint)
            reader = replace(reader, splitter=memory_plan.splitter, world_size=distributed.world_size)
            loader = PackLoader(reader, run.steps_after(done, plan.steps), distributed, guards, "step {:,}")
            stack.enter_context(closing(loader))

            vlm = map_model(self.blueprint, run.config.seed)
            plain_shapes = stored_shapes(vlm)  # Before any adapters are added.
            if not has_our_blocks(vlm.config.text_config):
                check_isolation(vlm.model.language_model)
            self._announce(memory_plan)
            kernels = self._choose_kernels(memory_plan, guards.stalls)
            stack.enter_context(using_kernels(kernels))
            model = prepare_model(vlm, self.blueprint.preprocessing, run.config, kernels, memory_plan.recomputed_for)
            objective = SupervisedObjective(model, run.config.train.loss_average)

            if start:
                distributed.print_on_main(
                    f"  Resuming after step {done:,}." if resumes else f"  Branching from {start.folder}."
                )
            saved = done if resumes else 0
            unusable = (skip for source in chain(self.sources, self.held_out) for skip in source.skipped())
            distributed.on_main(partial(start_logs, run.folder, saved, unusable))
            validation = Validation(run.config, self.held_out, self.blueprint, distributed) if self.held_out else None
            engine = self._start_engine(objective, memory_plan, reader.pack_format, start, guards.stalls)

            writer = stack.enter_context(
                CheckpointWriter(run, model.weights.shapes, engine, layout.offload, distributed)
            )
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
                distributed=distributed,
                cost=cost_of(run.config, self.blueprint, run.config.train.drop_path or 0),
                peak_rate=sum(distributed.gather(peak_rate(distributed.device, layout.dtype))),
                updated=done,
                updates=updates,
                saved=saved,
            )
            if distributed.device.type == "cpu" and layout.backend == "ddp":
                stack.enter_context(reusing_freed_memory())
            with advising("while training", run.config, layout, started=True):
                self._loop(loop)
            guards.stalls.note(lambda: "saving the model.", patient=True)
            FinalModel(run.config, self.blueprint, plan, vlm, model.weights, engine, layout.dtype, distributed).save(
                plain_shapes
            )
            distributed.print_on_main(f"{self.stage.name}: saved {run.folder / 'model'}")
            engine.close()  # Not after a failure, as it may wait for a device that waits for other ranks.
            self._stop_if_asked(stops, is_last)

    def _memory_plan(self) -> MemoryPlan:
        config, device, sizes = self.run.config, self.distributed.device, self.blueprint.sizes
        hardware = detect_hardware(self.distributed)
        dtype = compute_dtype(config.engine.precision, device)
        trained = sizes.count_trained(TrainedParts.of(config))
        layout = choose_layout(self.stage.config, dtype, sizes.count(), trained, hardware)
        pack = self._plan.largest(config.data)
        # All ranks must split alike, also where their GPUs differ.
        native = all(self.distributed.gather(has_native_kernels(device, dtype)))
        activations = trace_activations(self.blueprint.config, config, pack, dtype, native)
        return MemoryPlan(config, sizes, activations, pack, self._plan.largest_sample(config.data), layout, hardware)

    def _announce(self, memory_plan: MemoryPlan) -> None:
        run, plan, distributed, layout = self.run, self._plan, self.distributed, memory_plan.layout
        parameters, trained = memory_plan.sizes.count(), memory_plan.sizes.count_trained(memory_plan.trained)
        needed, memory = memory_plan.total / 2**30, memory_plan.hardware.bytes_per_rank / 2**30
        lines = [
            f"{self.stage.name}: training {memory_plan.trained} ({trained / 1e6:,.1f}M "
            f"of {parameters / 1e6:,.1f}M parameters) "
            f"on {distributed.world_size} x {distributed.device.type} with {layout}",
            f"{counted(plan.steps, 'step')}, {counted(plan.packs, 'pack')}, {counted(len(plan.entries), 'sample')}",
            f"A full pack runs {memory_plan.summary()}. A rank should need {needed:,.1f} of its {memory:,.1f} GiB.",
        ]
        if run.config.engine.compile is True and layout.zero_stage == 3:
            lines.append("engine.compile has no effect under ZeRO-3. FSDP2 shards as much, and compiles.")
        if run.config.engine.precision == "fp8":
            emulated = "" if distributed.device.type == "cuda" else ", which a CPU emulates, more slowly than bf16"
            lines.append(f"The large products run in FP8{emulated}.")
            if layout.shards_weights and parameters > trained:
                lines.append("Frozen weights are sharded in bf16, so they are quantized each time they are gathered.")
        if skipped := sum(source.counts["skipped"] for source in chain(self.sources, self.held_out)):
            lines.append(f"Unusable rows: {skipped:,}, listed in {run.folder / SKIPPED}")
        distributed.print_on_main(
            "\n  ".join(lines + remarks(self.stage.config, self.blueprint, plan, distributed.world_size))
        )

    def _choose_kernels(self, memory_plan: MemoryPlan, stalls: StallWatch) -> Kernels:
        config, layout, distributed = self.run.config, memory_plan.layout, self.distributed
        wanted = wanted_kernels(config.engine, layout, distributed.device)
        if wanted.compiled:
            distributed.print_on_main("  Compiling the blocks, and checking them against the plain ones.")
        stalls.note(lambda: "compiling and checking the fast path.", patient=True)
        with advising("while checking the fast path", config, layout, started=False):
            check = FastPathCheck(self.blueprint.config, config, layout, full_pass(memory_plan), distributed.device)
            kernels = check.choose(wanted, distributed)
        torch.cuda.empty_cache()  # NCCL allocates outside torch's cache.
        return kernels

    def _start_engine(
        self,
        objective: Objective,
        memory_plan: MemoryPlan,
        pack_format: PackFormat,
        start: Checkpoint | None,
        stalls: StallWatch,
    ) -> Engine:
        config, plan, distributed, layout = self.run.config, self._plan, self.distributed, memory_plan.layout
        advice = partial(advising, config=config, layout=layout, started=start is not None)
        stalls.note(lambda: "reading the weights.", patient=True)
        with advice("while loading the model"):
            decay = Optimization.of(config.train).weight_decay
            engine = build_engine(layout, objective, distributed, decay, config.train.max_grad_norm)
        distributed.wait_for_all()  # Some nodes read more slowly than others, which is no stall.

        entries = plan.pack_entries(*plan.place_of(self.run.heaviest_pack))
        size = f"{counted(entries['tokens'].sum(), 'token')} and {counted(entries['tiles'].sum(), 'tile')}"
        distributed.print_on_main(f"  Trying the heaviest pack: {size}.")
        stalls.note(lambda: "trying the heaviest pack.")
        made_up = partial(random_pack, pack_format=pack_format, vocabulary=memory_plan.sizes.vocabulary)
        with advice(f"on the heaviest pack, of {size}"):
            passes = [made_up(sizes).to(distributed.device) for sizes in trial_passes(entries, memory_plan)]
            # DDP's gradient sums exist from the start.
            accumulates = layout.backend != "ddp" and (plan.packs_per_step > distributed.world_size or len(passes) > 1)
            try_passes(engine, passes, made_up([]).to(distributed.device) if accumulates else None)

        stalls.note(lambda: "reading the checkpoint.", patient=True)
        if start:
            load_checkpoint(start, objective.model.weights.shapes, engine)
        distributed.wait_for_all()
        return engine

    def _loop(self, loop: Loop) -> None:
        try:
            with recording(
                self.run, self.stage.name, loop.updated, self._plan.steps, self.distributed, self.on_step
            ) as recorder:
                loop.train(recorder)
        except Stopped as reason:
            saved = f"step {loop.saved:,} is saved" if loop.saved else "no step was done"
            self.distributed.print_on_main(
                f"{self.stage.name}: stopped by {reason}; {saved}. The same command goes on."
            )
            raise

    def _stop_if_asked(self, stops: StopRequests, is_last: bool) -> None:
        """A request that came too late for this stage holds for the next."""
        try:
            stops.check(at_once=True)
        except Stopped as reason:
            if not is_last:
                self.distributed.print_on_main(f"Stopped by {reason} before the next stage. The same command goes on.")
                raise
