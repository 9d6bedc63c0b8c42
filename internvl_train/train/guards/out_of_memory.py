"""This turns running out of memory into an error that names the settings that would make room."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from internvl_train.config import Config
from internvl_train.errors import UserError
from internvl_train.train.engines import EngineLayout


@contextmanager
def explaining_out_of_memory(during: str, config: Config, layout: EngineLayout, has_checkpoint: bool) -> Iterator[None]:
    """Raise a `UserError` with advice if memory runs out. `during` completes "Out of memory ..."."""
    try:
        yield
    except RuntimeError as error:
        # On a CPU, torch has no exception type for it, so this matches torch's text.
        if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        first_sentences = ". ".join(str(error).split(". ")[:2])
        fixes = ", or ".join(_ways_to_make_room(config, layout, has_checkpoint))
        raise UserError(f"Out of memory {during}, with {layout}: {first_sentences}.\nTo make room, {fixes}.") from None


def _ways_to_make_room(config: Config, layout: EngineLayout, has_checkpoint: bool) -> list[str]:
    data = config.data
    engine = config.engine
    fixes = []
    if not has_checkpoint:  # After a checkpoint, the packs cannot change.
        fixes.append(f"lower data.pack_tokens ({data.pack_tokens:,}) or data.pack_tiles ({data.pack_tiles:,})")
    if engine.activation_checkpointing is not True:
        fixes.append("set engine.activation_checkpointing=true")
    if engine.recompute_vision_layers is not None or engine.recompute_llm_layers is not None:
        fixes.append("raise engine.recompute_vision_layers or engine.recompute_llm_layers")
    sharding = "engine.zero_stage=3" if layout.backend == "deepspeed" else "engine.backend=fsdp"
    fixes.append(f"shard over more ranks ({sharding})")
    fixes.append("share each pack among more ranks (engine.sequence_parallel)")
    if not layout.offload:
        fixes.append("set engine.offload=true")
    return fixes
