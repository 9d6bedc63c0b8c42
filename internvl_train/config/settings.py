"""A config as a flat list of settings, each of which remembers where it was written. In a list, later settings win."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# A dotted key in its parts, such as ("train", "max_steps").
Key = tuple[str, ...]

SECTIONS = ("model", "data", "train", "engine", "branch")
MODEL_PATH = ("model", "path")
MODEL_VISION = ("model", "vision")
MODEL_LLM = ("model", "llm")
STARTING_MODEL_KEYS = (MODEL_PATH, MODEL_VISION, MODEL_LLM)


@dataclass(frozen=True)
class Setting:
    """One key and its value, not yet validated."""

    key: Key
    value: Any
    # Where it was written, for messages.
    origin: str
    # The folder of the file that it is in. An override has none.
    folder: Path | None = None

    @property
    def dotted_key(self) -> str:
        return ".".join(self.key)

    @property
    def names_starting_model(self) -> bool:
        """Return whether it sets `model.path`, `model.vision` or `model.llm` to a model, and not to null."""
        return self.key in STARTING_MODEL_KEYS and bool(self.value)

    def is_under(self, key: Key) -> bool:
        """Return whether it sets that key, or a key inside it."""
        return self.key[: len(key)] == key


@dataclass(frozen=True)
class ScopedSettings:
    """The settings of a config or of its overrides: those for all stages, and those for each stage by its name."""

    shared: list[Setting]
    by_stage: dict[str, list[Setting]]


def flatten(content: dict[str, Any], origin: str, folder: Path | None = None) -> list[Setting]:
    """Return one setting for each key of a section, so that sections merge key by key.

    Anything deeper, such as the sources, stays one value and is replaced whole.
    """
    settings = []
    for name, value in content.items():
        if name in SECTIONS and isinstance(value, dict | None):
            for field, field_value in (value or {}).items():
                settings.append(Setting((name, str(field)), field_value, origin, folder))
        else:
            settings.append(Setting((str(name),), value, origin, folder))
    return settings


def last_setting(settings: Sequence[Setting], key: Key) -> Setting | None:
    """Return the setting that wins among those with exactly that key."""
    return next((setting for setting in reversed(settings) if setting.key == key), None)
