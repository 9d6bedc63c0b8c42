"""A run's identity is all that decides its result. A resume or a branch compares it with the one that was stored."""

from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from internvl_train.config import Config, Source
from internvl_train.config.effects import Effect, deciding_values, effect_of
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.errors import UserError
from internvl_train.model.formats.checkpoints import branch_override, saved_steps
from internvl_train.model.formats.trained_weights import WEIGHTS_KEY
from internvl_train.safe_text import quoted

# Most of its keys are the dotted names of settings. Runs store them, and messages show them.
Identity = dict[str, Any]

PRECISION_KEY = "engine.precision"
TEACHER_KEY = "train.teacher"
_CHAT_FORMAT_KEY = "the chat format"
_SOURCES_PREFIX = "data.sources."
_CONTENT = "content"
_CHAT_FINGERPRINT_DIGITS = 16
_CHANGES_TO_SHOW = 10


class _Setting(NamedTuple):
    """This is a field of the config, or of one of its sections."""

    section: type[BaseModel]
    name: str


def identity_of(
    config: Config, sources: list[EntryTable], weights_fingerprint: str, chat_fingerprint: str, precision: str
) -> Identity:
    """Collect all that decides the result. Data and models count by content, so that a run survives a move."""
    values_by_prefix = {"": deciding_values(config)}
    for section_name, section in config:
        if isinstance(section, BaseModel):
            values_by_prefix[f"{section_name}."] = deciding_values(section)
    for name in config.data.sources:
        values_by_prefix[f"{_SOURCES_PREFIX}{name}."] = _source_values(config, name)
    for source in sources:
        values_by_prefix[f"{_SOURCES_PREFIX}{source.name}."][_CONTENT] = source.index.fingerprint

    identity = {prefix + name: value for prefix, values in values_by_prefix.items() for name, value in values.items()}
    identity["data.validation"] = config.data.held_out_share
    identity[PRECISION_KEY] = precision
    identity[WEIGHTS_KEY] = weights_fingerprint
    identity[_CHAT_FORMAT_KEY] = chat_fingerprint[:_CHAT_FINGERPRINT_DIGITS]
    return identity


def _source_values(config: Config, name: str) -> dict[str, Any]:
    """Return one source's deciding settings, with those that it takes from the `data` section."""
    data = config.data
    frame_limits = data.frame_limits_of(name)
    return deciding_values(data.sources[name]) | {
        "min_frames": frame_limits.fewest,
        "max_frames": frame_limits.most,
        "frame_timestamps": frame_limits.timestamps,
        "frame_sampling": "motion" if frame_limits.by_motion else None,
        "curriculum": [[phase.start, data.weight_of(name, phase)] for phase in data.curriculum],
        "category": data.category_of(name) if data.adaptive_mix else None,
    }


def what_decides_outputs(identity: Identity) -> Identity:
    """Return the part of an identity that decides what the starting model makes of a planned sample."""
    keys = (WEIGHTS_KEY, _CHAT_FORMAT_KEY, PRECISION_KEY, "model.tile_size", "seed", "train.stage")
    # These decide a planned sample's pixels too, in the runs that have them.
    later_keys = [key for key in identity if key.endswith((".tile_overlap", ".frame_sampling")) and identity[key]]
    return {key: identity[key] for key in (*keys, *later_keys)}


def without_unread_data(stored: Identity, current: Identity) -> Identity:
    """Return a finished stage's stored identity, without what only reading its data could be compared with."""
    has_sources = any(key.startswith(_SOURCES_PREFIX) for key in current)

    def is_unread(key: str) -> bool:
        is_content = key.endswith(f".{_CONTENT}")
        return key.startswith(_SOURCES_PREFIX) and key not in current and (is_content or not has_sources)

    return {key: value for key, value in stored.items() if not is_unread(key)}


def _setting_of(key: str) -> _Setting | None:
    """Return the setting that a key of an identity stands for, if there is one."""
    prefix, _, name = key.rpartition(".")
    section: Any = Config
    if key.startswith(_SOURCES_PREFIX):
        section = Source
    elif prefix in Config.model_fields:
        section = Config.model_fields[prefix].annotation
    return _Setting(section, name) if name in section.model_fields else None


def _default_of(key: str) -> Any:
    setting = _setting_of(key)
    if setting is None:
        return None
    return deciding_values(setting.section.model_construct()).get(setting.name)


def _binds_a_branch(key: str) -> bool:
    """Return whether a branch must keep this value. A checkpoint lacks the frozen weights, so those must not change."""
    setting = _setting_of(key)
    if setting is None:
        return key == WEIGHTS_KEY
    return effect_of(setting.section, setting.name) is Effect.WEIGHTS


def _changes(stored: Identity, current: Identity) -> dict[str, str]:
    """Describe each difference in a line. A run from before a setting existed counts as having its default."""
    changes = {}
    for key in stored | current:
        # For a run from before these, its plan shows whether it read its rows alike (`reread_rows.py`).
        if key.endswith((".ignore_fields", ".split")) and key not in stored:
            continue
        old = stored[key] if key in stored else _default_of(key)
        new = current.get(key)
        if old != new and key == TEACHER_KEY:
            changes[key] = f"\n  {key}: has other weights than the one in the run's config.yaml"
        elif old != new:
            changes[key] = f"\n  {key}: was {quoted(old, 60)}, is {quoted(new, 60)}"
    return changes


def how_to_branch(folder: Path) -> str:
    """Return the advice that follows "set another output_dir.", if the run has a checkpoint."""
    steps = saved_steps(folder)
    if not steps:
        return ""
    return (
        f" To start that from this run's weights and optimizer state, also add\n  {branch_override(folder, steps[-1])}"
    )


def refuse_change(folder: Path, stored: Identity, current: Identity) -> None:
    """Refuse to go on in a folder whose run has another identity, and say how to branch if that would work."""
    changes = _changes(stored, current)
    if not changes:
        return
    advice = "For a new one, set another output_dir."
    if not any(_binds_a_branch(key) for key in changes):
        advice += how_to_branch(folder)
    shown = "".join(list(changes.values())[:_CHANGES_TO_SHOW])
    raise UserError(f"{folder}: holds a run with other settings:{shown}\nRestore them to go on with that run. {advice}")


def refuse_unrelated_branch(checkpoint: Path, origin: Identity, branch: Identity) -> None:
    """Refuse a branch that would not start from the same weights as its origin has."""
    changes = [line for key, line in _changes(origin, branch).items() if _binds_a_branch(key)]
    if changes:
        raise UserError(
            f"branch.checkpoint: {checkpoint} is from a run with other settings:{''.join(changes)}\n"
            "A checkpoint holds only what its stage trains, so these must stay. Restore them."
        )
