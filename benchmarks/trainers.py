"""One training step on given samples: by this trainer, and by stock transformers in the ways that people run it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, InternVLConfig

from benchmarks.real_shapes import IMAGE_TOKEN, Sample, model_config, random_model, sample_sizes
from internvl_kernels import Boundaries, varlen_attention
from internvl_train.config import Config, DataConfig, EngineConfig, ModelConfig, TrainConfig
from internvl_train.config.recipe import Trained
from internvl_train.data import plan_packs
from internvl_train.data.loader import Pack
from internvl_train.data.plan import PackSize
from internvl_train.data.shortcuts import shortcuts
from internvl_train.data.tables import Table
from internvl_train.data.tiles import join_tiles
from internvl_train.model.flops import training_cost
from internvl_train.model.layers import layers_of
from internvl_train.model.layouts import Preprocessing
from internvl_train.model.sizes import Sizes
from internvl_train.model.trainable import train_only
from internvl_train.train.building import build_model
from internvl_train.train.engines import Engine, Layout, build_engine
from internvl_train.train.engines.choice import survey
from internvl_train.train.footprint import Footprint
from internvl_train.train.optimizer import set_learning_rate
from internvl_train.train.world import World

# Returns the loss.
Step = Callable[[], float]

_PREPROCESSING, _LEARNING_RATE = Preprocessing(), 1e-6


@dataclass
class Task:
    """A model, a stage, and the packs of one step."""

    model: str
    stage: float
    entries: list[Table]
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(
        cls, model: str, stage: float, pack_tokens: int, packs: int, device: torch.device, dtype: torch.dtype
    ) -> Self:
        """The `sft` mix at 48 tiles a pack. Below 16,384 tokens a pack, its texts shrink in proportion."""
        config = model_config(model)
        entries = sample_sizes("sft", 2000, config.image_seq_length, pack_tokens / 16384)
        cost = training_cost(Sizes.of(config), Trained.in_stage(stage)).of(entries)
        planned = plan_packs(entries["tokens"], entries["tiles"], max_tokens=pack_tokens, max_tiles=48, cost=cost)
        return cls(model, stage, [entries[pack] for pack in planned][50 : 50 + packs], device, dtype)

    @cached_property
    def packs(self) -> list[list[Sample]]:
        torch.manual_seed(1)
        config = self.config
        return [[Sample.of(entry, config) for entry in pack] for pack in self.entries]

    @property
    def config(self) -> InternVLConfig:
        return model_config(self.model)

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes.of(self.config)

    def total(self, key: str) -> int:
        return int(np.concatenate(self.entries)[key].sum())

    @property
    def flops(self) -> float:
        return float(training_cost(self.sizes, Trained.in_stage(self.stage)).of(np.concatenate(self.entries)).sum())

    @cached_property
    def weight(self) -> float:
        return sum(sample.supervised**0.5 for pack in self.packs for sample in pack)

    def footprint(self, **engine: Any) -> Footprint:
        sections: dict[str, Any] = {"model": ModelConfig(path="random"), "data": DataConfig(sources={})}
        sections |= {"train": TrainConfig(stage=self.stage, drop_path=0), "engine": EngineConfig(**engine)}
        largest = PackSize(*(max(int(pack[key].sum()) for pack in self.entries) for key in PackSize._fields))
        layout, hardware = Layout("ddp", self.dtype), survey(World(self.device))
        return Footprint(Config(output_dir=Path("unused"), **sections), self.sizes, largest, layout, hardware)

    def pinned(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: own.pin_memory() if self.device.type == "cuda" else own for name, own in tensors.items()}


def _end_to_end(samples: list[Sample]) -> tuple[Tensor, Tensor, Tensor]:
    columns = [(sample.ids, torch.arange(len(sample.ids)), sample.weights) for sample in samples]
    ids, positions, weights = map(torch.cat, zip(*columns, strict=True))
    return ids, positions, weights


def packed(task: Task) -> list[Pack]:
    packs = []
    for samples, entries in zip(task.packs, task.entries, strict=True):
        ids, positions, weights = _end_to_end(samples)
        supervised = weights.nonzero()[:, 0]
        tensors = {"input_ids": ids, "position_ids": positions, "tiles": join_tiles([one.tiles for one in samples])}
        tensors |= {"image_positions": (ids == IMAGE_TOKEN).nonzero()[:, 0], "predicting_positions": supervised - 1}
        tensors |= {"targets": ids[supervised], "weights": weights[supervised]}
        lengths = entries["tokens"].tolist()
        tensors |= shortcuts(lengths, ids, tensors["image_positions"], supervised - 1)
        packs.append(Pack(task.pinned(tensors), lengths, 0, entries, len(ids), []))
    return packs


def our_engine(task: Task, footprint: Footprint) -> Engine:
    model = build_model(random_model(task.config, task.device, task.dtype), _PREPROCESSING, footprint, task.device)
    return build_engine(footprint.layout, model, World(task.device), weight_decay=0.01, max_grad_norm=1)


def ours(task: Task, **engine_settings: Any) -> Step:
    engine, packs = our_engine(task, task.footprint(**engine_settings)), packed(task)
    set_learning_rate(engine.optimizer, _LEARNING_RATE)

    def step() -> float:
        terms = [engine.backward(pack, 1 / task.weight, last=pack is packs[-1]) for pack in packs]
        engine.step(rescale=1)
        return torch.cat(terms).sum().item() / task.weight

    return step


def _batches(samples: list[Sample], way: str) -> Iterator[tuple[list[Sample], dict[str, Tensor]]]:
    if way == "one at a time":
        for sample in samples:
            yield [sample], {"input_ids": sample.ids[None], "weights": sample.weights[None]}
    elif way == "padded":
        # In fours of similar length, as `group_by_length` would. Padding on the right needs no mask.
        samples = sorted(samples, key=lambda sample: len(sample.ids))
        for batch in (samples[start : start + 4] for start in range(0, len(samples), 4)):
            ids = pad_sequence([one.ids for one in batch], batch_first=True, padding_value=1)
            yield batch, {"input_ids": ids, "weights": pad_sequence([one.weights for one in batch], batch_first=True)}
    else:
        ids, positions, weights = _end_to_end(samples)
        yield samples, {"input_ids": ids[None], "position_ids": positions[None], "weights": weights[None]}


def _varlen(_: Any, *inputs: Any, boundaries: Boundaries, scaling: float, **__: Any) -> tuple[Tensor, None]:
    query, key, value = (tensor[0].transpose(0, 1) for tensor in inputs[:3])
    return varlen_attention(query, key, value, boundaries, scaling)[None], None


def stock(task: Task, way: str) -> Step:
    """One at a time, padded, packed, or as upstream: packed, with our attention kernel and every layer checkpointed.

    Its images come normalised, and its weights and Adam's state have the task's precision, all of which favours it.
    """
    model, device = random_model(task.config, task.device, task.dtype), task.device
    train_only(model, Trained.in_stage(task.stage))
    llm = model.model.language_model
    if way == "as upstream":
        AttentionInterface.register("benchmark_varlen", _varlen)
        llm.set_attn_implementation("benchmark_varlen")
        for layer in layers_of(model if task.stage > 1 else llm):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, _LEARNING_RATE, fused=True)
    mean, std = (torch.tensor(values)[:, None, None] for values in (_PREPROCESSING.mean, _PREPROCESSING.std))
    groups = [[sample for pack in task.packs for sample in pack]] if way == "padded" else task.packs
    batches = []
    for samples, tensors in (batch for group in groups for batch in _batches(group, way)):
        if len(tiles := torch.cat([one.tiles for one in samples])):
            tensors["pixel_values"] = ((tiles / 255 - mean) / std).to(task.dtype)
        batches.append((task.pinned(tensors), Boundaries.of([len(one.ids) for one in samples], device)))

    def backward(tensors: dict[str, Tensor], boundaries: Boundaries) -> Tensor:
        inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in tensors.items()}
        weights, targets = inputs.pop("weights").roll(-1, 1), inputs["input_ids"].roll(-1, 1)
        logits = model(**inputs, use_cache=False, **({"boundaries": boundaries} if way == "as upstream" else {})).logits
        losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        del logits
        loss = (losses * weights.flatten()).sum() / task.weight
        loss.backward()
        return loss.detach()

    def step() -> float:
        loss = torch.stack([backward(*batch) for batch in batches]).sum()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
