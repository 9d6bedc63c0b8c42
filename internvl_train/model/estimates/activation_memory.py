"""This module estimates the memory of a pass by running the real blocks, forward and backward, on fake tensors."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from transformers import InternVLVisionConfig, PreTrainedConfig

from internvl_train.config import Config
from internvl_train.data.loader.pack import Pack
from internvl_train.data.loader.pack_shares import share_of
from internvl_train.data.loader.random_packs import random_pack
from internvl_train.data.plan.plan import PackSize
from internvl_train.distributed.sequence_group import SequenceGroup
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.model.estimates.live_bytes import LiveBytes
from internvl_train.model.formats.preprocessing import Preprocessing
from internvl_train.model.layers import has_our_blocks
from internvl_train.model.packed import PackedModel, RecomputedBlocks
from internvl_train.model.prepare import prepare_distillation, prepare_model
from internvl_train.model.shallow import (
    random_model,
    random_pack_format,
    shallow_config,
    shallow_teacher,
    with_dense_llm,
)


@dataclass(frozen=True)
class StackMemory:
    """This holds the bytes that are kept for the backward pass: by the ViT for a tile, or by the LLM for a token."""

    # Only blocks that keep activations count, so a frozen ViT has none.
    blocks: int
    per_block: float
    # A recomputed block keeps only its input.
    per_recomputed_block: float
    # This is all that is kept if no block is recomputed, with what lies before and after the blocks.
    total: float

    def kept(self, recomputed: int) -> float:
        """Return the bytes that are kept if this many blocks are recomputed."""
        freed = recomputed * (self.per_block - self.per_recomputed_block)
        # A recomputed block gets its activations back when the later blocks have let go of theirs, if they kept any.
        restored = self.per_block if recomputed == self.blocks else 0
        return self.total - freed + restored


@dataclass(frozen=True)
class ActivationMemory:
    """This predicts the bytes that a pass of any size needs, beside weights, gradients and optimizer state."""

    vision: StackMemory
    llm: StackMemory
    # This much comes and goes beside what is kept: a chunk of logits, one block's temporaries, one weight's gradient.
    working: float
    # A frozen ViT holds at most this much for a tile, and frees it before the LLM runs. A small LLM may need less.
    frozen_vision_peak: float
    # So many ranks share each pack. All figures are one rank's, for a tile or a token of the whole pack.
    ranks: int = 1
    # Up to so many tiles must stay on one of those ranks, as the ViT sees them together.
    inseparable_tiles: int = 1

    def kept(self, size: PackSize, recomputed: RecomputedBlocks) -> float:
        """Return the bytes that a pass needs beside `working`."""
        # The busiest rank has its share and the rest of a frame. One without any tile runs a blank one.
        busiest_tiles = min(size.tiles, math.ceil(size.tiles / self.ranks) + self.inseparable_tiles - 1)
        tiles = max(1, busiest_tiles) * self.ranks
        kept = tiles * self.vision.kept(recomputed.vision) + size.tokens * self.llm.kept(recomputed.llm)
        return max(kept, tiles * self.frozen_vision_peak - self.working)


def _tiles_run(share: Pack, ranks: int) -> int:
    """Return the tiles of a pack if every rank ran as many as this share has, or else a blank one."""
    return max(1, len(share.tiles)) * ranks


def trace_activations(
    model_config: PreTrainedConfig,
    config: Config,
    largest: PackSize,
    dtype: torch.dtype,
    native: bool,
    teacher: InternVLVisionConfig | None = None,
) -> ActivationMemory:
    """Trace a pack of the `largest` size through two blocks each of the ViT and the LLM, and extrapolate to all."""
    shallow = shallow_config(model_config)
    pack_format = random_pack_format(shallow, has_pairs=config.train.learns_from_pairs)
    pack = random_pack([largest], pack_format, shallow.text_config.vocab_size)

    # Without drop path and shared prefixes, every tile and token runs.
    train_config = config.train.model_copy(update={"drop_path": 0})
    config = config.model_copy(update={"train": train_config})
    pack = replace(pack, run_positions=None, shared_prefix_index=None)
    # Of the ranks that share a pack, the last has the most tiles, and this one's targets.
    ranks = config.engine.sequence_parallel
    pack = share_of(pack, SequenceGroup(ranks, member=ranks - 1))
    if teacher:
        return _trace_distillation(shallow, teacher, model_config, config, pack, dtype, native)
    try:
        trace = _trace_pass(shallow, config, pack, dtype, native)
    except RuntimeError:
        if has_our_blocks(shallow.text_config):
            raise
        # Some of transformers' layers, such as routed experts, need real values to run.
        trace = _trace_pass(with_dense_llm(shallow), config, pack, dtype, native)
    memory = _extrapolate(trace, model_config, pack, ranks)
    if ranks == 1:
        return memory
    highest_limit = max(map(config.data.max_tiles_of, config.data.sources))
    return replace(memory, inseparable_tiles=pack_format.tile.inseparable(highest_limit))


@dataclass
class _ModuleBytes:
    """This holds the live bytes before and after one module's forward pass, and the bytes of its first input."""

    before: int = 0
    after: int = 0
    input: int = 0


@dataclass
class _Trace:
    """This holds the live bytes at several points of the shallow model's pass. Hooks fill it in as the pass runs."""

    model: PackedModel
    first_vision_block: _ModuleBytes = field(default_factory=_ModuleBytes)
    first_llm_block: _ModuleBytes = field(default_factory=_ModuleBytes)
    after_projector: int = 0
    after_forward: int = 0
    peak_until_projector: int = 0
    peak_after_projector: int = 0


def _trace_pass(shallow: PreTrainedConfig, config: Config, pack: Pack, dtype: torch.dtype, native: bool) -> _Trace:
    vlm = random_model(shallow, torch.device("meta"), dtype)
    model = prepare_model(vlm, Preprocessing(), config, Kernels(native=native))
    trace = _Trace(model)
    with _running_on_fake_tensors(model, dtype) as live:
        _add_hooks(trace, live)
        hidden = model(pack)
        trace.after_forward = live.current
        if config.train.learns_from_pairs:
            model.head(hidden, pack.targets).sum().backward()
        else:
            model.head(hidden, pack.targets, pack.weights)[0].backward()
        trace.peak_after_projector = live.peak
    return trace


def _trace_distillation(
    shallow: PreTrainedConfig,
    teacher_config: InternVLVisionConfig,
    model_config: PreTrainedConfig,
    config: Config,
    pack: Pack,
    dtype: torch.dtype,
    native: bool,
) -> ActivationMemory:
    """Do the same for the two ViTs of distillation. Their tokens take nothing."""
    vlm = random_model(shallow, torch.device("meta"), dtype)
    teacher = shallow_teacher(teacher_config, torch.device("meta"), dtype)
    model = prepare_distillation(vlm, Preprocessing(), teacher, config, Kernels(native=native))
    first_block = _ModuleBytes()
    with _running_on_fake_tensors(model, dtype) as live:
        _watch(model.vision.blocks[0], first_block, live)
        distances = model(pack)
        distances.sum().backward()
    ranks = config.engine.sequence_parallel
    tiles = _tiles_run(pack, ranks)
    # All of the peak grows with the tiles, be it the teacher's temporaries or the cosine's gradients.
    per_tile = live.peak / tiles + math.prod(pack.tiles.shape[1:]) / ranks
    layers = model_config.vision_config.num_hidden_layers
    vision = _stack_memory(first_block, tiles, len(model.vision.blocks), per_tile, layers)
    return ActivationMemory(vision, llm=StackMemory(0, 0, 0, 0), working=0, frozen_vision_peak=0, ranks=ranks)


@contextmanager
def _running_on_fake_tensors(model: nn.Module, dtype: torch.dtype) -> Iterator[LiveBytes]:
    with torch.random.fork_rng(devices=[]), FakeTensorMode(allow_non_fake_inputs=True):
        give_empty_weights(model, torch.device("cpu"), dtype)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(_drop_gradient)
        with LiveBytes() as live:
            yield live


def _drop_gradient(parameter: Tensor) -> None:
    """Free a gradient as it arrives, as an engine does by taking it into memory that is counted elsewhere."""
    parameter.grad = None


def _watch(module: nn.Module, module_bytes: _ModuleBytes, live: LiveBytes) -> None:
    def before(_: nn.Module, inputs: tuple[Any, ...]) -> None:
        module_bytes.before = live.current
        module_bytes.input = inputs[0].numel() * inputs[0].itemsize

    def after(*_: Any) -> None:
        module_bytes.after = live.current

    module.register_forward_pre_hook(before)
    module.register_forward_hook(after)


def _add_hooks(trace: _Trace, live: LiveBytes) -> None:
    """Make the model's forward pass fill in `trace`."""

    def after_projector(*_: Any) -> None:
        trace.after_projector = live.current
        trace.peak_until_projector = live.peak
        live.peak = live.current

    _watch(trace.model.vision.blocks[0], trace.first_vision_block, live)
    trace.model.projector.register_forward_hook(after_projector)
    _watch(trace.model.decoder.blocks[0], trace.first_llm_block, live)


def _extrapolate(trace: _Trace, model_config: PreTrainedConfig, pack: Pack, ranks: int) -> ActivationMemory:
    """Divide the trace by the pack's tiles and tokens, and add the blocks that the shallow model lacks."""
    model = trace.model
    tiles = _tiles_run(pack, ranks)
    tokens = len(pack.input_ids) * ranks
    # The pack was made before the trace began, so the trace lacks its pixels.
    pixel_bytes = math.prod(pack.tiles.shape[1:]) / ranks
    traced_per_tile = trace.after_projector / tiles + pixel_bytes
    traced_per_token = (trace.after_forward - trace.after_projector) / tokens

    if any(parameter.requires_grad for parameter in model.vision.parameters()):
        vision = _stack_memory(
            trace.first_vision_block,
            traced_items=tiles,
            traced_blocks=len(model.vision.blocks),
            traced_total=traced_per_tile,
            blocks=model_config.vision_config.num_hidden_layers,
        )
        frozen_vision_peak = 0.0
    else:
        block_input = trace.first_vision_block.input / tiles
        vision = StackMemory(blocks=0, per_block=0, per_recomputed_block=block_input, total=traced_per_tile)
        frozen_vision_peak = trace.peak_until_projector / tiles + pixel_bytes

    llm = _stack_memory(
        trace.first_llm_block,
        traced_items=tokens,
        traced_blocks=len(model.decoder.blocks),
        traced_total=traced_per_token,
        blocks=model_config.text_config.num_hidden_layers,
    )
    working = trace.peak_after_projector - trace.after_forward
    return ActivationMemory(vision, llm, working, frozen_vision_peak, ranks)


def _stack_memory(
    first_block: _ModuleBytes, traced_items: int, traced_blocks: int, traced_total: float, blocks: int
) -> StackMemory:
    """Return what `blocks` blocks keep for one item (a tile or a token). `traced_total` is for one item already."""
    per_block = (first_block.after - first_block.before) / traced_items
    return StackMemory(
        blocks=blocks,
        per_block=per_block,
        per_recomputed_block=first_block.input / traced_items,
        total=traced_total + (blocks - traced_blocks) * per_block,
    )


def give_empty_weights(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Replace every parameter and buffer with an empty one, and keep tied parameters tied.

    This is for `FakeTensorMode`, where `to_empty` fails, and where the new tensors take no memory.
    """
    replacements = {
        parameter: nn.Parameter(torch.empty(parameter.shape, dtype=dtype, device=device), parameter.requires_grad)
        for parameter in model.parameters()
    }
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, replacements[parameter])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype, device=device))
