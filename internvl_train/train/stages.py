"""Runs a config's stages, each from the model that the one before it saved."""

import gc
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from internvl_train.config import Config, ModelConfig, Stage
from internvl_train.config.recipe import TRAINED_PARTS, Optimization
from internvl_train.data.loader import PackReader
from internvl_train.data.plan import Plan
from internvl_train.data.skipped import SKIPPED
from internvl_train.devices import compute_dtype
from internvl_train.errors import UserError
from internvl_train.model.blueprint import Blueprint, describe
from internvl_train.model.loading import load_model
from internvl_train.model.packed import PackedModel
from internvl_train.model.saving import save_model
from internvl_train.model.trainable import add_drop_path, checkpoint_activations, train_only
from internvl_train.train.checkpoints import load_checkpoint
from internvl_train.train.engines import Engine, build_engine, choose_backend
from internvl_train.train.loop import train_steps
from internvl_train.train.optimizer import trained_parameters
from internvl_train.train.planning import measure_sources, pack_reader, remarks
from internvl_train.train.run_folder import Run, open_run
from internvl_train.train.world import World, join_world
from internvl_train.wording import counted


def train(stages: Sequence[Stage]) -> None:
    with join_world() as world:
        # A fault in the last stage's data should not wait for the first stage to finish.
        for stage in stages[1:]:
            measure_sources(stage.config, _describe(stage.stand_in, world), world)
        for stage in stages:
            _train_stage(stage, world)
            # Engines and hooks form cycles, which would keep this stage's model on the GPU beside the next one's.
            gc.collect()


def _describe(model: ModelConfig, world: World) -> Blueprint:
    """Rank 0 goes first, so that one rank downloads, and a refusal comes once."""
    if world.size > 1:
        world.on_main(lambda: describe(model).tile_size)
    return describe(model)


def _train_stage(stage: Stage, world: World) -> None:
    blueprint = _describe(stage.config.model, world)
    sources = measure_sources(stage.config, blueprint, world)
    run = world.on_main(lambda: open_run(stage, blueprint, sources))
    if run.finished:
        world.say(f"{stage.name}: already finished. The model is in {run.folder / 'model'}")
        return
    if not all(world.gather((run.folder / "plan").is_dir())):
        raise UserError(f"output_dir: not every node sees {run.folder}. Use a folder that all of them share.")

    config, plan = run.config, Plan(run.folder / "plan")
    settings, backend = Optimization.of(config.train), choose_backend(config.engine)
    dtype = compute_dtype(config.engine.precision, world.device)
    model = build_model(config, blueprint, dtype, world.device)
    world.wait_for_all()  # Reading a large model takes longer on some nodes than a collective may wait.
    hardware = f"{world.size} x {world.device.type} with {backend} in {str(dtype).removeprefix('torch.')}"
    world.say(_opening(stage, run, plan, model, hardware))
    for remark in remarks(stage.config, plan, world.size):
        world.say(f"  {remark}")

    engine = build_engine(backend, model, world, dtype, settings.weight_decay, config.train.max_grad_norm)
    reader = pack_reader(plan, sources, config, blueprint)
    if run.steps_done:
        _resume(run, model, engine, reader)
    train_steps(run, stage.name, model, engine, reader, world)
    engine.close()
    world.on_main(partial(_save, run, plan, model, blueprint, dtype))
    world.say(f"{stage.name}: saved {run.folder / 'model'}")


def build_model(config: Config, blueprint: Blueprint, dtype: torch.dtype, device: torch.device) -> PackedModel:
    vlm = load_model(blueprint, dtype, config.seed)
    train_only(vlm, TRAINED_PARTS[config.train.stage])
    add_drop_path(vlm, config.train.drop_path or 0)
    recompute = config.engine.activation_checkpointing
    if recompute is True or (recompute == "auto" and device.type == "cuda"):
        checkpoint_activations(vlm)
    model = PackedModel(vlm, blueprint.preprocessing).to(device)
    model.check_isolation()
    return model


def _opening(stage: Stage, run: Run, plan: Plan, model: PackedModel, hardware: str) -> str:
    trained = sum(parameter.numel() for parameter in trained_parameters(model).values())
    parts = ", ".join(TRAINED_PARTS[run.config.train.stage])
    lines = [
        f"{stage.name}: training {parts} ({trained / 1e6:,.1f}M of {model.vlm.num_parameters() / 1e6:,.1f}M "
        f"parameters) on {hardware}",
        f"  {counted(plan.steps, 'step')}, {counted(plan.packs, 'pack')}, {counted(len(plan.entries), 'sample')}",
    ]
    if skipped := sum(source.counts["skipped"] for source in run.sources):
        lines.append(f"  Unusable rows: {skipped:,}, listed in {run.folder / SKIPPED}")
    if run.steps_done:
        lines.append(f"  Resuming after step {run.steps_done:,}.")
    return "\n".join(lines)


def _resume(run: Run, model: PackedModel, engine: Engine, reader: PackReader) -> None:
    # The optimizer makes its state in its first step. This one, on an empty pack, changes nothing that stays.
    engine.backward(reader[1, reader.plan.packs_per_step], scale=1, last=True)
    engine.step(rescale=1)
    load_checkpoint(run.folder / "checkpoints", run.steps_done, model.vlm, engine)


def _save(run: Run, plan: Plan, model: PackedModel, blueprint: Blueprint, dtype: torch.dtype) -> None:
    for parameter in model.parameters():
        # A copy, as DeepSpeed's weights are views of one buffer.
        parameter.grad, parameter.data = None, parameter.data.to("cpu", dtype, copy=True)
    # A processor has one tile limit: that of the source that most tiles came from.
    busiest = plan.sources[np.argmax(plan.totals["tiles"])]
    save_model(model.vlm, blueprint, run.config.data.max_tiles_of(busiest), run.folder / "model")
