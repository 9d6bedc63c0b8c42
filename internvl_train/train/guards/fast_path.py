"""This chooses a stage's kernels, and checks them against the plain ones on the very hardware that will train."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import InternVLVisionConfig, PreTrainedConfig

from internvl_kernels.attention import flash_attention, installed_flash_attention
from internvl_train.config import Config, EngineConfig
from internvl_train.data.loader.pack import Pack
from internvl_train.data.loader.random_packs import random_pack
from internvl_train.data.plan.plan import PackSize
from internvl_train.distributed.context import DistributedContext
from internvl_train.distributed.devices import has_native_kernels
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.model.blocks.vocabulary import ROW_MULTIPLE
from internvl_train.model.formats.preprocessing import Preprocessing
from internvl_train.model.layers import has_our_blocks
from internvl_train.model.packed import PackedModel
from internvl_train.model.shallow import (
    random_model,
    random_pack_format,
    shallow_config,
    shallow_teacher,
    with_dense_llm,
)
from internvl_train.train.engines import EngineLayout
from internvl_train.train.engines.gradient_sums import GradientSums
from internvl_train.train.objectives import Objective
from internvl_train.train.objectives.factory import build_objective
from internvl_train.train.optimizer import trained_parameters
from internvl_train.wording import shortened

PLAIN = Kernels()
# Any one weight's gradient may have this relative error. Rounding gives half of it or less.
TOLERANCES = {"fp32": 1e-3, "bf16": 0.08, "fp8": 0.3}
# The loss must be this many times as close as a gradient.
_LOSS_STRICTNESS = 10
# A gradient below this share of the largest one is zero but for rounding.
_NEGLIGIBLE_SHARE = 1e-5
# This is enough for the loss kernel to loop over a row. The real vocabulary would take gigabytes on every rank.
_VOCABULARY = 16384
_LARGEST_PACK = PackSize(tokens=16384, tiles=48, supervised=4096)
# The check's three samples fill a half, a third and a sixth of its pack.
_SAMPLE_DIVISORS = (2, 3, 6)
_WEIGHT_NOISE = 0.01
_MAX_REASON_LENGTH = 200


def wanted_kernels(engine: EngineConfig, layout: EngineLayout, device: torch.device) -> Kernels:
    """Return the fastest kernels that the config and the device allow. They are not checked yet."""
    on_gpu = device.type == "cuda"
    native = has_native_kernels(device, layout.dtype)
    compiled = on_gpu if engine.compile == "auto" else engine.compile
    return Kernels(
        # ZeRO-3 gathers weights in hooks on every module inside a block.
        compiled=compiled and layout.zero_stage != 3,
        triton_loss=on_gpu and engine.triton_loss is not False,
        native=native,
        flash_version=installed_flash_attention(device) if native else None,
    )


class _LossAndGradients(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]


@dataclass(frozen=True)
class FastPathCheck:
    """The check runs two blocks of each kind, with the real widths and random weights, so it reads no file."""

    model_config: PreTrainedConfig
    config: Config
    layout: EngineLayout
    # Compiled code is tuned to the first sizes that it sees, so these should be a full pass's.
    size: PackSize
    device: torch.device
    teacher_config: InternVLVisionConfig | None = None

    def choose(self, wanted: Kernels, distributed: DistributedContext) -> Kernels:
        """Return the fastest kernels that work on every rank. If those are not the wanted ones, say why."""
        if all(distributed.gather(wanted == PLAIN)):
            return PLAIN
        expected = self.run(PLAIN)
        without_flash = replace(wanted, flash_version=None)
        native_only = Kernels(native=wanted.native)  # torch's own GPU kernels need no compiler.
        # Some candidates may be equal. Each runs once, but is gathered each time, as it may differ on other ranks.
        local_problems: dict[Kernels, str | None] = {PLAIN: None}
        first_problem = None
        for kernels in (wanted, without_flash, native_only, PLAIN):
            if kernels not in local_problems:
                local_problems[kernels] = self.problem_with(kernels, expected)
            problems = [problem for problem in distributed.gather(local_problems[kernels]) if problem]
            if not problems:
                break
            first_problem = first_problem or problems[0]
            torch.compiler.reset()
        if first_problem:
            fallback = _describe_fallback(kernels, wanted)
            distributed.print_on_main(
                f"  The fast path {first_problem}, so this stage runs {fallback}, which is slower."
            )
        return kernels

    def problem_with(self, kernels: Kernels, expected: _LossAndGradients) -> str | None:
        """Return what is wrong with these kernels on this rank, as words that follow "The fast path", or None."""
        try:
            actual = self.run(kernels)
        except Exception as error:  # Compilers and kernels raise errors of any kind.
            first_paragraph = str(error).strip().partition("\n\n")[0]
            reason = shortened(" ".join(first_paragraph.split()), _MAX_REASON_LENGTH)
            return f"cannot run here ({type(error).__name__}: {reason})"
        errors = relative_errors(actual, expected)
        worst = max(errors, key=lambda name: errors[name])
        if errors[worst] > self.tolerance:
            return f"disagrees with the plain one (in {worst})"
        return None

    @property
    def tolerance(self) -> float:
        if self.config.engine.precision == "fp8":
            return TOLERANCES["fp8"]
        return TOLERANCES["fp32" if self.layout.dtype == torch.float32 else "bf16"]

    def run(self, kernels: Kernels) -> _LossAndGradients:
        """Return one pack's loss and gradients, on the same weights and pack in every call."""
        shallow = self._shallow_config()
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(0)
            objective = self._random_objective(shallow, kernels)
            model = objective.model
            pack = self._random_pack(shallow)
            if isinstance(model, PackedModel):  # With so small a vocabulary, all positions would fit in one chunk.
                model.head.chunk_size = math.ceil(len(pack.targets) / 2)
            trained = trained_parameters(model)
            gradient_sums = None
            if self.layout.backend == "ddp" and kernels != PLAIN:  # Adding to these sums is part of DDP's fast path.
                gradient_sums = GradientSums(list(trained.values()))
            try:
                with flash_attention(kernels.flash_version):
                    loss = objective.smooth_loss(pack)
                    loss.backward()
            finally:
                if gradient_sums:
                    gradient_sums.close()
        gradients = gradient_sums.sums if gradient_sums else [parameter.grad for parameter in trained.values()]
        by_name = {name: gradient for name, gradient in zip(trained, gradients, strict=True) if gradient is not None}
        return _LossAndGradients(loss.item(), by_name)

    def _shallow_config(self) -> PreTrainedConfig:
        shallow = shallow_config(self.model_config)
        if not has_our_blocks(shallow.text_config):
            # Of our code it runs only the attention and the head, and rounding could send a token to another expert.
            shallow = with_dense_llm(shallow)
        llm = shallow.text_config
        # The remainder gives the head the same padding as the real one.
        llm.vocab_size = min(llm.vocab_size, _VOCABULARY + llm.vocab_size % ROW_MULTIPLE)
        llm.pad_token_id = None
        return shallow

    def _random_objective(self, shallow: PreTrainedConfig, kernels: Kernels) -> Objective:
        vlm = random_model(shallow, self.device, self.layout.dtype)
        teacher = shallow_teacher(self.teacher_config, self.device, self.layout.dtype) if self.teacher_config else None
        objective = build_objective(vlm, Preprocessing(), teacher, self.config, kernels)
        model = objective.model
        model.load_unsharded(self.device, self.layout.dtype)
        for parameter in model.parameters():
            # Biases and adapters start at zero, which would hide a fault in what they multiply.
            parameter.data.add_(torch.randn_like(parameter), alpha=_WEIGHT_NOISE)
        if not self.layout.shards_weights:
            model.quantize_frozen()
        return objective

    def _random_pack(self, shallow: PreTrainedConfig) -> Pack:
        pack_format = random_pack_format(shallow, has_pairs=self.config.train.learns_from_pairs)
        pack_tokens = min(self.size.tokens, _LARGEST_PACK.tokens)
        pack_tiles = min(self.size.tiles, _LARGEST_PACK.tiles * pack_format.tile.per_unit)
        pack_supervised = min(self.size.supervised, _LARGEST_PACK.supervised)
        samples = []
        for divisor in _SAMPLE_DIVISORS:
            # Even the smallest pass must have several tiles here, or the ViT would run uncompiled, and so unchecked.
            tiles = max(1, math.ceil(pack_tiles / divisor))
            fewest_tokens = tiles * pack_format.tile.tokens + 2  # A text token stands on each side of the images.
            tokens = max(math.ceil(pack_tokens / divisor), fewest_tokens)
            samples.append(PackSize(tokens, tiles, math.ceil(pack_supervised / divisor)))
        return random_pack(samples, pack_format, shallow.text_config.vocab_size).to(self.device)


def _describe_fallback(kernels: Kernels, wanted: Kernels) -> str:
    if kernels == PLAIN:
        return "on the plain path"
    return "without flash-attn" if kernels == replace(wanted, flash_version=None) else "uncompiled"


def relative_errors(actual: _LossAndGradients, expected: _LossAndGradients) -> dict[str, float]:
    """Return the relative error of each gradient, and that of the loss times its strictness. A NaN is infinite."""
    norms = {name: gradient.float().norm().item() for name, gradient in expected.gradients.items()}
    negligible_norm = _NEGLIGIBLE_SHARE * max(norms.values())
    errors = {"the loss": _LOSS_STRICTNESS * abs(actual.loss / expected.loss - 1)}
    for name, gradient in expected.gradients.items():
        distance = (actual.gradients.get(name, 0) - gradient.float()).norm().item()
        errors[f"the gradient of {name}"] = distance / (norms[name] + negligible_norm)
    return {name: math.inf if math.isnan(error) else error for name, error in errors.items()}
