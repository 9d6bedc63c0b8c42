"""Turns the `steps` of a curation's config into `Step` objects."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from internvl_train.config import Source
from internvl_train.config.documents import Document
from internvl_train.config.error_messages import closest_match, to_user_error, unknown_key_message
from internvl_train.config.field_types import as_list
from internvl_train.config.meta import refuse_unknown_names
from internvl_train.config.overrides import Override
from internvl_train.config.user_code import import_named
from internvl_train.curate.builtin_steps import BUILTIN_STEPS, DEFAULT_STEPS
from internvl_train.curate.models.judges import Quality
from internvl_train.curate.step import READ, REVIEW, Step
from internvl_train.errors import UserError

# One step as a config spells it: its word, or its `MODULE:CLASS`, under `step`, and its settings beside that.
StepConfig = dict[str, Any]

_DEFAULTS = "defaults"
_DEFAULTS_KEYS = ["step", "without", "exempt", "only"]
_EXAMPLE = "like `loops`, or {step: length, max_characters: 5000}"


def build_steps(value: Any, overrides: Sequence[Override], document: Document) -> list[Step]:
    """Return the steps that `value`, the config's `steps`, lists. Each override's key is `steps.NAME.SETTING`."""
    configs = _configs_by_name(_listed_configs(value, document), document)
    for override in overrides:
        name, *keys = override.key.removeprefix("steps.").split(".")
        if name not in configs:
            raise UserError(
                f"{override.origin}: steps.{name}: is not one of the steps {', '.join(configs)}. Correct it."
            )
        if not keys:
            raise UserError(
                f"{override.origin}: steps.{name}: is a whole step. Name a setting: steps.{name}.KEY=VALUE."
            )
        configs[name] = _with_value(configs[name], keys, override.value)
    return [_build_step(name, config, document) for name, config in configs.items()]


def _with_value(settings: Any, keys: list[str], value: Any) -> Any:
    """Return a copy of the settings with a value under these nested keys."""
    if not keys:
        return value
    settings = settings if isinstance(settings, dict) else {}
    return settings | {keys[0]: _with_value(settings.get(keys[0]), keys[1:], value)}


def check_source_names(step: Step, sources: dict[str, Source], document: Document) -> None:
    """Refuse a setting of the step that names a source or a category which does not exist."""
    names_by_setting: dict[str, Any] = {"exempt": step.exempt, "only": step.only}
    if isinstance(step, Quality):
        names_by_setting["domains"] = step.domains
    for setting, names in names_by_setting.items():
        refuse_unknown_names(names, sources, f"{document}: steps.{step.name}.{setting}")


def _listed_configs(value: Any, document: Document) -> list[StepConfig]:
    """Return each element of `steps` as a mapping, also one that is written as a bare word."""
    if value is None:
        value = _DEFAULTS
    if not isinstance(value, list | str):
        raise UserError(f"{document}: steps: must be a list of steps, each {_EXAMPLE}.")
    configs = []
    for number, element in enumerate(as_list(value), 1):
        config = {"step": element} if isinstance(element, str) else element
        if not isinstance(config, dict) or not isinstance(config.get("step"), str):
            raise UserError(f"{document}: steps, entry {number}: must name its `step`, {_EXAMPLE}.")
        configs.append(config)
    return configs


def _configs_by_name(listed: list[StepConfig], document: Document) -> dict[str, StepConfig]:
    """Return a copy of each step's config under the step's name, in order, with `defaults` spelled out."""
    listed_names = [_name_of(config) for config in listed]
    expanded = []
    for config in listed:
        if config["step"] == _DEFAULTS:
            expanded += _expand_defaults(config, listed_names, document)
        else:
            expanded.append(config)

    configs: dict[str, StepConfig] = {}
    for config in expanded:
        name = _name_of(config)
        if name in configs or name in (READ, REVIEW) or "." in name:
            raise UserError(
                f"{document}: steps: the name `{name}` is taken or has a dot. Give that step another `name`."
            )
        configs[name] = dict(config)
    return configs


def _name_of(config: StepConfig) -> str:
    """Return the step's `name`, or else its word, or the CLASS of `MODULE:CLASS`."""
    return str(config.get("name") or config["step"].rpartition(":")[2])


def _expand_defaults(config: StepConfig, listed_names: list[str], document: Document) -> list[StepConfig]:
    """Return the default steps, except those in `without` and those that the config lists itself."""
    for key in config:
        if key not in _DEFAULTS_KEYS:
            raise UserError(f"{document}: steps.{_DEFAULTS}.{key}: {unknown_key_message(str(key), _DEFAULTS_KEYS)}")
    without = [str(name) for name in as_list(config.get("without"))]
    for name in without:
        if name not in DEFAULT_STEPS:
            raise UserError(
                f"{document}: steps.{_DEFAULTS}.without: `{name}` is not one of {', '.join(DEFAULT_STEPS)}. Correct it."
            )
    shared_settings: dict[str, Any] = {key: config[key] for key in ("exempt", "only") if key in config}
    left_out = {*without, *listed_names}
    return [{"step": word, **shared_settings} for word in DEFAULT_STEPS if word not in left_out]


def _build_step(name: str, config: StepConfig, document: Document) -> Step:
    step_class = _find_step_class(config["step"], document)
    settings = {key: value for key, value in config.items() if key != "step"}
    settings["name"] = name
    try:
        return step_class.model_validate(settings)
    except ValidationError as error:
        raise to_user_error(error, lambda _: str(document), ("steps", name), list(step_class.model_fields)) from None


def _find_step_class(word: str, document: Document) -> type[Step]:
    if word in BUILTIN_STEPS:
        return BUILTIN_STEPS[word]
    if ":" in word:
        return _import_step_class(word, document)
    if match := closest_match(word, [*BUILTIN_STEPS, _DEFAULTS]):
        hint = f"Did you mean `{match}`?"
    else:
        hint = f"They are {', '.join(BUILTIN_STEPS)}; name your own like MODULE:CLASS."
    raise UserError(f"{document}: steps: there is no step `{word}`. {hint}")


def _import_step_class(word: str, document: Document) -> type[Step]:
    """Import a user's `MODULE:CLASS`, which is installed, or lies beside the config or in the working directory."""
    if word.startswith("__main__:"):
        raise UserError(
            f"{document}: steps: `{word}`: worker processes must import it. Move it into a module of its own."
        )
    step_class = import_named(word, document.folder, f"{document}: steps")
    if not (isinstance(step_class, type) and issubclass(step_class, Step)):
        raise UserError(
            f"{document}: steps: `{word}` must be a subclass of internvl_train.curate.Step. Correct the name."
        )
    return step_class
