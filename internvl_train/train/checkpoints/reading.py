"""Finds the newest whole checkpoint, and reads from it only what this rank holds."""

import errno
import uuid
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from internvl_train.distributed.context import DistributedContext
from internvl_train.errors import DamagedFile, UserError
from internvl_train.model.weight_map import Shapes
from internvl_train.train.checkpoints.stored import (
    CHECKPOINTS,
    Manifest,
    checkpoint_path,
    file_checksum,
    read_manifest,
    saved_steps,
    shard_file,
)
from internvl_train.train.engines import Engine
from internvl_train.train.optimizer import set_update_count


class Checkpoint(NamedTuple):
    folder: Path
    manifest: Manifest


def open_checkpoint(folder: Path, distributed: DistributedContext) -> Checkpoint:
    """The ranks share the work of checking its files. All raise `DamagedFile` if one finds damage."""
    manifest = None

    def damage_in_share(rank: int, size: int) -> str | None:
        nonlocal manifest
        try:
            manifest = read_manifest(folder)
        except DamagedFile as damage:
            return str(damage)
        for name, checksum in list(manifest.files.items())[rank::size]:
            try:
                if file_checksum(folder / name) != checksum:
                    return f"{name} does not match its checksum"
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.EIO):  # Such as a permission, which the user can grant.
                    raise
                return f"{name} cannot be read ({error.strerror})"
        return None

    for damage in filter(None, distributed.on_each(damage_in_share)):
        raise DamagedFile(damage)
    assert manifest
    return Checkpoint(folder, manifest)


def newest_checkpoint(run_folder: Path, distributed: DistributedContext) -> Checkpoint | None:
    """Damaged ones after it are set aside. If all are damaged, nothing is touched."""
    damaged: dict[Path, DamagedFile] = {}
    for step in reversed(distributed.on_main(partial(saved_steps, run_folder))):
        try:
            checkpoint = open_checkpoint(checkpoint_path(run_folder, step), distributed)
        except DamagedFile as damage:
            damaged[checkpoint_path(run_folder, step)] = damage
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
        print(f"{folder} is damaged: {damage}. It is now {aside.name}, and the one before it is used.", flush=True)


def load_checkpoint(checkpoint: Checkpoint, shapes: Shapes, engine: Engine) -> None:
    folder, manifest = checkpoint
    shards = engine.shards()
    stored = {name: tuple(tensor["shape"]) for name, tensor in manifest.tensors.items()}
    if others := sorted(dict(stored.items() ^ {(name, shapes[name]) for name in shards})):
        raise UserError(
            f"{folder}: holds other tensors than this stage trains, such as {others[0]}. "
            "Use the model and the train.stage that it was written with."
        )

    @cache
    def opened(file: str) -> Any:
        return safe_open(folder / file, "pt")

    for name, shard in shards.items():
        for kind, own in shard.state.items():
            filled = 0
            for number, start, stop in manifest.tensors[name]["pieces"]:
                low, high = max(start, shard.start), min(stop, shard.start + len(own))
                if low < high:
                    # The file is mapped, so only the slice is read.
                    piece = opened(shard_file(number)).get_tensor(f"{kind}/{name}").flatten()
                    own[low - shard.start : high - shard.start].copy_(piece[low - start : high - start])
                    filled += high - low
            assert filled == len(own), name
    set_update_count(engine.optimizer, manifest.updates)
    engine.adopt_shards()
