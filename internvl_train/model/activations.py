"""The memory that one pack takes, from what each of transformers' operations keeps for the backward pass."""

from dataclasses import dataclass

from internvl_kernels.attention import REPEATS_KEY_HEADS
from internvl_kernels.head_loss import LOGITS_PER_CHUNK
from internvl_train.config.recipe import Trained
from internvl_train.data.plan import PackSize
from internvl_train.model.sizes import Sizes, Stack
from internvl_train.model.trainable import Recomputed


@dataclass(frozen=True)
class Activations:
    """All figures are bytes."""

    sizes: Sizes
    trained: Trained
    pack: PackSize
    # Of a number in the precision that is computed in.
    number: int
    # Trained weights, and so the stream between their layers, are then fp32, and are cast for each pack.
    autocast: bool
    # A compiled layer makes the inner values of its norms and its SwiGLU again.
    fused: bool

    def kept(self, recomputed: Recomputed) -> float:
        """When the forward pass reaches the head."""
        sizes, pack, number = self.sizes, self.pack, self.number
        casts = number * sizes.count_trained(self.trained) * self.autocast
        if "embeddings" in self.trained.whole:  # Embeddings are looked up, and the head's cast is gone by then.
            casts -= number * sizes.vocabulary * sizes.llm.width * (2 - sizes.is_tied) * self.autocast
        projector = 4 * sizes.vision.width * (self._stream("projector") + number) + 2 * number * sizes.llm.width
        llm = self._stack("llm", sizes.llm, self._llm_layer(), recomputed.llm) + self._norm("llm", sizes.llm)
        if sizes.skipped_in_last_layer and recomputed.llm < sizes.llm.layers:
            llm -= self._llm_mlp() * (1 - pack.supervised / pack.tokens)
        return (
            casts + self._vision_kept(recomputed) + pack.tiles * sizes.tokens_per_tile * projector + pack.tokens * llm
        )

    def peak(self, recomputed: Recomputed) -> float:
        sizes, pack, kept = self.sizes, self.pack, self.kept(recomputed)
        # Recomputed layers come last in the backward pass, when the others' activations are gone.
        llm = self._working("llm", sizes.llm) + self._llm_layer() * (recomputed.llm == sizes.llm.layers)
        # The tiles stay as uint8, and normalising them takes two copies in fp32.
        normalising = 8 * self._pixels
        return self._pixels + max(
            kept + self._head(), kept + pack.tokens * llm, self._in_vision(recomputed), normalising
        )

    def _in_vision(self, recomputed: Recomputed) -> float:
        vision, kept = self.sizes.vision, self._vision_kept(recomputed)
        # While the ViT runs, its input exists in fp32 and in the precision that it computes in.
        forward = self._pixels * (4 + (self.number < 4) * self.number - (kept > 0) * self.number)
        backward = self._patches * self._vision_layer() * (recomputed.vision == vision.layers)
        return kept + self._patches * self._working("vision", vision) + max(forward, backward)

    @property
    def _pixels(self) -> int:
        return max(1, self.pack.tiles) * 3 * self.sizes.tile_size**2

    @property
    def _patches(self) -> int:
        return max(1, self.pack.tiles) * self.sizes.positions_per_tile

    def _stream(self, part: str) -> int:
        return 4 if self.autocast and ("embeddings" if part == "llm" else part) in self.trained.whole else self.number

    def _stack(self, part: str, stack: Stack, layer: float, recomputed: int) -> float:
        return recomputed * self._stream(part) * stack.width + (stack.layers - recomputed) * layer

    def _vision_kept(self, recomputed: Recomputed) -> float:
        if not self.trained.touches("vision"):
            return 0
        layers = self._stack("vision", self.sizes.vision, self._vision_layer(), recomputed.vision)
        return self._pixels * self.number + self._patches * layers

    # The rest is for one position.

    def _norm(self, part: str, stack: Stack) -> float:
        return stack.width * (self._rms_norm(part, self._stream(part)) if stack.has_rms_norm else self._stream(part))

    def _rms_norm(self, part: str, given: int) -> int:
        """For one element: transformers' keeps an fp32 copy, and what its weight is multiplied with."""
        return given if self.fused else 4 + given * (part in self.trained.whole)

    def _inputs(self, part: str, stack: Stack) -> float:
        """A product keeps its input only if its weight trains."""
        return self.trained.touches(part) * self.number * stack.width

    def _attention(self, part: str, stack: Stack) -> float:
        heads = stack.query_width + stack.key_width
        norms = stack.has_qk_norm * heads * self._rms_norm(part, self.number)
        return self._norm(part, stack) + self._inputs(part, stack) + norms + 2 * self.number * heads

    def _llm_mlp(self) -> float:
        llm = self.sizes.llm
        return self._inputs("llm", llm) + self.number * llm.mlp_width * (3 - self.fused + self.trained.touches("llm"))

    def _llm_layer(self) -> float:
        llm = self.sizes.llm
        # Without a varlen kernel, which fp32 has none of, the samples' outputs are joined in a copy.
        joined = (self.trained.touches("llm") and self.number == 4) * self.number * llm.query_width
        repeated = (REPEATS_KEY_HEADS and self.number < 4) * 2 * self.number * (llm.query_width - llm.key_width)
        return self._attention("llm", llm) + repeated + joined + self._norm("llm", llm) + self._llm_mlp()

    def _vision_layer(self) -> float:
        vision = self.sizes.vision
        mlp = self._norm("vision", vision) + self._inputs("vision", vision) + 2 * self.number * vision.mlp_width
        return self._attention("vision", vision) + mlp + 2 * self.number * vision.width

    def _working(self, part: str, stack: Stack) -> float:
        """What comes and goes inside one layer."""
        return (2 + (part in self.trained.ranks)) * self.number * stack.mlp_width + 3 * self._stream(part) * stack.width

    def _head(self) -> float:
        sizes, number, supervised = self.sizes, self.number, self.pack.supervised
        logits = min(supervised * sizes.vocabulary, LOGITS_PER_CHUNK) * (4 if number == 4 else 4 + number)
        # Its gradient in fp32, a chunk's part of that, and its cast.
        head = ("embeddings" in self.trained.whole) * (4 + (number < 4) * number + self.autocast * number)
        return logits + head * sizes.vocabulary * sizes.llm.width + supervised * sizes.llm.width * (8 + number)
