"""This trains one stage, from its open folder to its saved model. `loop.py` is next."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import torch
from transformers import PreTrainedModel

from internvl_train.config import Stage
from internvl_train.config.recipe import TrainedParts
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.plan.plan import Plan
from internvl_train.data.plan.stretches import AdaptedPlan, open_plan
from internvl_train.distributed.context import DistributedContext
from internvl_train.distributed.devices import compute_dtype, has_native_kernels
from internvl_train.distributed.host_memory import reusing_freed_memory
from internvl_train.errors import Stopped
from internvl_train.model.blocks.kernels import Kernels, using_kernels
from internvl_train.model.blocks.transformers_decoder import check_isolation
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.estimates.activation_memory import trace_activations
from internvl_train.model.formats.checkpoints import BEST, linked_step
from internvl_train.model.formats.loading import memory_map_model, memory_map_teacher
from internvl_train.model.layers import has_our_blocks
from internvl_train.model.packed import PackedModel
from internvl_train.model.prepare import TeacherVit
from internvl_train.model.vit_cache import VitCache
from internvl_train.model.weight_map import Shapes, WeightMap, stored_shapes
from internvl_train.train.adaptive_mix import MixAdapter
from internvl_train.train.announcement import describe_stage
from internvl_train.train.answer_scores import is_lower_figure_better, metrics_of
from internvl_train.train.checkpoints.best import BestCheckpoint
from internvl_train.train.checkpoints.reading import reload_step
from internvl_train.train.checkpoints.writing import CheckpointWriter
from internvl_train.train.engine_startup import running_engine
from internvl_train.train.engines import Engine, EngineLayout
from internvl_train.train.engines.layout_choice import choose_layout, detect_hardware
from internvl_train.train.final_model import FinalModel, start_record
from internvl_train.train.guards import Guards
from internvl_train.train.guards.fast_path import FastPathCheck, wanted_kernels
from internvl_train.train.guards.memory_trial import full_pass_size
from internvl_train.train.guards.out_of_memory import explaining_out_of_memory
from internvl_train.train.log_files import start_logs
from internvl_train.train.loop import TrainingLoop
from internvl_train.train.memory_plan import MemoryPlan
from internvl_train.train.objectives import Objective
from internvl_train.train.objectives.factory import build_objective
from internvl_train.train.pack_loader import PackLoader
from internvl_train.train.peak_rate import peak_rate
from internvl_train.train.planning import flop_cost_of, pack_reader
from internvl_train.train.recorder import OnStep, recording
from internvl_train.train.reference import Reference
from internvl_train.train.run_folder import Run
from internvl_train.train.skip_log import SkipLog
from internvl_train.train.starting_point import StartingPoint, find_starting_point
from internvl_train.train.state import TrainingState
from internvl_train.train.step_supply import StepSupply
from internvl_train.train.validation import Validation
from internvl_train.train.vit_caching import caching_vit_outputs, describe_cache


@dataclass
class StageTrainer:
    """This takes a stage through its phases, which `train` lists. Every rank runs all of them, in the same order."""

    # `stage.config` is as the user wrote it, and `run.config` has every default written in.
    stage: Stage
    run: Run
    blueprint: Blueprint
    sources: list[EntryTable]
    validation_sources: list[EntryTable]
    distributed: DistributedContext
    guards: Guards
    on_step: OnStep | None

    def train(self, is_last_stage: bool) -> None:
        """Train the steps that are left, and save the model. Raise `Stopped` if the run is asked to stop."""
        with self.guards.stalls.watching(), ExitStack() as cleanup:
            # 1. Decide where to start, and how the packs will fit in memory.
            start = find_starting_point(self.run, self._plan, self.distributed)
            memory_plan = self._plan_memory()
            layout = memory_plan.layout

            # 2. Start the loaders before the model exists: a forked worker keeps its own copy of all the memory that
            # is rewritten after it starts.
            validation = self._start_validation(cleanup)
            vit_cache = cleanup.enter_context(
                caching_vit_outputs(self.run.config, self.blueprint, self._plan, self.sources, layout, self.distributed)
            )
            loader = cleanup.enter_context(closing(self._start_loader(memory_plan, vit_cache)))

            # 3. Build the model. Its weights stay in their files.
            vlm = self._map_model()
            shapes_without_adapters = stored_shapes(vlm)
            self._announce(memory_plan, vit_cache)
            kernels = self._choose_kernels(memory_plan)
            cleanup.enter_context(using_kernels(kernels))
            objective = self._build_objective(vlm, kernels, memory_plan, vit_cache)

            # 4. Rewind the logs, and load the weights and the checkpoint.
            self._start_logs(start)
            stalls = self.guards.stalls
            engine = cleanup.enter_context(
                running_engine(
                    self.run, objective, memory_plan, loader.reader, start.checkpoint, self.distributed, stalls
                )
            )

            # 5. Take the steps.
            weight_map = objective.model.weights
            record = start_record(self.run.config, self.blueprint, self._plan, layout.dtype)
            checkpoints = CheckpointWriter(self.run, record, objective, engine, layout.offload, self.distributed)
            cleanup.enter_context(checkpoints)
            cleanup.enter_context(self.guards.stop_requests.listening([self.run.folder, self.stage.run_dir]))
            loop = self._build_loop(start, objective, engine, loader, validation, checkpoints, layout)
            if self.distributed.device.type == "cpu" and layout.backend == "ddp":
                cleanup.enter_context(reusing_freed_memory())
            self._run_loop(loop, layout)

            # 6. Save the model.
            self._conclude_best(loop.best, weight_map, engine)
            final_model = FinalModel(
                self.run.config, self.blueprint, record, vlm, weight_map, engine, layout.dtype, self.distributed
            )
            self._save_model(final_model, shapes_without_adapters)
            self._stop_if_asked(is_last_stage)

    @cached_property
    def _plan(self) -> Plan:
        return open_plan(self.run.folder / "plan")

    @property
    def _all_sources(self) -> list[EntryTable]:
        return self.sources + self.validation_sources

    def _plan_memory(self) -> MemoryPlan:
        """Choose the engine's layout for this hardware, and estimate what a rank will hold under it."""
        config = self.run.config
        device = self.distributed.device
        sizes = self.blueprint.sizes
        hardware = detect_hardware(self.distributed)
        dtype = compute_dtype(config.engine.precision, device)
        num_trained = sizes.count_trained(TrainedParts.of(config))
        layout = choose_layout(self.stage.config, dtype, sizes.count(), num_trained, hardware)

        largest_pack = self._plan.largest(config.data, sizes.tile.per_unit)
        largest_sample = self._plan.largest_sample(config.data)
        # All ranks must split their packs alike, also where their GPUs differ.
        native = all(self.distributed.gather(has_native_kernels(device, dtype)))
        activations = trace_activations(
            self.blueprint.config, config, largest_pack, dtype, native, self.blueprint.teacher_config
        )
        return MemoryPlan(config, sizes, activations, largest_pack, largest_sample, layout, hardware)

    def _start_loader(self, memory_plan: MemoryPlan, vit_cache: VitCache | None) -> PackLoader:
        reader = pack_reader(self._plan, self.sources, self.run.config, self.blueprint)
        reader = replace(
            reader,
            splitter=memory_plan.splitter,
            packs_at_once=self.run.config.engine.packs_at_once(self.distributed.world_size),
            tile_store=vit_cache.store if vit_cache else None,
        )
        return PackLoader(reader, self.distributed, self.guards, step_label="step {step:,}")

    def _map_model(self) -> PreTrainedModel:
        """Return transformers' model, once it is known to keep the samples of a pack apart."""
        vlm = memory_map_model(self.blueprint, self.run.config.seed)
        if not (self.blueprint.teacher or has_our_blocks(vlm.config.text_config)):
            check_isolation(vlm.model.language_model)
        return vlm

    def _announce(self, memory_plan: MemoryPlan, vit_cache: VitCache | None) -> None:
        self.distributed.print_on_main(
            describe_stage(self.stage, self.blueprint, self._plan, memory_plan, self._all_sources, self.distributed)
        )
        if vit_cache:
            self.distributed.print_on_main(f"  {describe_cache(vit_cache, self.distributed.world_size)}")

    def _choose_kernels(self, memory_plan: MemoryPlan) -> Kernels:
        """Return the fastest kernels that agree with the plain ones on every rank."""
        config = self.run.config
        layout = memory_plan.layout
        device = self.distributed.device
        wanted = wanted_kernels(config.engine, layout, device)
        if wanted.compiled:
            self.distributed.print_on_main("  Compiling the blocks, and checking them against the plain ones.")
        self.guards.stalls.begin("compiling and checking the fast path.", may_be_slow=True)
        with explaining_out_of_memory("while checking the fast path", config, layout, has_checkpoint=False):
            check = FastPathCheck(
                self.blueprint.config,
                config,
                layout,
                full_pass_size(memory_plan, config.engine.sequence_parallel),
                device,
                self.blueprint.teacher_config,
            )
            kernels = check.choose(wanted, self.distributed)
        torch.cuda.empty_cache()  # NCCL allocates outside torch's cache.
        return kernels

    def _build_objective(
        self,
        vlm: PreTrainedModel,
        kernels: Kernels,
        memory_plan: MemoryPlan,
        vit_cache: VitCache | None,
    ) -> Objective:
        teacher = self.blueprint.teacher
        teacher_vit = TeacherVit(memory_map_teacher(teacher), teacher.preprocessing) if teacher else None
        objective = build_objective(
            vlm, self.blueprint.preprocessing, teacher_vit, self.run.config, kernels, memory_plan.recomputed_for
        )
        if isinstance(objective.model, PackedModel):
            objective.model.vit_cache = vit_cache
        return objective

    def _start_logs(self, start: StartingPoint) -> None:
        """Say where the stage goes on from, and drop the log lines of the steps that will run again."""
        if start.is_resume:
            self.distributed.print_on_main(f"  Resuming after step {start.step:,}.")
        elif start.checkpoint:
            self.distributed.print_on_main(f"  Branching from {start.checkpoint.folder}.")
        unusable_rows = chain.from_iterable(source.skipped() for source in self._all_sources)
        self.distributed.on_main(partial(start_logs, self.run.folder, start.saved_step, unusable_rows))

    def _start_validation(self, cleanup: ExitStack) -> Validation | None:
        if not self.validation_sources:
            return None
        validation = Validation(
            self.run.config,
            metrics_of(self.stage),
            self.validation_sources,
            self.blueprint,
            self.distributed,
            self.guards,
        )
        return cleanup.enter_context(closing(validation))

    def _build_loop(
        self,
        start: StartingPoint,
        objective: Objective,
        engine: Engine,
        loader: PackLoader,
        validation: Validation | None,
        checkpoints: CheckpointWriter,
        layout: EngineLayout,
    ) -> TrainingLoop:
        config = self.run.config
        state = TrainingState(start, checkpoints, self.distributed.device)
        reference = None
        if config.train.learns_from_pairs:
            reference = Reference(
                self.run, self.blueprint, objective, engine, layout.dtype, state, self.guards, self.distributed
            )
        return TrainingLoop(
            run=self.run,
            objective=objective,
            engine=engine,
            loader=loader,
            supply=StepSupply(self.run, loader, self._mix_adapter(start), reference, self.guards, self.distributed),
            validation=validation,
            best=validation.best_so_far(start.step) if validation else None,
            state=state,
            skip_log=SkipLog(self.run.folder, self.sources, self._plan),
            guards=self.guards,
            distributed=self.distributed,
            flop_cost=flop_cost_of(config, self.blueprint, config.train.drop_path or 0),
            total_peak_rate=sum(self.distributed.gather(peak_rate(self.distributed.device, layout.dtype))),
        )

    def _mix_adapter(self, start: StartingPoint) -> MixAdapter | None:
        config = self.stage.config
        mix = config.data.adaptive_mix
        if mix is None:
            return None
        assert isinstance(self._plan, AdaptedPlan)
        flop_cost = flop_cost_of(config, self.blueprint)
        lower_is_better = is_lower_figure_better(str(mix.by), metrics_of(self.stage))
        return MixAdapter(
            config, mix, self._plan, self.sources, self.validation_sources, flop_cost, lower_is_better, start.step
        )

    def _run_loop(self, loop: TrainingLoop, layout: EngineLayout) -> None:
        name = self.stage.name
        steps_done = loop.state.last_updated_step
        try:
            with explaining_out_of_memory("while running the reference", self.run.config, layout, bool(steps_done)):
                if loop.validation and loop.supply.reference:
                    loop.validation.use_reference(loop.supply.reference)
                loop.supply.start(steps_done)
            with (
                recording(self.run, name, steps_done, self._plan.steps, self.distributed, self.on_step) as recorder,
                self.guards.failures.saving_on_failure(loop.state),
                self.guards.stalls.noting_activity(),
                explaining_out_of_memory("while training", self.run.config, layout, has_checkpoint=True),
            ):
                loop.train(recorder)
        except Stopped as reason:
            saved_step = loop.state.last_saved_step
            saved = f"step {saved_step:,} is saved" if saved_step else "no step was done"
            self.distributed.print_on_main(f"{name}: stopped by {reason}; {saved}. The same command goes on.")
            raise

    def _conclude_best(self, best: BestCheckpoint | None, weight_map: WeightMap, engine: Engine) -> None:
        """Name the best checkpoint. With early stopping, go back to its weights, so that they become the model."""
        if best is None or best.step is None:
            return
        name = self.run.folder / BEST if linked_step(self.run.folder) == best.step else "the best checkpoint"
        self.distributed.print_on_main(
            f"{self.stage.name}: {name} is step {best.step:,}, with {best.key} {best.value:.4f}"
        )
        if best.patience and best.validations_since:
            self.guards.stalls.begin("loading the best checkpoint.", may_be_slow=True)
            reload_step(self.run.folder, best.step, weight_map.shapes, engine, self.distributed)

    def _save_model(self, final_model: FinalModel, shapes_without_adapters: Shapes) -> None:
        self.guards.stalls.begin("saving the model.", may_be_slow=True)
        final_model.save(shapes_without_adapters)
        self.distributed.print_on_main(f"{self.stage.name}: saved {self.run.config.result_folder}")

    def _stop_if_asked(self, is_last_stage: bool) -> None:
        """Obey a request to stop that came too late for this stage, if another stage follows."""
        try:
            self.guards.stop_requests.check(at_once=True)
        except Stopped as reason:
            if not is_last_stage:
                self.distributed.print_on_main(f"Stopped by {reason} before the next stage. The same command goes on.")
                raise
