"""Running out of memory: at the start, and with advice."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from internvl_train.config import Config
from internvl_train.data.loader import Pack
from internvl_train.data.plan import Plan
from internvl_train.data.tables import Table
from internvl_train.errors import UserError
from internvl_train.model.blueprint import Blueprint
from internvl_train.train.engines import Engine, Layout
from internvl_train.train.optimizer import set_learning_rate, set_update_count


def heaviest_pack(plan: Plan, blueprint: Blueprint, vit_trains: bool) -> int:
    """By its activations, which grow with positions, width and the layers that keep them."""
    llm, vit = blueprint.config.text_config, blueprint.config.vision_config
    patches = (blueprint.tile_size // vit.patch_size[0]) ** 2
    per_tile = patches * vit.hidden_size * (vit.num_hidden_layers if vit_trains else 1)
    return plan.costliest_pack(llm.hidden_size * llm.num_hidden_layers, per_tile)


def blank_pack(entries: Table, blueprint: Blueprint) -> Pack:
    """Of the same sizes as those samples, without reading them."""
    lengths, tiles = entries["tokens"].tolist() or [1], int(entries["tiles"].sum())
    ids = torch.arange(sum(lengths)) % blueprint.config.text_config.vocab_size
    supervised = torch.arange(int(entries["supervised"].sum()))
    tensors = {
        "input_ids": ids,
        "position_ids": torch.cat([torch.arange(length) for length in lengths]),
        "tiles": torch.zeros(tiles, 3, blueprint.tile_size, blueprint.tile_size, dtype=torch.uint8),
        "image_positions": torch.arange(tiles * blueprint.tokens_per_tile),
        "predicting_positions": supervised,
        "targets": ids[supervised],
        "weights": torch.ones(len(supervised)),
    }
    return Pack(tensors, lengths, 0, entries, sum(lengths), [])


def try_pack(engine: Engine, entries: Table, blueprint: Blueprint, accumulates: bool) -> None:
    """A whole step that changes nothing, on an optimizer that has not stepped yet: its gradient and rate are zero."""
    set_learning_rate(engine.optimizer, 0)
    if accumulates:  # The earlier packs' gradients are then in memory too, where a first step has put them.
        engine.backward(empty := blank_pack(entries[:0], blueprint), scale=0, last=True)
        engine.step(rescale=1)
        engine.backward(empty, scale=0, last=False)
    engine.backward(blank_pack(entries, blueprint), scale=0, last=True)
    engine.step(rescale=1)
    set_update_count(engine.optimizer, 0)


@contextmanager
def advising(during: str, config: Config, layout: Layout, started: bool) -> Iterator[None]:
    """`started` says that there is a checkpoint, after which the packs cannot change."""
    try:
        yield
    except RuntimeError as error:
        # On a CPU, torch has no class for it.
        if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        data, counts = config.data, (config.engine.recompute_vision_layers, config.engine.recompute_llm_layers)
        sharding = "engine.zero_stage=3" if layout.backend == "deepspeed" else "engine.backend=fsdp"
        fixes = {
            f"lower data.pack_tokens ({data.pack_tokens:,}) or data.pack_tiles ({data.pack_tiles:,})": not started,
            "set engine.activation_checkpointing=true": config.engine.activation_checkpointing is not True,
            "raise engine.recompute_vision_layers or engine.recompute_llm_layers": counts != (None, None),
            f"shard over more ranks ({sharding})": True,
            "set engine.offload=true": not layout.offload,
        }
        raise UserError(
            f"Out of memory {during}, with {layout}: {'. '.join(str(error).split('. ')[:2])}.\n"
            f"To make room, {', or '.join(filter(fixes.get, fixes))}."
        ) from None
