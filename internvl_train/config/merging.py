"""Merges one stage's settings into a validated `Config`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from internvl_train.config.deepspeed import read_deepspeed_config
from internvl_train.config.documents import Document
from internvl_train.config.error_messages import closest_match, to_user_error
from internvl_train.config.meta import SOURCE_KEY_SYNONYMS, parse_sources, read_meta, refuse_unknown_names
from internvl_train.config.objectives import settle_objective
from internvl_train.config.recipe import TrainedParts
from internvl_train.config.sections import VALIDATION_KEY_PREFIX, VALIDATION_LOSS, Config, DataConfig, TrainConfig
from internvl_train.config.settings import SECTIONS, Key, Setting, last_setting
from internvl_train.config.source import Source
from internvl_train.errors import MissingFile, UserError
from internvl_train.wording import some_of

_SOURCES = ("data", "sources")
_VALIDATION = ("data", "validation")
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)(e-?\d+)?%?")


def merge_settings(settings: list[Setting], document: Document, stage_folder: str = "") -> Config:
    """Return the config that the settings add up to. Later settings win, and an error says where its key was set.

    A stage that is finished, in `stage_folder` of `output_dir`, gets no sources if its data has gone.
    """

    def origin_of(key: Key) -> str:
        for setting in reversed(settings):
            if setting.is_under(key) or key[: len(setting.key)] == setting.key:
                return setting.origin
        return str(document)

    # The sources are read last, so that a typo is reported before a missing file.
    try:
        config = Config.model_validate(_nest_without_sources(settings))
    except ValidationError as error:
        raise to_user_error(error, origin_of) from None
    config = config.model_copy(update={"train": settle_objective(config, origin_of), "data": _with_mix_score(config)})
    try:
        sources = _merge_sources(_SOURCES, settings, document)
        validation = _held_out_share(settings) or _merge_sources(_VALIDATION, settings, document)
    except MissingFile:
        if all((config.output_dir / stage_folder / name).exists() for name in ("run.json", config.result_folder.name)):
            return config
        raise
    data = config.data.model_copy(update={"sources": sources, "validation": validation})

    _check_curriculum(data, origin_of(("data", "curriculum")))
    _check_needs_of_validation(config.train, data, origin_of)
    if data.adaptive_mix:
        _check_adaptive_mix(data, origin_of(("data", "adaptive_mix")))
    trained = TrainedParts.of(config)
    if not trained.whole and not trained.ranks:
        origin = origin_of(("train", "freeze"))
        raise UserError(f"{origin}: train.freeze: leaves nothing to train. Remove a part from it.")
    # This is only a check, so that a mistake in the file does not wait for the data to be indexed.
    read_deepspeed_config(config)
    return config.model_copy(update={"data": data})


def _nest_without_sources(settings: list[Setting]) -> dict[str, Any]:
    """Return the settings as nested dicts, with an empty placeholder for `data.sources` if that is set."""
    nested: dict[str, Any] = {section: {} for section in SECTIONS}
    for setting in settings:
        if setting.is_under(_SOURCES) or setting.is_under(_VALIDATION):
            continue
        parent = nested
        for name in setting.key[:-1]:
            if not isinstance(parent.get(name), dict):
                parent[name] = {}
            parent = parent[name]
        parent[setting.key[-1]] = setting.value
    has_sources = any(setting.is_under(_SOURCES) for setting in settings)
    if has_sources and isinstance(nested["data"], dict):
        nested["data"]["sources"] = {}
    return nested


def _held_out_share(settings: list[Setting]) -> float | None:
    """Return `data.validation` if it is a number."""
    setting = last_setting(settings, _VALIDATION)
    if setting is None or not _NUMBER.fullmatch(str(setting.value)) or Path(str(setting.value)).exists():
        return None
    where = f"{setting.origin}: data.validation"
    text = str(setting.value)
    share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 < share < 1:
        raise UserError(f"{where}: a share must be above 0 and below 1, such as 0.05. For no validation, write null.")
    for other in settings:
        if other.is_under(_VALIDATION) and other.key != _VALIDATION:
            raise UserError(f"{where}: is a share of data.sources, so {other.dotted_key} has no source. Remove it.")
    return share


def _check_needs_of_validation(train: TrainConfig, data: DataConfig, origin_of: Callable[[Key], str]) -> None:
    has_default_best_by = train.best_by in (None, VALIDATION_LOSS)
    is_set = {"metrics": train.metrics, "early_stopping": train.early_stopping, "best_by": not has_default_best_by}
    for name, value in is_set.items():
        if value and not data.validation:
            raise UserError(f"{origin_of(('train', name))}: train.{name}: needs data.validation. Set that, as to 0.05.")
    if train.early_stopping and not train.best_by:
        raise UserError(f"{origin_of(('train', 'best_by'))}: train.best_by: early stopping needs one. Remove the null.")


def _merge_sources(key: Key, all_settings: list[Setting], document: Document) -> dict[str, Source] | None:
    """Return the last whole value of `data.sources` or `data.validation`, with overrides within it applied."""
    settings = [setting for setting in all_settings if setting.is_under(key)]
    folder = document.folder
    sources: dict[str, Source] = {}
    whole_value = last_setting(settings, key)
    if whole_value:
        folder = whole_value.folder or folder
        sources = _read_sources(whole_value, folder)

    fields_by_source = {name: dict(source) for name, source in sources.items()}
    overrides = [setting for setting in settings if setting.key != key]
    # An override adds a source by giving its `annotation`, before or after its other keys.
    for setting in overrides:
        name, _, field = setting.key[-1].rpartition(".")
        if name and field == "annotation":
            fields_by_source.setdefault(name, {})
    for setting in overrides:
        _override_source(fields_by_source, setting)
    if not fields_by_source:
        return None
    return parse_sources(fields_by_source, f"{settings[-1].origin}: {'.'.join(key)}", folder)


def _read_sources(setting: Setting, folder: Path) -> dict[str, Source]:
    """Return the sources of a setting that names a meta file or data, or that holds them inline."""
    if isinstance(setting.value, str):
        return read_meta(setting.value, folder)
    if setting.value is None and setting.key == _VALIDATION:
        return {}
    return parse_sources(setting.value, f"{setting.origin}: {setting.dotted_key}", folder)


def _override_source(fields_by_source: dict[str, dict[str, Any]], setting: Setting) -> None:
    """Apply a setting such as `data.sources.NAME`, `data.sources.NAME.root` or `data.sources.NAME.columns.image`."""
    section, sources_key, path = setting.key
    name, _, field = path.rpartition(".")
    name_before_columns = name.removesuffix(".columns")
    if name in fields_by_source and field in Source.model_fields:
        fields_by_source[name][field] = setting.value
    elif name != name_before_columns and name_before_columns in fields_by_source:
        fields = fields_by_source[name_before_columns]
        columns = fields.get("columns")
        fields["columns"] = (columns if isinstance(columns, dict) else {}) | {field: setting.value}
    elif not name and isinstance(setting.value, str | dict) and field not in Source.model_fields:
        value = setting.value
        fields_by_source[path] = {"annotation": value} if isinstance(value, str) else dict(value)
    else:
        known_keys = [f"{source}.{known_field}" for source in fields_by_source for known_field in Source.model_fields]
        intended_key = f"{name}.{SOURCE_KEY_SYNONYMS.get(field, field)}"
        suggestion = closest_match(intended_key, known_keys, cutoff=0) or "NAME.repeat_time"
        prefix = f"{section}.{sources_key}"
        raise UserError(
            f"{setting.origin}: {setting.dotted_key}: unknown key. Did you mean `{prefix}.{suggestion}`? "
            f"To add a source, write `{prefix}.NAME=PATH`."
        )


def _check_curriculum(data: DataConfig, origin: str) -> None:
    where = f"{origin}: data.curriculum"
    starts = [phase.start for phase in data.curriculum]
    if starts != sorted(set(starts)):
        raise UserError(f"{where}: each `start` must be later than the one before it. Reorder the entries.")
    for phase in data.curriculum:
        refuse_unknown_names(phase.weights, data.sources, where)
        if not any(data.weight_of(name, phase) for name in data.sources):
            raise UserError(f"{where}: from {phase.start:g} on, every source has weight 0. Raise one.")


def _with_mix_score(config: Config) -> DataConfig:
    """Write in what an adaptive mix goes by. That decides the result, while `train.metrics` is free to change."""
    mix = config.data.adaptive_mix
    if mix is None or mix.by:
        return config.data
    # A user's metric, MODULE:FUNCTION, goes by its function's name.
    names = [metric.rpartition(":")[2] for metric in config.train.metrics]
    key = VALIDATION_KEY_PREFIX + names[0] if names else VALIDATION_LOSS
    return config.data.model_copy(update={"adaptive_mix": mix.model_copy(update={"by": key})})


def _check_adaptive_mix(data: DataConfig, origin: str) -> None:
    where = f"{origin}: data.adaptive_mix"
    if not data.validation:
        raise UserError(f"{where}: needs data.validation. Set that, as to 0.05.")
    trained = {data.category_of(name) for name in data.sources}
    validated = set(data.validation_categories().values())
    if len(trained & validated) < 2:
        raise UserError(
            f"{where}: needs two categories that both train and validate. Training has {some_of(sorted(trained))}, "
            f"and the validation has {some_of(sorted(validated))}. Give the sources of both a `category`."
        )
