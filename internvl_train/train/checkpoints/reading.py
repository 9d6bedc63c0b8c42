"""This finds the newest intact checkpoint, and reads from it only what this rank holds."""

import uuid
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from internvl_train.distributed.context import DistributedContext
from internvl_train.errors import DamagedFile, UserError
from internvl_train.io.progress import print_line
from internvl_train.model.formats.checkpoints import (
    CHECKPOINTS,
    Manifest,
    check_file,
    checkpoint_path,
    read_manifest,
    saved_steps,
    shard_file,
    tensor_key,
)
from internvl_train.model.weight_map import Shapes
from internvl_train.train.engines import Engine
from internvl_train.train.optimizer import set_update_count


class Checkpoint(NamedTuple):
    """This is a checkpoint whose files match their checksums."""

    folder: Path
    manifest: Manifest


def open_checkpoint(folder: Path, distributed: DistributedContext) -> Checkpoint:
    """Check a checkpoint's files, each rank a share of them. All ranks raise `DamagedFile` if one finds damage."""
    manifest = None

    def find_damage(rank: int, world_size: int) -> str | None:
        nonlocal manifest
        try:
            manifest = read_manifest(folder)
            for name, checksum in list(manifest.files.items())[rank::world_size]:
                check_file(folder / name, checksum)
        except DamagedFile as damage:
            return str(damage)
        return None

    damages = [damage for damage in distributed.on_each(find_damage) if damage]
    if damages:
        raise DamagedFile(damages[0])
    assert manifest
    return Checkpoint(folder, manifest)


def newest_checkpoint(run_folder: Path, distributed: DistributedContext) -> Checkpoint | None:
    """Return the run's newest intact checkpoint, or None if the run has no checkpoints.

    Damaged ones after it are set aside. If all are damaged, nothing is touched, and the run is refused.
    """
    damaged: dict[Path, DamagedFile] = {}
    for step in reversed(distributed.on_main(partial(saved_steps, run_folder))):
        folder = checkpoint_path(run_folder, step)
        try:
            checkpoint = open_checkpoint(folder, distributed)
        except DamagedFile as damage:
            damaged[folder] = damage
            continue
        distributed.on_main(partial(_set_aside, damaged))
        return checkpoint
    if damaged:
        lines = "".join(f"\n  {folder}: {damage}" for folder, damage in damaged.items())
        raise UserError(
            f"Every checkpoint of this run is damaged:{lines}\n"
            f"Restore one from a copy, or remove {run_folder / CHECKPOINTS} to start the stage again."
        )
    return None


def _set_aside(damaged: dict[Path, DamagedFile]) -> None:
    for folder, damage in damaged.items():
        aside = folder.rename(folder.with_name(f"damaged-{folder.name}-{uuid.uuid4().hex[:4]}"))
        print_line(f"{folder} is damaged: {damage}. It is now {aside.name}, and the one before it is used.")


def load_checkpoint(checkpoint: Checkpoint, shapes: Shapes, engine: Engine) -> None:
    """Fill each of this rank's shards from the stored pieces that overlap it, however those were sharded."""
    shards = engine.shards()
    _check_same_tensors(checkpoint, {name: shapes[name] for name in shards})

    @cache
    def file_of(rank: int) -> Any:
        return safe_open(checkpoint.folder / shard_file(rank), "pt")

    for name, shard in shards.items():
        for kind, destination in shard.state.items():
            filled = 0
            for rank, piece_start, piece_stop in checkpoint.manifest.tensors[name]["pieces"]:
                # The piece and the shard overlap at low:high in the flattened tensor.
                low = max(piece_start, shard.start)
                high = min(piece_stop, shard.start + len(destination))
                if low < high:
                    # The file is mapped, so only the overlap is read.
                    piece = file_of(rank).get_tensor(tensor_key(kind, name)).flatten()
                    overlap = piece[low - piece_start : high - piece_start]
                    destination[low - shard.start : high - shard.start].copy_(overlap)
                    filled += high - low
            assert filled == len(destination), name
    set_update_count(engine.optimizer, checkpoint.manifest.updates)
    engine.apply_master_weights()


def reload_step(run_folder: Path, step: int, shapes: Shapes, engine: Engine, distributed: DistributedContext) -> None:
    """Go back to the weights and the optimizer's state of one of the run's own checkpoints."""
    folder = checkpoint_path(run_folder, step)
    try:
        checkpoint = open_checkpoint(folder, distributed)
    except DamagedFile as damage:
        raise UserError(f"{folder}: is damaged: {damage}. Restore it or move it away, and run again.") from None
    load_checkpoint(checkpoint, shapes, engine)


def _check_same_tensors(checkpoint: Checkpoint, trained: Shapes) -> None:
    stored = {name: tuple(tensor["shape"]) for name, tensor in checkpoint.manifest.tensors.items()}
    differing = sorted(name for name in stored | trained if stored.get(name) != trained.get(name))
    if differing:
        raise UserError(
            f"{checkpoint.folder}: holds other tensors than this stage trains, such as {differing[0]}. "
            "Use the model and the train.stage that it was written with."
        )
