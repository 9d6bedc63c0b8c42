"""Stock transformers' step on a task's packs, in the ways that people run it.

Its images come normalised, and its weights and Adam's state have the task's precision, all of which favours it.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from benchmarks.task import LEARNING_RATE, Task
from internvl_kernels.attention import SampleBoundaries, varlen_attention
from internvl_train.config.recipe import TrainedParts
from internvl_train.data.index.tokenizing import UNSUPERVISED
from internvl_train.data.loader.pack import LoadedSample
from internvl_train.model.formats.preprocessing import Preprocessing
from internvl_train.model.layers import layers_of
from internvl_train.model.prepare import freeze_untrained

# Packed, with the varlen attention kernel, full logits, and every layer checkpointed.
AS_UPSTREAM = "as upstream"
# Packed, with the varlen attention kernel, Liger's kernels, supervised positions only, and the least checkpointing.
TUNED = "tuned"
PLAIN_WAYS = ("one at a time", "padded", "packed")
HAS_LIGER = find_spec("liger_kernel") is not None


class Batch(NamedTuple):
    tensors: dict[str, Tensor]
    lengths: tuple[int, ...]

    def pinned(self) -> "Batch":
        return Batch({name: tensor.pin_memory() for name, tensor in self.tensors.items()}, self.lengths)


def _weights(sample: LoadedSample) -> Tensor:
    """Return each token's weight in the square-averaged loss."""
    return (sample.labels != UNSUPERVISED) * float(sample.entry["supervised"]) ** -0.5


def _groups(task: Task, way: str) -> list[list[LoadedSample]]:
    samples = [sample for pack in task.packs for sample in pack]
    if way == "one at a time":
        return [[sample] for sample in samples]
    if way == "padded":  # In fours of similar length, as `group_by_length` would.
        samples.sort(key=lambda sample: len(sample.ids))
        return [samples[start : start + 4] for start in range(0, len(samples), 4)]
    return task.packs


def batches(task: Task, way: str) -> Iterator[Batch]:
    mean, std = (torch.tensor(values)[:, None, None] for values in (Preprocessing().mean, Preprocessing().std))
    for samples in _groups(task, way):
        ids = [sample.ids for sample in samples]
        weights = list(map(_weights, samples))
        lengths = tuple(map(len, ids))
        if way in ("one at a time", "padded"):  # Padding on the right needs no mask.
            tensors = {"input_ids": pad_sequence(ids, True, padding_value=1), "weights": pad_sequence(weights, True)}
        else:
            tensors = {"input_ids": torch.cat(ids)[None], "weights": torch.cat(weights)[None]}
            tensors["position_ids"] = torch.cat([torch.arange(length) for length in lengths])[None]
        if way in (AS_UPSTREAM, TUNED):
            tensors["cu_seqlens"] = torch.tensor([0, *lengths]).cumsum(dim=0, dtype=torch.int32)
        if way == TUNED:
            tensors["logits_to_keep"] = tensors["weights"][0].nonzero()[:, 0] - 1
        tiles = torch.cat([group for sample in samples for group in sample.tiles])
        if len(tiles):
            tensors["pixel_values"] = ((tiles / 255 - mean) / std).to(task.dtype).contiguous()
        yield Batch(tensors, lengths)


def _varlen(
    _: Any, *inputs: Any, boundaries: SampleBoundaries, scaling: float, native: bool, **__: Any
) -> tuple[Tensor, None]:
    query, key, value = (tensor[0].transpose(0, 1) for tensor in inputs[:3])
    return varlen_attention(query, key, value, boundaries, scaling, native=native)[None], None


class Stock:
    def __init__(self, task: Task, way: str, model: Any, liger: bool = False, native: bool = False) -> None:
        """`native` asks for the GPU's varlen attention kernel."""
        self.native = native
        self.task = task
        self.model = model
        self.liger = liger
        freeze_untrained(model, TrainedParts.in_stage(task.stage))
        llm = model.model.language_model
        # Those that gradients pass through. The LLM's come first, as they free the most memory for their FLOPs.
        self.layers = layers_of(llm) + (layers_of(model.model.vision_tower) if task.stage > 1 else [])
        self.checkpointed = 0
        if way in (AS_UPSTREAM, TUNED):
            AttentionInterface.register("benchmark_varlen", _varlen)
            llm.set_attn_implementation("benchmark_varlen")
        if way == AS_UPSTREAM:
            self.checkpoint_more(len(self.layers))
        if liger:
            _use_liger_modules(model)
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, LEARNING_RATE, fused=True)

    def checkpoint_more(self, count: int) -> None:
        for layer in self.layers[self.checkpointed : self.checkpointed + count]:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
            self.checkpointed += 1

    def backward(self, batch: Batch) -> Tensor:
        inputs: dict[str, Any] = {
            name: tensor.to(self.task.device, non_blocking=True) for name, tensor in batch.tensors.items()
        }
        weights = inputs.pop("weights").roll(-1, 1).flatten()
        targets = inputs["input_ids"].roll(-1, 1).flatten()
        if "logits_to_keep" in inputs:
            weights = weights[inputs["logits_to_keep"]]
            targets = targets[inputs["logits_to_keep"]]
        if "cu_seqlens" in inputs:
            inputs["boundaries"] = SampleBoundaries(batch.lengths, inputs.pop("cu_seqlens"))
            inputs["native"] = self.native
        with self._rotary_kernel():
            losses = self._cross_entropy(self.model(**inputs, use_cache=False).logits.flatten(0, 1), targets)
            loss = (losses * weights).sum() / self.task.denominator
            loss.backward()
        return loss.detach()

    def step(self, batches: list[Batch]) -> float:
        loss = torch.stack([self.backward(batch) for batch in batches]).sum()
        torch.nn.utils.clip_grad_norm_(self.trained, 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def _cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        if not self.liger:
            return F.cross_entropy(logits.float(), targets, reduction="none")
        from liger_kernel.transformers import LigerCrossEntropyLoss

        losses: Tensor = LigerCrossEntropyLoss(reduction="none")(logits, targets)
        return losses

    def _rotary_kernel(self) -> AbstractContextManager[Any]:
        """Liger's own switch would patch transformers for the whole process, and so for the other baseline too."""
        if not self.liger:
            return nullcontext()
        from liger_kernel.transformers import liger_rotary_pos_emb

        modeling = sys.modules[type(self.model.model.language_model).__module__]
        return patch.object(modeling, "apply_rotary_pos_emb", liger_rotary_pos_emb)


def _use_liger_modules(model: Any) -> None:
    from liger_kernel.transformers import LigerLayerNorm, LigerRMSNorm, LigerSwiGLUMLP

    for parent in list(model.modules()):
        for name, old in list(parent.named_children()):
            with torch.device("meta"):
                if isinstance(old, nn.LayerNorm):
                    new = LigerLayerNorm(len(old.weight), old.eps, bias=True)
                elif type(old).__name__.endswith("RMSNorm"):
                    new = LigerRMSNorm(len(old.weight), old.variance_epsilon)
                elif hasattr(old, "gate_proj"):
                    new = LigerSwiGLUMLP(old.config)
                else:
                    continue
            for part, value in [*old.named_parameters(recurse=False), *old.named_children()]:
                setattr(new, part, value)
            setattr(parent, name, new)
