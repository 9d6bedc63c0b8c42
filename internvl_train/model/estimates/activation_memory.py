"""The memory that a pass takes. It comes from running the real blocks, forward and backward, on fake tensors."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from transformers import InternVLConfig

from internvl_train.config import Config
from internvl_train.data.loader.pack import Pack
from internvl_train.data.loader.random_packs import random_pack
from internvl_train.data.plan.plan import PackSize
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.model.estimates.live_bytes import LiveBytes
from internvl_train.model.formats.layouts import Preprocessing
from internvl_train.model.layers import has_our_blocks
from internvl_train.model.packed import PackedModel, Recomputed
from internvl_train.model.prepare import prepare_model
from internvl_train.model.shallow import random_model, random_pack_format, shallow_config, with_dense_llm


@dataclass(frozen=True)
class StackMemory:
    """What the ViT keeps for the backward pass for one tile, or the LLM for one token. All figures are bytes."""

    blocks: int
    # What one block keeps, and what it keeps if it is recomputed: its input.
    per_block: float
    per_recomputed_block: float
    # All that the stack keeps if no block is recomputed, with what lies before and after the blocks.
    total: float

    def kept(self, recomputed: int) -> float:
        freed = recomputed * (self.per_block - self.per_recomputed_block)
        # A recomputed block gets its activations back when the later blocks have let go of theirs, if they kept any.
        restored = self.per_block if recomputed == self.blocks else 0
        return self.total - freed + restored


@dataclass(frozen=True)
class ActivationMemory:
    vision: StackMemory
    llm: StackMemory
    # What comes and goes beside that: a chunk of logits, one block's temporaries, one weight's gradient.
    working: float
    # The most that a frozen ViT holds for a tile, and lets go before the LLM runs. A small LLM may need less.
    vision_peak: float

    def kept(self, size: PackSize, recomputed: Recomputed) -> float:
        """Return what a pass needs beside `working`."""
        tiles = max(1, size.tiles)  # A pass without images runs one blank tile.
        kept = tiles * self.vision.kept(recomputed.vision) + size.tokens * self.llm.kept(recomputed.llm)
        return max(kept, tiles * self.vision_peak - self.working)


def trace_activations(
    model_config: InternVLConfig, config: Config, largest: PackSize, dtype: torch.dtype, native: bool
) -> ActivationMemory:
    """Trace a pack of the `largest` size through two blocks of each stack, and count the others as their like."""
    shallow = shallow_config(model_config)
    pack = random_pack([largest], random_pack_format(shallow), shallow.text_config.vocab_size)
    # Without drop path and shortcuts, every tile and token runs.
    config = config.model_copy(update={"train": config.train.model_copy(update={"drop_path": 0})})
    pack = replace(pack, run_positions=None, shared_prefix_index=None)
    try:
        return _trace(shallow, model_config, config, pack, dtype, native)
    except RuntimeError:
        if has_our_blocks(shallow.text_config):
            raise
        # Some of transformers' layers, such as routed experts, need real values to run.
        return _trace(with_dense_llm(shallow), model_config, config, pack, dtype, native)


def _trace(
    shallow: InternVLConfig, whole: InternVLConfig, config: Config, pack: Pack, dtype: torch.dtype, native: bool
) -> ActivationMemory:
    vlm = random_model(shallow, torch.device("meta"), dtype)
    model = prepare_model(vlm, Preprocessing(), config, Kernels(native=native))
    with torch.random.fork_rng(devices=[]), FakeTensorMode(allow_non_fake_inputs=True):
        give_empty_weights(model, torch.device("cpu"), dtype)
        for parameter in model.parameters():
            if parameter.requires_grad:  # An engine takes each gradient as it arrives, into memory of its own.
                parameter.register_post_accumulate_grad_hook(lambda tensor: setattr(tensor, "grad", None))
        with LiveBytes() as live:
            marks = _mark_live_bytes(model, live)
            hidden = model(pack)
            kept = live.now
            model.head(hidden, pack.targets, pack.weights)[0].backward()

    tiles = max(1, len(pack.tiles))
    tokens = len(pack.input_ids)
    vision_trains = any(parameter.requires_grad for parameter in model.vision.parameters())
    pixels = 3 * pack.tiles.shape[-1] ** 2
    vision = _stack(
        blocks=whole.vision_config.num_hidden_layers if vision_trains else 0,
        traced_blocks=len(model.vision.blocks) if vision_trains else 0,
        per_block=(marks["after vision block"] - marks["before vision block"]) / tiles if vision_trains else 0,
        block_input=marks["vision block input"] / tiles,
        traced_total=marks["after projector"] / tiles + pixels,
    )
    llm = _stack(
        blocks=whole.text_config.num_hidden_layers,
        traced_blocks=len(model.decoder.blocks),
        per_block=(marks["after llm block"] - marks["before llm block"]) / tokens,
        block_input=marks["llm block input"] / tokens,
        traced_total=(kept - marks["after projector"]) / tokens,
    )
    vision_peak = 0 if vision_trains else marks["vision peak"] / tiles + pixels
    return ActivationMemory(vision, llm, working=live.peak - kept, vision_peak=vision_peak)


def give_empty_weights(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Replace every parameter and buffer. Under `FakeTensorMode`, where `to_empty` fails, they take no memory."""
    parameters = {
        old: nn.Parameter(torch.empty(old.shape, dtype=dtype, device=device), old.requires_grad)
        for old in model.parameters()
    }
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, parameters[parameter])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype, device=device))


def _stack(blocks: int, traced_blocks: int, per_block: float, block_input: float, traced_total: float) -> StackMemory:
    return StackMemory(blocks, per_block, block_input, traced_total + (blocks - traced_blocks) * per_block)


def _mark_live_bytes(model: PackedModel, live: LiveBytes) -> dict[str, int]:
    """Return a dict that the forward pass will fill, with the bytes that are alive at some of its places."""
    marks = {}

    def watch(name: str, module: nn.Module) -> None:
        def before(_: Any, inputs: tuple[Any, ...]) -> None:
            marks[f"before {name}"] = live.now
            marks[f"{name} input"] = inputs[0].numel() * inputs[0].itemsize

        def after(*_: Any) -> None:
            marks[f"after {name}"] = live.now

        module.register_forward_pre_hook(before)
        module.register_forward_hook(after)

    def end_vision(*_: Any) -> None:
        marks["vision peak"] = live.peak
        live.peak = live.now

    model.projector.register_forward_hook(end_vision)
    watch("vision block", model.vision.blocks[0])
    watch("projector", model.projector)
    watch("llm block", model.decoder.blocks[0])
    return marks
