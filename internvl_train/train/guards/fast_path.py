"""Chooses a stage's kernels, and checks them against the plain ones on this very hardware before anything trains."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import InternVLConfig

from internvl_kernels.attention import flash_attention, installed_flash_attention
from internvl_train.config import Config, EngineConfig
from internvl_train.data.loader.pack import Pack
from internvl_train.data.loader.random_packs import random_pack
from internvl_train.data.plan.plan import PackSize
from internvl_train.distributed.context import DistributedContext
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.model.blocks.vocabulary import ROW_MULTIPLE
from internvl_train.model.formats.layouts import Preprocessing
from internvl_train.model.layers import has_our_blocks
from internvl_train.model.prepare import prepare_model
from internvl_train.model.shallow import random_model, random_pack_format, shallow_config, with_dense_llm
from internvl_train.train.engines import EngineLayout
from internvl_train.train.engines.gradient_sums import GradientSums
from internvl_train.train.objectives.supervised import SupervisedObjective
from internvl_train.train.optimizer import trained_parameters
from internvl_train.wording import shortened

PLAIN = Kernels()
# The relative error that any one weight's gradient may have. Rounding gives half of it or less, and the loss
# must be ten times as close.
TOLERANCES = {"fp32": 1e-3, "bf16": 0.08, "fp8": 0.3}
# Enough for the loss kernel to loop over a row. The real one would take gigabytes on every rank.
_VOCABULARY = 16384
_LARGEST_PACK = PackSize(tokens=16384, tiles=48, supervised=4096)


def has_native_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 0)


def wanted_kernels(engine: EngineConfig, layout: EngineLayout, device: torch.device) -> Kernels:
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


def _lacking(kernels: Kernels, wanted: Kernels) -> str:
    if kernels == PLAIN:
        return "on the plain path"
    return "without flash-attn" if kernels == replace(wanted, flash_version=None) else "uncompiled"


class _Outcome(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]


@dataclass(frozen=True)
class FastPathCheck:
    """It runs two blocks of each kind, with the real widths and random weights, so it reads no file."""

    model_config: InternVLConfig
    config: Config
    layout: EngineLayout
    # Compiled code is tuned to the first sizes that it sees, so these should be a full pass's.
    size: PackSize
    device: torch.device

    def choose(self, wanted: Kernels, distributed: DistributedContext) -> Kernels:
        """Return the fastest kernels that work on every rank. If those are not the wanted ones, say why."""
        if all(distributed.gather(wanted == PLAIN)):
            return PLAIN
        expected = self.run(PLAIN)
        problems: dict[Kernels, str | None] = {PLAIN: None}
        first_problem = None
        # The third is torch's own GPU kernels, which need no compiler.
        for kernels in (wanted, replace(wanted, flash_version=None), Kernels(native=wanted.native), PLAIN):
            if kernels not in problems:
                problems[kernels] = self.problem_with(kernels, expected)
            problem = next(filter(None, distributed.gather(problems[kernels])), None)
            if problem is None:
                break
            first_problem = first_problem or problem
            torch.compiler.reset()
        if first_problem:
            distributed.print_on_main(
                f"  The fast path {first_problem}, so this stage runs {_lacking(kernels, wanted)}, which is slower."
            )
        return kernels

    def problem_with(self, kernels: Kernels, expected: _Outcome) -> str | None:
        try:
            found = self.run(kernels)
        except Exception as error:  # Compilers and kernels raise errors of any kind.
            reason = shortened(" ".join(str(error).strip().partition("\n\n")[0].split()), 200)
            return f"cannot run here ({type(error).__name__}: {reason})"
        name, difference = max(differences(found, expected).items(), key=lambda item: item[1])
        if difference > self.tolerance:
            return f"disagrees with the plain one (in {name})"
        return None

    @property
    def tolerance(self) -> float:
        if self.config.engine.precision == "fp8":
            return TOLERANCES["fp8"]
        return TOLERANCES["fp32" if self.layout.dtype == torch.float32 else "bf16"]

    def run(self, kernels: Kernels) -> _Outcome:
        """Take one pack's loss and gradients, on the same weights in every call."""
        shallow = self._shallow_config()
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(0)
            vlm = random_model(shallow, self.device, self.layout.dtype)
            model = prepare_model(vlm, Preprocessing(), self.config, kernels)
            model.load_whole(self.device, self.layout.dtype)
            for parameter in model.parameters():
                # Biases and adapters start at zero, which would hide a fault in what they multiply.
                parameter.data.add_(torch.randn_like(parameter), alpha=0.01)
            if not self.layout.shards_weights:
                model.quantize_frozen()
            pack = self._pack(shallow)
            # With so few words, all positions would fit in one chunk.
            model.head.chunk_size = math.ceil(len(pack.targets) / 2)
            trained = trained_parameters(model)
            sums = GradientSums(list(trained.values())) if self.layout.backend == "ddp" and kernels != PLAIN else None
            try:
                with flash_attention(kernels.flash_version):
                    loss = SupervisedObjective(model, "square")(pack).loss_sum
                    loss.backward()
            finally:
                if sums:
                    sums.close()
        gradients = sums.sums if sums else [parameter.grad for parameter in trained.values()]
        named = zip(trained, gradients, strict=True)
        return _Outcome(loss.item(), {name: gradient for name, gradient in named if gradient is not None})

    def _shallow_config(self) -> InternVLConfig:
        shallow = shallow_config(self.model_config)
        if not has_our_blocks(shallow.text_config):
            # Of our code it runs only the attention and the head, and rounding could send a token to another expert.
            shallow = with_dense_llm(shallow)
        llm = shallow.text_config
        llm.vocab_size = min(llm.vocab_size, _VOCABULARY + llm.vocab_size % ROW_MULTIPLE)  # With the same padding.
        llm.pad_token_id = None
        return shallow

    def _pack(self, shallow: InternVLConfig) -> Pack:
        whole = PackSize(*map(min, self.size, _LARGEST_PACK))
        samples = []
        for divisor in (2, 3, 6):
            tokens, tiles, supervised = (math.ceil(part / divisor) for part in whole)
            # Even the smallest pass must have several tiles here, or the ViT would run uncompiled, and so unchecked.
            tiles = max(1, tiles)
            samples.append(PackSize(max(tokens, tiles * shallow.image_seq_length + 2), tiles, supervised))
        return random_pack(samples, random_pack_format(shallow), shallow.text_config.vocab_size).to(self.device)


def differences(found: _Outcome, expected: _Outcome) -> dict[str, float]:
    """Return the relative error of each gradient, and ten times that of the loss. A NaN counts as infinite."""
    norms = {name: gradient.float().norm().item() for name, gradient in expected.gradients.items()}
    # For gradients that are zero but for rounding.
    floor = 1e-5 * max(norms.values())
    errors = {"the loss": 10 * abs(found.loss / expected.loss - 1)}
    for name, gradient in expected.gradients.items():
        error = (found.gradients.get(name, 0) - gradient.float()).norm().item()
        errors[f"the gradient of {name}"] = error / (norms[name] + floor)
    return {name: math.inf if math.isnan(error) else error for name, error in errors.items()}
