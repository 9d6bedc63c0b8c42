"""Shards are the one form in which every engine shows its state, so that any engine resumes any other's checkpoint."""

from typing import NamedTuple

from torch import Tensor

from internvl_train.model.weight_map import WeightMap


class Shard(NamedTuple):
    """A shard is the stretch of one flattened parameter that this rank updates. It may be empty."""

    start: int
    # These are fp32 views of the engine's own memory: the master `weights`, and Adam's two moments.
    state: dict[str, Tensor]  # each [size]

    @property
    def master(self) -> Tensor:  # [size]
        return self.state["weights"]

    @property
    def size(self) -> int:
        return len(self.master)


def stored_shards(shards: dict[str, Shard], weight_map: WeightMap) -> dict[str, Shard]:
    """Cut the shards of joined parameters into those of their stored tensors, and leave out any padding."""
    stored = {}
    for name, shard in shards.items():
        for piece in weight_map.pieces[name]:
            # The piece lies at low:high within the shard.
            low = min(shard.size, max(0, piece.start - shard.start))
            high = min(shard.size, max(0, piece.stop - shard.start))
            start_in_piece = shard.start + low - piece.start if low < high else 0
            stored[piece.name] = Shard(start_in_piece, {kind: flat[low:high] for kind, flat in shard.state.items()})
    return stored
