"""This trainer's step on a task's packs, from the parts that `train` uses, without the loader."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.task import LEARNING_RATE, Step, Task
from internvl_train.config import Config, DataConfig, EngineConfig, ModelConfig, TrainConfig
from internvl_train.data.loader.pack import Pack, build_passes
from internvl_train.data.plan.plan import PackSize
from internvl_train.distributed.context import DistributedContext
from internvl_train.distributed.devices import has_native_kernels
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.model.estimates.activation_memory import trace_activations
from internvl_train.model.formats.preprocessing import Preprocessing
from internvl_train.model.packed import PackedModel
from internvl_train.model.prepare import prepare_model
from internvl_train.model.shallow import random_pack_format
from internvl_train.train.engines import Engine, EngineLayout, build_engine
from internvl_train.train.engines.layout_choice import Hardware, detect_hardware
from internvl_train.train.guards.fast_path import FastPathCheck, wanted_kernels
from internvl_train.train.guards.memory_trial import full_pass_size
from internvl_train.train.memory_plan import MemoryPlan
from internvl_train.train.objectives.supervised import SupervisedObjective
from internvl_train.train.optimizer import set_learning_rate
from internvl_train.train.step import accumulate_gradient


@dataclass
class Ours:
    task: Task
    # Those of the config's `engine` section.
    settings: dict[str, Any] = field(default_factory=dict)
    # By default, this machine.
    hardware: Hardware | None = None
    # Whether to estimate memory with a GPU's kernels, although the task's device is none.
    native: bool = False
    # The baselines have none.
    drop_path: float = 0

    @cached_property
    def config(self) -> Config:
        return Config(
            output_dir=Path("unused"),
            model=ModelConfig(path="random"),
            data=DataConfig(sources={}),
            train=TrainConfig(stage=self.task.stage, drop_path=self.drop_path),
            engine=EngineConfig(**self.settings),
        )

    @cached_property
    def memory_plan(self) -> MemoryPlan:
        task = self.task
        pack = PackSize(*(max(int(entries[key].sum()) for entries in task.entries) for key in PackSize._fields))
        sample = PackSize(*(int(np.concatenate(task.entries)[key].max()) for key in PackSize._fields))
        native = self.native or has_native_kernels(task.device, task.dtype)
        activations = trace_activations(task.config, self.config, pack, task.dtype, native)
        hardware = self.hardware or detect_hardware(DistributedContext(task.device))
        return MemoryPlan(self.config, task.sizes, activations, pack, sample, EngineLayout("ddp", task.dtype), hardware)

    @cached_property
    def passes_by_pack(self) -> list[list[Pack]]:
        splitter = self.memory_plan.splitter
        pack_format = random_pack_format(self.task.config)
        passes = []
        for samples, entries in zip(self.task.packs, self.task.entries, strict=True):
            groups = splitter.split(entries) if splitter else [list(range(len(samples)))]
            passes.append(build_passes(dict(enumerate(samples)), groups, pack_format, seed=0))
        return passes

    @property
    def passes(self) -> list[Pack]:
        return list(chain.from_iterable(self.passes_by_pack))

    @property
    def check(self) -> FastPathCheck:
        memory_plan = self.memory_plan
        return FastPathCheck(
            self.task.config, self.config, memory_plan.layout, full_pass_size(memory_plan), self.task.device
        )

    @cached_property
    def kernels(self) -> Kernels:
        """Return the kernels that `train` would choose, after its check."""
        return self.check.choose(self.wanted_kernels, DistributedContext(self.task.device))

    @property
    def wanted_kernels(self) -> Kernels:
        return wanted_kernels(self.config.engine, self.memory_plan.layout, self.task.device)

    def prepare(self, vlm: Any, kernels: Kernels) -> PackedModel:
        return prepare_model(vlm, Preprocessing(), self.config, kernels, self.memory_plan.recomputed_for)

    def engine(self) -> Engine:
        kernels = self.kernels
        objective = SupervisedObjective(self.prepare(self.task.new_model(), kernels), "square")
        distributed = DistributedContext(self.task.device)
        return build_engine(self.memory_plan.layout, objective, distributed, weight_decay=0.01, max_grad_norm=1)

    def stepper(self, engine: Engine, first: int = 0, packs: int | None = None) -> Step:
        """Return a step on so many of the task's packs, or on all of them."""
        task = self.task
        passes = list(chain.from_iterable(self.passes_by_pack[first:][:packs]))
        if task.device.type == "cuda":
            passes = [pack.pin_memory() for pack in passes]
        set_learning_rate(engine.optimizer, LEARNING_RATE)

        def step() -> float:
            token_losses = [
                accumulate_gradient(engine, pack.to(task.device), 1 / task.denominator, sync=pack is passes[-1])
                for pack in passes
            ]
            engine.step(rescale=1)
            return torch.cat(token_losses).sum().item() / task.denominator

        return step
