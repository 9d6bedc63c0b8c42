"""The memory plan estimates what a rank will hold, and decides how a pack that does not fit is run.

Such a pack is first split into several passes. Recomputing layers (activation checkpointing) is the last resort,
unless the engine communicates in every pass and more passes would cost more time.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from internvl_train.config import Config
from internvl_train.config.recipe import TrainedParts
from internvl_train.data.loader.passes import PackSplitter
from internvl_train.data.plan.plan import PackSize
from internvl_train.model.estimates.activation_memory import ActivationMemory
from internvl_train.model.estimates.flops import training_cost, vision_layer_flops
from internvl_train.model.estimates.sizes import ModelSizes
from internvl_train.model.packed import RecomputedBlocks
from internvl_train.train.engines.layout import GRADIENT_BYTES, OPTIMIZER_BYTES, EngineLayout
from internvl_train.train.engines.layout_choice import Hardware, state_bytes

# This share of a device's memory is left for the driver, communication and gaps between tensors.
_RESERVED_SHARE = 0.2
# Under DDP, whose estimate was measured to hold on an H100, this many bytes are enough, or a tenth of a larger GPU.
_RESERVED_BYTES_UNDER_DDP = 8 * 2**30
_LEAST_RESERVED_SHARE = 0.1
# This is the size of DeepSpeed's gradient bucket, under ZeRO-1 and 2.
_BUCKET_ELEMENTS = 5e8
# An engine that shards weights is taken to hold this many gathered layers at one time.
_GATHERED_LAYERS = 3
# A GPU does this many FLOPs while a byte is gathered or reduced. That assumes 400 TFLOP/s, and 200 GB/s within a node
# (near), or 50 GB/s between nodes and to the host (far).
_FLOPS_PER_NEAR_BYTE = 2000
_FLOPS_PER_FAR_BYTE = 8000


@dataclass(frozen=True)
class MemoryPlan:
    """This plans one rank's memory. It counts the bytes of tensors, at a time when gradients are being accumulated."""

    config: Config
    sizes: ModelSizes
    activations: ActivationMemory
    largest_pack: PackSize
    largest_sample: PackSize
    layout: EngineLayout
    hardware: Hardware

    @cached_property
    def trained(self) -> TrainedParts:
        return TrainedParts.of(self.config)

    @cached_property
    def state_bytes(self) -> float:
        """Return the bytes of weights, gradients and Adam's state, with what the engine has in transit at one time."""
        layout = self.layout
        ranks = self.hardware.ranks
        itemsize = layout.dtype.itemsize
        num_trained = self.sizes.count_trained(self.trained)
        resident = state_bytes(layout, self.sizes.count(), num_trained, ranks)
        if layout.backend == "ddp":
            return resident

        if not layout.shards_weights:  # ZeRO-1 and 2 offload only the optimizer.
            if layout.offload:
                resident -= OPTIMIZER_BYTES * num_trained / ranks
            return resident + itemsize * min(num_trained, _BUCKET_ELEMENTS)

        if layout.offload:
            resident = 0.0
        stacks = {"vision": self.sizes.vision, "llm": self.sizes.llm, "teacher": self.sizes.teacher}
        layer_parameters = {part: stack.layer_parameters for part, stack in stacks.items()}
        largest_trained_layer = max((layer_parameters.get(part, 0) for part in self.trained.whole), default=0)
        being_reduced = largest_trained_layer * (itemsize + GRADIENT_BYTES)
        head_parameters = self.sizes.vocabulary * self.sizes.llm.width
        gathered = itemsize * (head_parameters + _GATHERED_LAYERS * max(layer_parameters.values()))
        return resident + gathered + being_reduced

    @cached_property
    def usable_bytes(self) -> float:
        """Return how much of the device's memory tensors may take."""
        device_bytes = self.hardware.bytes_per_rank
        reserved = _RESERVED_SHARE * device_bytes
        if self.layout.backend == "ddp":
            reserved = min(reserved, max(_RESERVED_BYTES_UNDER_DDP, _LEAST_RESERVED_SHARE * device_bytes))
        return device_bytes - reserved

    @cached_property
    def room_bytes(self) -> float:
        """Return the bytes that are left for the activations that one pass keeps. The number may be negative."""
        return self.usable_bytes - self.state_bytes - self.activations.working

    def fits(self, size: PackSize, recomputed: RecomputedBlocks) -> bool:
        """Return whether so many tokens and tiles fit in one pass."""
        return self.activations.kept(size, recomputed) <= self.room_bytes

    @property
    def total_bytes(self) -> float:
        """Return the most bytes that a rank holds: in the fullest pass, or for the largest sample if that is more."""
        fullest_pass = min(self.room_bytes, self.activations.kept(self.largest_pack, self.recomputed))
        sample_alone = self.activations.kept(self.largest_sample, self.recomputed_for(self.largest_sample))
        return self.state_bytes + self.activations.working + max(fullest_pass, sample_alone)

    @property
    def fits_every_sample(self) -> bool:
        return self.fits(self.largest_sample, self.recomputed_for(self.largest_sample))

    @cached_property
    def recomputed(self) -> RecomputedBlocks:
        """Return what every pass recomputes: what the config asks for, and what costs less than more passes would."""
        if not self.layout.communicates_in_every_pass:
            return self._choices[0]
        choices = self._choices_that_fit(self.largest_sample) if self.layout.zero_stage == 3 else self._choices
        return min(choices, key=self._time_and_work)

    def recomputed_for(self, size: PackSize) -> RecomputedBlocks:
        """Return what a pass of this size recomputes. It is more than usual only for a sample that does not fit."""
        # ZeRO-3 gathers weights again for what is recomputed, so all ranks must recompute alike.
        if self.fits(size, self.recomputed) or self.layout.zero_stage == 3:
            return self.recomputed
        return min(self._choices_that_fit(size), key=lambda choice: self.added_flops(size, choice))

    @cached_property
    def splitter(self) -> PackSplitter | None:
        """Return what splits a pack into passes, or None if every pack fits in one."""
        return None if self.fits(self.largest_pack, self.recomputed) else self._splitter_for(self.recomputed)

    def passes(self, recomputed: RecomputedBlocks) -> int:
        """Estimate how many passes the largest pack takes. It takes fewer if it has fewer samples."""
        if self.fits(self.largest_pack, recomputed):
            return 1
        splitter = self._splitter_for(recomputed)
        return math.ceil(self.activations.kept(self.largest_pack, recomputed) / splitter.bytes_per_pass)

    def _splitter_for(self, recomputed: RecomputedBlocks) -> PackSplitter:
        bytes_per_tile = self.activations.vision.kept(recomputed.vision)
        bytes_per_token = self.activations.llm.kept(recomputed.llm)
        # A rank may run a blank tile, or up to a frame more than its share.
        spare_tiles = self.activations.inseparable_tiles * self.activations.ranks
        bytes_per_pass = max(1, self.room_bytes - bytes_per_tile * spare_tiles)
        return PackSplitter(bytes_per_token, bytes_per_tile, bytes_per_pass, self.layout.communicates_in_every_pass)

    @cached_property
    def _choices(self) -> list[RecomputedBlocks]:
        """List every way of recomputing that the config allows, from the least to the most."""
        engine = self.config.engine
        vision_counts = self._allowed_counts(engine.recompute_vision_layers, self.activations.vision.blocks)
        llm_counts = self._allowed_counts(engine.recompute_llm_layers, self.activations.llm.blocks)
        return [RecomputedBlocks(vision, llm) for vision, llm in product(vision_counts, llm_counts)]

    def _choices_that_fit(self, size: PackSize) -> list[RecomputedBlocks]:
        """List the choices with which this size fits in one pass. If none does, list the one that recomputes most."""
        fitting = [choice for choice in self._choices if self.fits(size, choice)]
        return fitting or [self._choices[-1]]

    def _allowed_counts(self, configured: int | None, layers: int) -> list[int]:
        """List how many of a part's layers may be recomputed. A configured count wins over the general switch."""
        if configured is not None:
            return [min(layers, configured)]
        switch = self.config.engine.activation_checkpointing
        if switch == "auto":
            return list(range(layers + 1))
        return [layers if switch else 0]

    def added_flops(self, size: PackSize, recomputed: RecomputedBlocks) -> float:
        """Count what recomputing costs, without the LLM's attention, which depends on the samples' lengths."""
        per_vision_layer = max(1, size.tiles) * vision_layer_flops(self.sizes)
        per_llm_layer = size.tokens * 2 * self.sizes.llm.layer_matmul_parameters  # Each weight is multiplied and added.
        return recomputed.vision * per_vision_layer + recomputed.llm * per_llm_layer

    def _time_and_work(self, recomputed: RecomputedBlocks) -> tuple[float, float]:
        """Return a sort key: how long the largest pack takes, and for ties, how much it computes. Both are in FLOPs."""
        computing = self._flops_of_largest_pack + self.added_flops(self.largest_pack, recomputed)
        computing /= self.activations.ranks
        communicating = self.passes(recomputed) * self._communication_per_pass
        # FSDP2 communicates while it computes. ZeRO's overlap is off.
        time = max(computing, communicating) if self.layout.backend == "fsdp" else computing + communicating
        return time, computing

    @cached_property
    def _flops_of_largest_pack(self) -> float:
        cost = training_cost(self.sizes, self.trained)
        return cost.per_token * self.largest_pack.tokens + cost.per_tile * self.largest_pack.tiles

    @cached_property
    def _communication_per_pass(self) -> float:
        """Estimate how long one pass communicates, as the FLOPs that a GPU would do in that time."""
        layout = self.layout
        group_size = layout.shard_group_size if layout.backend == "fsdp" else self.hardware.ranks
        bytes_moved = GRADIENT_BYTES * self.sizes.count_trained(self.trained)
        if layout.shards_weights:  # They are gathered for the forward pass, and again for the backward pass.
            bytes_moved += 2 * layout.dtype.itemsize * self.sizes.count()
        flops_per_byte = _FLOPS_PER_FAR_BYTE if group_size > self.hardware.ranks_per_node else _FLOPS_PER_NEAR_BYTE
        between_ranks = bytes_moved * flops_per_byte * (group_size - 1) / group_size
        to_the_host = bytes_moved * _FLOPS_PER_FAR_BYTE / group_size if layout.offload else 0
        return between_ranks + to_the_host

    def describe(self, recomputed: RecomputedBlocks) -> str:
        """Name the recomputed layers, such as `4 of 24 ViT layers`."""
        parts = []
        if recomputed.vision:
            parts.append(f"{recomputed.vision} of {self.sizes.vision.layers} ViT layers")
        if recomputed.llm:
            parts.append(f"{recomputed.llm} of {self.sizes.llm.layers} LLM layers")
        return " and ".join(parts) or "no layers"

    def summary(self) -> str:
        """Say how packs will run, such as `in about 2 passes, recomputing no layers`."""
        passes = self.passes(self.recomputed)
        if self.room_bytes <= 0:
            split = "one sample at a time"
        elif passes == 1:
            split = "in one pass"
        else:
            split = f"in about {passes} passes"
        if self.activations.ranks > 1:
            split = f"shared among {self.activations.ranks} ranks, {split}"
        text = f"{split}, recomputing {self.describe(self.recomputed)}"
        for_largest_sample = self.recomputed_for(self.largest_sample)
        if for_largest_sample != self.recomputed:
            text += f" (up to {self.describe(for_largest_sample)} for a sample that does not fit)"
        return text
