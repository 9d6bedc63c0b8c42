"""What decides a run's result, and the refusals when that has changed."""

import shlex
from pathlib import Path
from typing import Any

from internvl_train.config import Config
from internvl_train.data.fitted import FittedSource
from internvl_train.data.pictures import picture_checksums
from internvl_train.errors import UserError
from internvl_train.train.checkpoints.stored import checkpoint_path, saved_steps

Identity = dict[str, Any]

PRECISION = "engine.precision"
_FREE_TO_CHANGE = {"save_steps", "keep_checkpoints", "validate_steps", "time_limit", "stall_limit", "trackers"}
# A checkpoint lacks the frozen weights, so a branch must have the same ones.
_SHARED_WITH_A_BRANCH = {"the model's weights", "model.tile_size", "model.new_tokens"} | {
    f"train.{key}" for key in ("stage", "freeze", "unfreeze", "vision_lora_rank", "llm_lora_rank", "lora_alpha")
}


def identity_of(config: Config, sources: list[FittedSource], weights: str, chat: str, precision: str) -> Identity:
    """Data and models count by content, so that a run survives a move."""
    settings = {
        "model": config.model.model_dump(include={"tile_size", "system_prompt"})
        | {"new_tokens": list(config.model.new_tokens) or None},
        "data": config.data.model_dump(include={"max_tiles", "pack_tokens", "pack_tiles", "balance"}),
        "train": config.train.model_dump(exclude=_FREE_TO_CHANGE),
        "branch": {"skip_steps": config.branch.skip_steps or None},
    }
    for source in sources:
        entry = config.data.sources[source.name].model_dump(exclude={"annotation", "root", "category"})
        entry |= dict(zip(("min_frames", "max_frames", "frame_timestamps"), source.framing, strict=True))
        entry["curriculum"] = [
            [phase.start, config.data.weight_of(source.name, phase)] for phase in config.data.curriculum
        ]
        settings[f"data.sources.{source.name}"] = entry | {"content": source.index.fingerprint}
    identity = {f"{section}.{key}": value for section, values in settings.items() for key, value in values.items()}
    others = {"seed": config.seed, PRECISION: precision, "the model's weights": weights, "the chat format": chat[:16]}
    return identity | others


def _changes(before: Identity, now: Identity) -> dict[str, str]:
    return {
        key: f"\n  {key}: was {before.get(key)!r:.60}, is {now.get(key)!r:.60}"
        for key in before | now
        if before.get(key) != now.get(key)
    }


def refuse_change(folder: Path, before: Identity, now: Identity) -> None:
    if not (changes := _changes(before, now)):
        return
    way = "For a new one, set another output_dir."
    if (steps := saved_steps(folder)) and changes.keys().isdisjoint(_SHARED_WITH_A_BRANCH):
        checkpoint = shlex.quote(f"branch.checkpoint={checkpoint_path(folder, steps[-1])}")
        way += f" To start that from this run's weights and optimizer state, also add\n  {checkpoint}"
    raise UserError(
        f"{folder}: holds a run with other settings:{''.join(list(changes.values())[:10])}\n"
        f"Restore them to go on with that run. {way}"
    )


def refuse_unrelated_branch(checkpoint: Path, theirs: Identity, ours: Identity) -> None:
    if changes := [line for key, line in _changes(theirs, ours).items() if key in _SHARED_WITH_A_BRANCH]:
        raise UserError(
            f"branch.checkpoint: {checkpoint} is from a run with other settings:{''.join(changes)}\n"
            "A checkpoint holds only what its stage trains, so these must stay. Restore them."
        )


def refuse_other_pictures(folder: Path, before: dict[str, dict[str, int]], sources: list[FittedSource]) -> None:
    """A file that is gone is left to the loader, which skips its row as it would have without the stop."""
    for source in sources:
        known = before.get(source.name, {})
        for row, checksum in picture_checksums(source.index, map(int, known)).items():
            if checksum != known[row]:
                file, own_row = source.index.locate(int(row))
                raise UserError(
                    f"{folder}: holds a run on other data: the image or video of {file}, row {own_row}, has changed. "
                    f"Restore it, or check data.sources.{source.name}.root. For a new run, set another output_dir."
                )
