"""Turns overrides into settings for all stages, or with `stages.NAME.` in front, for some."""

from fnmatch import fnmatchcase

from internvl_train.config.error_messages import closest_match
from internvl_train.config.overrides import Override, Overrides, parse_overrides
from internvl_train.config.settings import ScopedSettings, Setting, flatten
from internvl_train.errors import UserError


def read_overrides(overrides: Overrides | None, stage_names: list[str]) -> ScopedSettings:
    """Return the overrides as settings, sorted by the stages that they apply to."""
    shared: list[Setting] = []
    by_stage: dict[str, list[Setting]] = {name: [] for name in stage_names}
    for override in parse_overrides(overrides, example="train.max_steps=10"):
        if override.key.split(".")[0] == "stages":
            matching_names, key_in_stage = _split_off_stages(override, stage_names)
            for name in matching_names:
                by_stage[name] += _as_settings(override._replace(key=key_in_stage))
        else:
            shared += _as_settings(override)
    return ScopedSettings(shared, by_stage)


def _as_settings(override: Override) -> list[Setting]:
    if "." not in override.key:
        return flatten({override.key: override.value}, override.origin)
    # A source's name may hold dots, so the end of `data.sources.NAME.FIELD` stays in one piece.
    key = tuple(override.key.split(".", maxsplit=2))
    return [Setting(key, override.value, override.origin)]


def _split_off_stages(override: Override, stage_names: list[str]) -> tuple[list[str], str]:
    """Return the stages that `stages.PATTERN.KEY` matches, and its KEY. PATTERN is a name, and may hold `*`.

    A stage's name may hold dots, so the longest pattern that matches is taken.
    """
    words = override.key.split(".")[1:]
    for pattern_length in reversed(range(1, len(words))):
        pattern = ".".join(words[:pattern_length])
        matching_names = [name for name in stage_names if fnmatchcase(name, pattern)]
        if matching_names:
            return matching_names, ".".join(words[pattern_length:])
    suggestion = closest_match(override.key, stage_names, cutoff=0) or "NAME"
    raise UserError(
        f"{override.origin}: {override.key}: names no setting of a stage in the file. "
        f"Write it like stages.{suggestion}.train.max_steps=10."
    )
