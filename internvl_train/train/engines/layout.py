"""A layout says which engine runs a stage, in what precision, and what it shards."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch

# These are the bytes that each trained parameter needs beside its weight. The optimizer has a master and two moments.
GRADIENT_BYTES = torch.float32.itemsize
MASTER_BYTES = torch.float32.itemsize
OPTIMIZER_BYTES = MASTER_BYTES + 2 * torch.float32.itemsize


@dataclass(frozen=True)
class EngineLayout:
    """These are an engine's settings, with nothing left to `auto`."""

    backend: Literal["ddp", "fsdp", "deepspeed"]
    dtype: torch.dtype
    # It is 0 unless the backend is DeepSpeed.
    zero_stage: int = 0
    # Under FSDP2, this many ranks share one copy of the model.
    shard_group_size: int = 1
    offload: bool = False
    # These are the values of the user's DeepSpeed JSON, by dotted key.
    deepspeed: dict[str, Any] = field(default_factory=dict)

    @property
    def shards_weights(self) -> bool:
        return self.backend == "fsdp" or self.zero_stage == 3

    @property
    def communicates_in_every_pass(self) -> bool:
        """Return whether every pass needs all ranks, so that all of them must run equally many passes."""
        return self.backend == "fsdp" or self.zero_stage >= 2

    def __str__(self) -> str:
        text: str = self.backend
        if self.backend == "fsdp":
            text += f" in groups of {self.shard_group_size}"
        elif self.backend == "deepspeed":
            text += f" ZeRO-{self.zero_stage}"
        if self.offload:
            text += ", offloaded,"
        return f"{text} in {str(self.dtype).removeprefix('torch.')}"
