"""What a rank will hold, and the least recomputation with which that fits."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

from internvl_train.config import Config
from internvl_train.config.recipe import Trained
from internvl_train.data.plan import PackSize
from internvl_train.model.activations import Activations
from internvl_train.model.flops import vision_layer_flops
from internvl_train.model.sizes import Sizes
from internvl_train.model.trainable import Recomputed
from internvl_train.train.engines import Layout
from internvl_train.train.engines.choice import Hardware, state_bytes

# Of a device's memory. The rest is for the driver, for communication and for the gaps between tensors.
SHARE_FOR_TENSORS = 0.8
# DeepSpeed's, under ZeRO-1 and 2.
_BUCKET_ELEMENTS = 5e8


@dataclass(frozen=True)
class Footprint:
    """In bytes of tensors, while gradients are being accumulated."""

    config: Config
    sizes: Sizes
    pack: PackSize
    layout: Layout
    hardware: Hardware

    @cached_property
    def trained(self) -> Trained:
        return Trained.of(self.config)

    @property
    def is_fused(self) -> bool:
        # ZeRO-3 gathers weights in hooks on every module inside a layer.
        return self.config.engine.compile and self.layout.zero_stage != 3

    @cached_property
    def activations(self) -> Activations:
        number = self.layout.dtype.itemsize
        autocast = self.layout.backend == "ddp" and number < 4
        return Activations(self.sizes, self.trained, self.pack, number, autocast, self.is_fused)

    @cached_property
    def state(self) -> float:
        """Weights, gradients and Adam's state, with what the engine gathers and reduces at one time."""
        layout, sizes, number, ranks = self.layout, self.sizes, self.layout.dtype.itemsize, self.hardware.ranks
        trained = sizes.count_trained(self.trained)
        held = state_bytes(layout, sizes.count(), trained, ranks)
        if layout.backend == "ddp":
            return held
        if layout.backend == "deepspeed" and layout.zero_stage < 3:
            return held - layout.offload * 12 * trained / ranks + number * min(trained, _BUCKET_ELEMENTS)
        layers = {"vision": sizes.vision.layer_parameters, "llm": sizes.llm.layer_parameters}
        reduced = max(layers.get(part, 0) for part in (*self.trained.whole, "projector")) * (number + 4)
        gathered = number * (sizes.vocabulary * sizes.llm.width + 3 * max(layers.values()))
        return held * (not layout.offload) + gathered + reduced

    def total(self, recomputed: Recomputed) -> float:
        return self.state + self.activations.peak(recomputed)

    def fits(self, recomputed: Recomputed) -> bool:
        return self.total(recomputed) <= SHARE_FOR_TENSORS * self.hardware.bytes_per_rank

    def recomputed(self) -> Recomputed:
        """Of what the config leaves open, the choice that fits with the fewest FLOPs. If none fits, the smallest."""
        engine, sizes = self.config.engine, self.sizes
        vision = self._counts(engine.recompute_vision_layers, sizes.vision.layers * self.trained.touches("vision"))
        choices = [
            Recomputed(*pair) for pair in product(vision, self._counts(engine.recompute_llm_layers, sizes.llm.layers))
        ]
        return next(filter(self.fits, sorted(choices, key=self.added_flops)), choices[-1])

    def _counts(self, asked: int | None, layers: int) -> range:
        default = self.config.engine.activation_checkpointing
        if asked is None and default == "auto":
            return range(layers + 1)
        count = min(layers, layers * (default is True) if asked is None else asked)
        return range(count, count + 1)

    def added_flops(self, recomputed: Recomputed) -> float:
        """Without the LLM's attention, which depends on the samples' lengths."""
        vision_layer = max(1, self.pack.tiles) * vision_layer_flops(self.sizes)
        return recomputed.vision * vision_layer + recomputed.llm * self.pack.tokens * 2 * self.sizes.llm.multiplied

    def describe(self, recomputed: Recomputed) -> str:
        counts = [(recomputed.vision, self.sizes.vision.layers, "ViT"), (recomputed.llm, self.sizes.llm.layers, "LLM")]
        return " and ".join(f"{own} of {layers} {part} layers" for own, layers, part in counts if own) or "no layers"
