"""What decides a run's result, and the refusals when that has changed."""

import shlex
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from internvl_train.config import Config, Source
from internvl_train.config.effects import Effect, deciding_values, effect_of
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.index.media_checksums import media_checksums
from internvl_train.errors import UserError
from internvl_train.train.checkpoints.stored import checkpoint_path, saved_steps

Identity = dict[str, Any]

PRECISION = "engine.precision"
_WEIGHTS = "the model's weights"
_SOURCES = "data.sources."


def _sections(config: Config) -> dict[str, BaseModel]:
    """Return the config and its sections, each under the prefix of its keys."""
    return {"": config} | {f"{name}.": value for name, value in config if isinstance(value, BaseModel)}


def identity_of(config: Config, sources: list[EntryTable], weights: str, chat: str, precision: str) -> Identity:
    """Collect all that decides the result. Data and models count by content, so that a run survives a move."""
    settings = {prefix: deciding_values(section) for prefix, section in _sections(config).items()}
    for source in sources:
        entry = deciding_values(config.data.sources[source.name])
        entry |= dict(zip(("min_frames", "max_frames", "frame_timestamps"), source.frame_limits, strict=True))
        entry["curriculum"] = [
            [phase.start, config.data.weight_of(source.name, phase)] for phase in config.data.curriculum
        ]
        entry["content"] = source.index.fingerprint
        settings[f"{_SOURCES}{source.name}."] = entry
    identity = {prefix + name: value for prefix, values in settings.items() for name, value in values.items()}
    return identity | {PRECISION: precision, _WEIGHTS: weights, "the chat format": chat[:16]}


def _setting_of(key: str) -> tuple[type[BaseModel], str] | None:
    """Return the section and the name of the setting that a key of an identity stands for, if there is one."""
    prefix, _, name = key.rpartition(".")
    section: Any = Config
    if key.startswith(_SOURCES):
        section = Source
    elif prefix in Config.model_fields:
        section = Config.model_fields[prefix].annotation
    return (section, name) if name in section.model_fields else None


def _default_of(key: str) -> Any:
    if setting := _setting_of(key):
        section, name = setting
        return deciding_values(section.model_construct()).get(name)
    return None


def _binds_a_branch(key: str) -> bool:
    """A checkpoint lacks the frozen weights, so a branch must have the same ones."""
    setting = _setting_of(key)
    return effect_of(*setting) is Effect.WEIGHTS if setting else key == _WEIGHTS


def _changes(before: Identity, now: Identity) -> dict[str, str]:
    """Describe each difference in a line. A run from before a setting existed counts as having its default."""
    changes = {}
    for key in before | now:
        old = before[key] if key in before else _default_of(key)
        if old != now.get(key):
            changes[key] = f"\n  {key}: was {old!r:.60}, is {now.get(key)!r:.60}"
    return changes


def refuse_change(folder: Path, before: Identity, now: Identity) -> None:
    if not (changes := _changes(before, now)):
        return
    way = "For a new one, set another output_dir."
    if (steps := saved_steps(folder)) and not any(map(_binds_a_branch, changes)):
        checkpoint = shlex.quote(f"branch.checkpoint={checkpoint_path(folder, steps[-1])}")
        way += f" To start that from this run's weights and optimizer state, also add\n  {checkpoint}"
    raise UserError(
        f"{folder}: holds a run with other settings:{''.join(list(changes.values())[:10])}\n"
        f"Restore them to go on with that run. {way}"
    )


def refuse_unrelated_branch(checkpoint: Path, theirs: Identity, ours: Identity) -> None:
    if changes := [line for key, line in _changes(theirs, ours).items() if _binds_a_branch(key)]:
        raise UserError(
            f"branch.checkpoint: {checkpoint} is from a run with other settings:{''.join(changes)}\n"
            "A checkpoint holds only what its stage trains, so these must stay. Restore them."
        )


def refuse_other_pictures(folder: Path, before: dict[str, dict[str, int]], sources: list[EntryTable]) -> None:
    """A file that is gone is left to the loader, which skips its row as it would have without the stop."""
    for source in sources:
        known = before.get(source.name, {})
        for row, checksum in media_checksums(source.index, map(int, known)).items():
            if checksum != known[row]:
                file, own_row = source.index.locate(int(row))
                raise UserError(
                    f"{folder}: holds a run on other data: the image or video of {file}, row {own_row}, has changed. "
                    f"Restore it, or check data.sources.{source.name}.root. For a new run, set another output_dir."
                )
