"""What a rank will hold, and how a pack that does not fit is run: in several passes first, and recomputed last."""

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
from internvl_train.model.estimates.sizes import Sizes
from internvl_train.model.packed import Recomputed
from internvl_train.train.engines import EngineLayout
from internvl_train.train.engines.choice import Hardware, state_bytes

# Of a device's memory. The rest is for the driver, for communication and for the gaps between tensors.
SHARE_FOR_TENSORS = 0.8
# DeepSpeed's, under ZeRO-1 and 2.
_BUCKET_ELEMENTS = 5e8
# The FLOPs that a GPU does while a byte is gathered or reduced. Assumed: 400 TFLOP/s, and 200 GB/s within a node, or
# 50 GB/s between nodes and to the host.
_FLOPS_PER_NEAR_BYTE = 2000
_FLOPS_PER_FAR_BYTE = 8000


@dataclass(frozen=True)
class MemoryPlan:
    """Memory is in bytes of tensors, while gradients are being accumulated."""

    config: Config
    sizes: Sizes
    activations: ActivationMemory
    largest_pack: PackSize
    largest_sample: PackSize
    layout: EngineLayout
    hardware: Hardware

    @cached_property
    def trained(self) -> TrainedParts:
        return TrainedParts.of(self.config)

    @cached_property
    def state(self) -> float:
        """Count weights, gradients and Adam's state, with what the engine gathers and reduces at one time."""
        layout, sizes, ranks = self.layout, self.sizes, self.hardware.ranks
        itemsize = layout.dtype.itemsize
        trained = sizes.count_trained(self.trained)
        held = state_bytes(layout, sizes.count(), trained, ranks)
        if layout.backend == "ddp":
            return held
        if not layout.shards_weights:
            return held - layout.offload * 12 * trained / ranks + itemsize * min(trained, _BUCKET_ELEMENTS)
        layers = {"vision": sizes.vision.layer_parameters, "llm": sizes.llm.layer_parameters}
        reduced = max(layers.get(part, 0) for part in (*self.trained.whole, "projector")) * (itemsize + 4)
        gathered = itemsize * (sizes.vocabulary * sizes.llm.width + 3 * max(layers.values()))
        return held * (not layout.offload) + gathered + reduced

    @cached_property
    def room(self) -> float:
        """Return what is left for the activations that one pass keeps."""
        return SHARE_FOR_TENSORS * self.hardware.bytes_per_rank - self.state - self.activations.working

    def fits(self, size: PackSize, recomputed: Recomputed) -> bool:
        return self.activations.kept(size, recomputed) <= self.room

    @property
    def total(self) -> float:
        """Return the most that a rank holds: for the fullest pass, or for the largest sample if even that is more."""
        fullest = min(self.room, self.activations.kept(self.largest_pack, self.recomputed))
        alone = self.activations.kept(self.largest_sample, self.recomputed_for(self.largest_sample))
        return self.state + self.activations.working + max(fullest, alone)

    @property
    def fits_every_sample(self) -> bool:
        return self.fits(self.largest_sample, self.recomputed_for(self.largest_sample))

    @cached_property
    def recomputed(self) -> Recomputed:
        """Return what every pass recomputes: what the config asks for, and what costs less than more passes would."""
        if not self.layout.communicates_in_every_pass:
            return self._choices[0]
        choices = self._choices
        if self.layout.zero_stage == 3:
            choices = [choice for choice in choices if self.fits(self.largest_sample, choice)] or choices[-1:]
        return min(choices, key=self._time_in_flops)

    def recomputed_for(self, size: PackSize) -> Recomputed:
        """Return what a pass of this size recomputes. It is more than usual only for a sample that does not fit."""
        # ZeRO-3 gathers weights again for what is recomputed, so all ranks must recompute alike.
        if self.fits(size, self.recomputed) or self.layout.zero_stage == 3:
            return self.recomputed
        fitting = [choice for choice in self._choices if self.fits(size, choice)] or self._choices[-1:]
        return min(fitting, key=lambda choice: self.added_flops(size, choice))

    @cached_property
    def splitter(self) -> PackSplitter | None:
        """Return None if every pack fits in one pass."""
        return None if self.fits(self.largest_pack, self.recomputed) else self._splitter_for(self.recomputed)

    def passes(self, recomputed: Recomputed) -> int:
        """Estimate how many passes the largest pack takes. It takes fewer if it has fewer samples."""
        if self.fits(self.largest_pack, recomputed):
            return 1
        splitter = self._splitter_for(recomputed)
        return math.ceil(self.activations.kept(self.largest_pack, recomputed) / splitter.bytes_per_pass)

    def _splitter_for(self, recomputed: Recomputed) -> PackSplitter:
        per_tile = self.activations.vision.kept(recomputed.vision)
        per_token = self.activations.llm.kept(recomputed.llm)
        # A pass without images runs one blank tile.
        bytes_per_pass = max(1, self.room - per_tile)
        return PackSplitter(per_token, per_tile, bytes_per_pass, self.layout.communicates_in_every_pass)

    @cached_property
    def _choices(self) -> list[Recomputed]:
        """List all that the config allows, from the least to the most."""
        engine = self.config.engine
        vision = self._counts(engine.recompute_vision_layers, self.activations.vision.blocks)
        llm = self._counts(engine.recompute_llm_layers, self.activations.llm.blocks)
        return [Recomputed(*pair) for pair in product(vision, llm)]

    def _counts(self, asked: int | None, layers: int) -> range:
        default = self.config.engine.activation_checkpointing
        if asked is None and default == "auto":
            return range(layers + 1)
        if asked is None:
            asked = layers if default else 0
        return range(min(layers, asked), min(layers, asked) + 1)

    def added_flops(self, size: PackSize, recomputed: Recomputed) -> float:
        """Count what recomputing costs, without the LLM's attention, which depends on the samples' lengths."""
        vision_layer = max(1, size.tiles) * vision_layer_flops(self.sizes)
        return recomputed.vision * vision_layer + recomputed.llm * size.tokens * 2 * self.sizes.llm.multiplied

    def _time_in_flops(self, recomputed: Recomputed) -> tuple[float, float]:
        """Estimate how long the largest pack takes, as the FLOPs that the time would do. Ties go to less work."""
        computing = self._flops_of_largest_pack + self.added_flops(self.largest_pack, recomputed)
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
        layout = self.layout
        group = layout.shard_group_size if layout.backend == "fsdp" else self.hardware.ranks
        moved = 4 * self.sizes.count_trained(self.trained)
        if layout.shards_weights:  # They are gathered for the forward pass, and again for the backward pass.
            moved += 2 * layout.dtype.itemsize * self.sizes.count()
        per_byte = _FLOPS_PER_FAR_BYTE if group > self.hardware.ranks_per_node else _FLOPS_PER_NEAR_BYTE
        between_ranks = moved * per_byte * (group - 1) / group
        to_the_host = moved * _FLOPS_PER_FAR_BYTE / group if layout.offload else 0
        return between_ranks + to_the_host

    def describe(self, recomputed: Recomputed) -> str:
        counts = [(recomputed.vision, self.sizes.vision.layers, "ViT"), (recomputed.llm, self.sizes.llm.layers, "LLM")]
        parts = [f"{count} of {layers} {part} layers" for count, layers, part in counts if count]
        return " and ".join(parts) or "no layers"

    def summary(self) -> str:
        """Say how packs will run, such as `in about 2 passes, recomputing no layers`."""
        passes = self.passes(self.recomputed)
        if self.room <= 0:
            split = "one sample at a time"
        else:
            split = "in one pass" if passes == 1 else f"in about {passes} passes"
        text = f"{split}, recomputing {self.describe(self.recomputed)}"
        if (most := self.recomputed_for(self.largest_sample)) != self.recomputed:
            text += f" (up to {self.describe(most)} for a sample that does not fit)"
        return text
