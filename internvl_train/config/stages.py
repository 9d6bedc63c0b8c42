"""Resolves a config file and its command-line overrides into the stages to run."""

import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from internvl_train.config.deepspeed import read_deepspeed_config
from internvl_train.config.documents import ConfigInput, Document, read_mapping
from internvl_train.config.meta import OTHER_NAMES, parse_sources, read_meta
from internvl_train.config.overrides import Overrides, parse_overrides
from internvl_train.config.problems import Key, nearest, refusal
from internvl_train.config.recipe import TrainedParts
from internvl_train.config.schema import BranchConfig, Config, DataConfig, ModelConfig, Source
from internvl_train.config.shipped import find_config
from internvl_train.errors import UserError

SOURCES, VALIDATION = ("data", "sources"), ("data", "validation")
AFTER = ("after",)
SECTIONS = ("model", "data", "train", "engine", "branch")
STARTING_MODEL = (("model", "path"), ("model", "vision"), ("model", "llm"))


@dataclass(frozen=True)
class Stage:
    name: str
    config: Config
    # A model with this stage's tokenizer and shapes that exists before the earlier stages have run.
    stand_in: ModelConfig
    # None for a config that was given as a mapping.
    config_file: Path | None
    # The config's own `output_dir`, which holds all of its stages.
    run_dir: Path


@dataclass(frozen=True)
class _Setting:
    key: Key
    value: Any
    origin: str
    # Of the file that it is in. None for an override.
    folder: Path | None = None


def load_stages(config_input: ConfigInput, overrides: Overrides | None = None) -> list[Stage]:
    """The stages to run. A branch starts at its checkpoint's stage."""
    document = Document.of(config_input)
    if document.file:
        document = Document(find_config(document.file))
    top_level, entries = _read(document)
    for_all, for_stage = _parse_overrides(overrides, list(entries))
    if not entries:
        config = _validate(top_level + for_all, document)
        return [Stage(f"stage {config.train.stage:g}", config, config.model, document.file, config.output_dir)]

    stages: list[Stage] = []
    for position, (name, entry) in enumerate(entries.items()):
        shared, own = top_level + for_all, entry + for_stage[name]
        for setting in own:
            if setting.key == ("output_dir",):
                raise UserError(f"{setting.origin}: output_dir: a stage writes to output_dir/NAME. Remove the key.")
            if setting.key[0] == "branch":
                raise UserError(f"{setting.origin}: branch: its checkpoint says which stage it is of. Set it for all.")
        previous = _previous(stages, own)
        settings = [setting for setting in top_level + entry + for_all + for_stage[name] if setting.key != AFTER]
        if previous:
            settings = [setting for setting in settings if not (setting in shared and setting.key in STARTING_MODEL)]
            settings += _continue_from(previous, own)
        config = _validate(settings, document)
        # Two stages over the same data should not walk through it in the same order.
        seed = config.seed if any(setting.key == ("seed",) for setting in own) else config.seed + position
        run_dir = config.output_dir
        config = config.model_copy(update={"output_dir": run_dir / name, "seed": seed})
        stand_in = _stand_in(config.model, previous.stand_in) if previous else config.model
        stages.append(Stage(name, config, stand_in, document.file, run_dir))
    return _from_branch(stages)


def select_stages(stages: list[Stage], name: str | None) -> list[Stage]:
    """Return the stage of that name, where `2` stands for `stage2`. Without a name, return them all."""
    chosen = [stage for stage in stages if name in (None, stage.name, stage.name.removeprefix("stage").strip())]
    if not chosen:
        raise UserError(f"--stage: there is no `{name}`. The stages are {', '.join(stage.name for stage in stages)}.")
    return chosen


def _read(
    document: Document, including: tuple[Path | None, ...] = ()
) -> tuple[list[_Setting], dict[str, list[_Setting]]]:
    """The top level and each stage's entry, after those of the file's `base`."""
    content = document.read()
    resolved = document.file and document.file.resolve()
    base, entries = content.pop("base", None), _stage_entries(content.pop("stages", None), document)
    if base is None:
        return _flatten(content, str(document), document.folder), entries
    if not isinstance(base, str) or resolved in including:
        raise UserError(f"{document}: base: must name one other config, which does not lead back to this one.")
    top_level, inherited = _read(Document(find_config(Path(base), document.folder)), (*including, resolved))
    # Naming all of the base's stages sets their order. Otherwise new ones come after them.
    names = entries if entries.keys() >= inherited.keys() else inherited | entries
    own = _flatten(content, str(document), document.folder)
    if any(setting.key in STARTING_MODEL and setting.value for setting in own):
        kinds = {setting.key[1] == "path" for setting in own if setting.key in STARTING_MODEL and setting.value}
        # A whole model replaces the base's parts, and parts its whole model.
        top_level = [one for one in top_level if one.key not in STARTING_MODEL or (one.key[1] == "path") in kinds]
    return top_level + own, {name: inherited.get(name, []) + entries.get(name, []) for name in names}


def _previous(stages: list[Stage], own: list[_Setting]) -> Stage | None:
    """The stage whose model this one starts from."""
    after = next((setting for setting in reversed(own) if setting.key == AFTER), None)
    if not after or after.value is None:
        return stages[-1] if stages else None
    for stage in stages:
        if stage.name == str(after.value):
            return stage
    earlier = ", ".join(stage.name for stage in stages) or "there is none"
    raise UserError(f"{after.origin}: after: `{after.value}` is not an earlier stage ({earlier}). Correct it.")


def _from_branch(stages: list[Stage]) -> list[Stage]:
    """The stages before the checkpoint's are not run again: their result is in the run that it belongs to."""
    if not (checkpoint := stages[0].config.branch.checkpoint):
        return stages
    names, stage_folder = [stage.name for stage in stages], checkpoint.resolve().parent.parent
    if stage_folder.name not in names:
        raise UserError(
            f"branch.checkpoint: {checkpoint} is not of one of the stages {', '.join(names)}. "
            "Name a folder like OUTPUT_DIR/STAGE/checkpoints/step-500."
        )
    position = names.index(stage_folder.name)
    left_out = {str(stage.config.output_dir / "model"): stage.name for stage in stages[:position]}
    kept: list[Stage] = []
    for stage in stages[position:]:
        model, branch = stage.config.model, BranchConfig() if kept else stage.config.branch
        key = "vision" if model.llm else "path"
        if before := left_out.get(getattr(model, key)):
            model = model.model_copy(update={key: _model_of(before, stage_folder)})
        kept.append(replace(stage, config=stage.config.model_copy(update={"model": model, "branch": branch})))
    return kept


def _model_of(name: str, stage_folder: Path) -> str:
    """In the run that `stage_folder` is of. If that was a branch too, its first stage's config says of which."""
    run_dir, seen = stage_folder.parent, set[Path]()
    while not (run_dir / name / "model").exists() and run_dir not in seen:
        seen.add(run_dir)
        for config in map(read_mapping, sorted(run_dir.glob("*/config.yaml"))):
            if checkpoint := config.get("branch", {}).get("checkpoint"):
                run_dir = Path(checkpoint).resolve().parents[2]
    return str(run_dir / name / "model")


def _continue_from(previous: Stage, own: list[_Setting]) -> list[_Setting]:
    named = {setting.key[1]: setting for setting in own if setting.key in STARTING_MODEL and setting.value}
    for key in named.keys() - {"llm"}:
        raise UserError(
            f"{named[key].origin}: model.{key}: a later stage starts from the one before it and may only name "
            "another `llm`. Remove the key, or start a run of its own."
        )
    key = "vision" if named else "path"
    return [_Setting(("model", key), str(previous.config.output_dir / "model"), str(previous.config_file or "config"))]


def _stand_in(model: ModelConfig, before: ModelConfig) -> ModelConfig:
    tile_size = model.tile_size or before.tile_size
    if model.llm:
        return model.model_copy(update={"vision": before.path or before.vision, "tile_size": tile_size})
    prompt = before.system_prompt if model.system_prompt is None else model.system_prompt
    tokens = tuple(dict.fromkeys(before.new_tokens + model.new_tokens))
    return before.model_copy(update={"tile_size": tile_size, "system_prompt": prompt, "new_tokens": tokens})


def _stage_entries(entries: Any, document: Document) -> dict[str, list[_Setting]]:
    example = "like {name: warmup, train: {stage: 1}}"
    if not isinstance(entries, list | None):
        raise UserError(f"{document}: stages: must be a list of entries {example}.")
    stages: dict[str, list[_Setting]] = {}
    for number, entry in enumerate(entries or [], 1):
        if not isinstance(entry, dict) or entry.get("name") is None:
            raise UserError(f"{document}: stages, entry {number}: needs a `name`, {example}.")
        name = str(entry["name"])
        if not re.fullmatch(r"\w[\w .+-]*", name) or name.lower() in map(str.lower, stages):
            raise UserError(
                f"{document}: stages, entry {number}: `{name}` names the stage's folder, so it must be unique "
                "and made of letters, digits, spaces and `_.+-`."
            )
        stages[name] = _flatten(
            {key: entry[key] for key in entry if key != "name"}, f"{document}, stage {name}", document.folder
        )
    return stages


def _flatten(content: dict[str, Any], origin: str, folder: Path | None = None) -> list[_Setting]:
    """A section is merged key by key. Anything deeper, such as the sources, is replaced whole."""
    settings = []
    for name, value in content.items():
        if name in SECTIONS and isinstance(value, dict | None):
            settings += [_Setting((name, str(key)), item, origin, folder) for key, item in (value or {}).items()]
        else:
            settings.append(_Setting((str(name),), value, origin, folder))
    return settings


def _parse_overrides(overrides: Overrides | None, names: list[str]) -> tuple[list[_Setting], dict[str, list[_Setting]]]:
    for_all: list[_Setting] = []
    for_stage: dict[str, list[_Setting]] = {name: [] for name in names}
    for dotted, value, _, origin in parse_overrides(overrides, example="train.max_steps=10"):
        targets = [for_all]
        if dotted.split(".")[0] == "stages":
            chosen, dotted = _stages_named(dotted, names, origin)
            targets = [for_stage[name] for name in chosen]
        section, dot, rest = dotted.partition(".")
        for target in targets:
            target += (
                [_Setting((section, *rest.split(".", 1)), value, origin)] if dot else _flatten({section: value}, origin)
            )
    return for_all, for_stage


def _stages_named(dotted: str, names: list[str], origin: str) -> tuple[list[str], str]:
    """By their name or a pattern with `*`, and the rest of the key. A name may hold dots, so the longest counts."""
    words = dotted.split(".")[1:]
    for count in reversed(range(1, len(words))):
        if chosen := [name for name in names if fnmatchcase(name, ".".join(words[:count]))]:
            return chosen, ".".join(words[count:])
    raise UserError(
        f"{origin}: {dotted}: names no setting of a stage in the file. "
        f"Write it like stages.{nearest(dotted, names, cutoff=0) or 'NAME'}.train.max_steps=10."
    )


def _validate(settings: list[_Setting], document: Document) -> Config:
    """Later settings win."""
    merged: dict[str, Any] = {section: {} for section in SECTIONS}
    for setting in settings:
        if setting.key[:2] in (SOURCES, VALIDATION):
            continue
        parent = merged
        for name in setting.key[:-1]:
            if not isinstance(parent.get(name), dict):
                parent[name] = {}
            parent = parent[name]
        parent[setting.key[-1]] = setting.value
    if any(setting.key[:2] == SOURCES for setting in settings) and isinstance(merged["data"], dict):
        merged["data"]["sources"] = {}  # Filled in below, so that a typo is reported before a missing file.

    def origin(key: Key) -> str:
        return next(
            (setting.origin for setting in reversed(settings) if setting.key[: len(key)] == key[: len(setting.key)]),
            str(document),
        )

    try:
        config = Config.model_validate(merged)
    except ValidationError as error:
        raise refusal(error, origin) from None
    data = config.data.model_copy(update={key[1]: _sources(key, settings, document) for key in (SOURCES, VALIDATION)})
    _check_curriculum(data, f"{origin(('data', 'curriculum'))}: data.curriculum")
    if not any(TrainedParts.of(config)):
        raise UserError(f"{origin(('train', 'freeze'))}: train.freeze: leaves nothing to train. Remove a part from it.")
    read_deepspeed_config(config)  # Now, so that a mistake in it does not wait for the data to be indexed.
    return config.model_copy(update={"data": data})


def _check_curriculum(data: DataConfig, where: str) -> None:
    starts = [phase.start for phase in data.curriculum]
    if starts != sorted(set(starts)):
        raise UserError(f"{where}: each `start` must be later than the one before it. Reorder the entries.")
    known = [*data.sources, *filter(None, (source.category for source in data.sources.values()))]
    for phase in data.curriculum:
        for name in phase.weights.keys() - known:
            match = nearest(name, known, cutoff=0)
            raise UserError(f"{where}: `{name}` is neither a source nor a category. Did you mean `{match}`?")
        if not any(data.weight_of(name, phase) for name in data.sources):
            raise UserError(f"{where}: from {phase.start:g} on, every source has weight 0. Raise one.")


def _sources(key: Key, settings: list[_Setting], document: Document) -> dict[str, Source] | None:
    """The last whole value of `data.sources` or `data.validation`, with the overrides of single sources applied."""
    dotted, settings = ".".join(key), [setting for setting in settings if setting.key[:2] == key]
    whole = next((setting for setting in reversed(settings) if setting.key == key), None)
    entries: dict[str, Any] = {}
    folder = whole.folder if whole and whole.folder else document.folder
    if whole and isinstance(whole.value, str):
        entries = {name: dict(source) for name, source in read_meta(Path(whole.value).expanduser()).items()}
    elif whole and (whole.value is not None or key == SOURCES):
        sources = parse_sources(whole.value, f"{whole.origin}: {dotted}", folder)
        entries = {name: dict(source) for name, source in sources.items()}
    for setting in settings:
        if setting.key != key:
            name, _, field = setting.key[2].rpartition(".")
            if name not in entries or field not in Source.model_fields:
                known = [f"{source}.{other}" for source in entries for other in Source.model_fields]
                match = nearest(f"{name}.{OTHER_NAMES.get(field, field)}", known, cutoff=0) or "NAME.repeat_time"
                raise UserError(
                    f"{setting.origin}: {'.'.join(setting.key)}: unknown key. Did you mean `{dotted}.{match}`?"
                )
            entries[name][field] = setting.value
    return parse_sources(entries, f"{settings[-1].origin}: {dotted}", folder) if entries else None
