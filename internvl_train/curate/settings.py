"""Reads a curation's config: its sources, and its steps with their settings."""

import sys
from dataclasses import dataclass
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from internvl_train.config import Source, read_meta
from internvl_train.config.documents import ConfigInput, Document
from internvl_train.config.meta import parse_sources
from internvl_train.config.overrides import Overrides, parse_overrides
from internvl_train.config.problems import nearest, refusal, unknown_among
from internvl_train.config.schema import Folder, PositiveCount, Section, as_list
from internvl_train.curate.duplicates.step import Duplicates
from internvl_train.curate.models.judges import Quality, Repetition
from internvl_train.curate.models.scorers import Classifier, Perplexity, Similarity
from internvl_train.curate.rules.images import Blank, Blurred, Tiny
from internvl_train.curate.rules.loops import Loops
from internvl_train.curate.rules.markup import Boxes, Latex
from internvl_train.curate.rules.refusals import Refusals
from internvl_train.curate.rules.text import Encoding, Length, SpecialCharacters, Zeros
from internvl_train.curate.runner.decisions import DECISIONS, Decisions, read_decisions
from internvl_train.curate.step import READ, REVIEW, Step
from internvl_train.curate.synthesis.recaption import Recaption
from internvl_train.errors import UserError

# In the order that they run.
DEFAULT_STEPS: dict[str, type[Step]] = {
    "length": Length,
    "encoding": Encoding,
    "zeros": Zeros,
    "loops": Loops,
    "refusals": Refusals,
    "latex": Latex,
    "boxes": Boxes,
    "tiny": Tiny,
    "blank": Blank,
    "duplicates": Duplicates,
}
STEPS: dict[str, type[Step]] = {
    **DEFAULT_STEPS,
    "special_characters": SpecialCharacters,
    "blurred": Blurred,
    "similarity": Similarity,
    "perplexity": Perplexity,
    "classifier": Classifier,
    "quality": Quality,
    "repetition": Repetition,
    "recaption": Recaption,
}
DEFAULTS = "defaults"
_EXAMPLE = "like `loops`, or {step: length, max_characters: 5000}"


class Settings(Section):
    sources: Any
    output_dir: Folder
    steps: Any = None
    # By default, the file of that name in `output_dir`, if it is there.
    decisions: Annotated[list[Folder], BeforeValidator(as_list)] | None = None
    workers: Annotated[PositiveCount, Field(le=4096)] | None = None
    cache_dir: Folder | None = None
    # For each step.
    review_samples: Annotated[PositiveCount, Field(le=10_000)] = 100


@dataclass(frozen=True)
class Curation:
    settings: Settings
    sources: dict[str, Source]
    # Each has its name.
    steps: list[Step]
    # By the name of their step.
    test_sets: dict[str, dict[str, Source]]
    decisions: Decisions
    # The config, and the meta and decisions files that it names.
    files: list[Path]

    def sources_of(self, step: Step) -> frozenset[str]:
        names = {name: {name, source.category} for name, source in self.sources.items()}
        return frozenset(
            name for name, own in names.items() if own.isdisjoint(step.exempt) and (not step.only or own & {*step.only})
        )


def load_curation(config: ConfigInput, overrides: Overrides | None = None) -> Curation:
    document = Document.of(config)
    content = document.read()
    _type_options(content.get("steps"), document.read(is_typed=True).get("steps"))
    for_steps = []
    for override in parse_overrides(overrides, example="steps.loops.tolerance=2"):
        _type_options(override.value, override.typed_value)
        value = override.typed_value if override.key.endswith(".options") else override.value
        if override.key.startswith("steps."):
            name, _, setting = override.key.removeprefix("steps.").rpartition(".")
            for_steps.append((override.origin, name, setting, value))
        else:
            content[override.key] = value
    try:
        settings = Settings.model_validate(content)
    except ValidationError as error:
        raise refusal(error, lambda _: str(document), keys=list(Settings.model_fields)) from None
    entries = _entries(settings.steps, document)
    for origin, name, key, value in for_steps:
        if name not in entries:
            raise UserError(f"{origin}: steps.{name}: is not one of the steps {', '.join(entries)}. Correct it.")
        entries[name][key] = value
    steps = [_step(name, entry, document) for name, entry in entries.items()]
    read = [document.file] if document.file else []
    sources = _sources(settings.sources, f"{document}: sources", document, read)
    for step in steps:
        _check_source_names(step, sources, document)
    test_sets = {
        str(step.name): _sources(step.test_sets, f"{document}: steps.{step.name}.test_sets", document, read)
        for step in steps
        if isinstance(step, Duplicates) and step.test_sets is not None
    }
    saved = settings.output_dir / DECISIONS
    files = settings.decisions if settings.decisions is not None else [saved] if saved.is_file() else []
    return Curation(settings, sources, steps, test_sets, read_decisions(files), read + files)


def _type_options(steps: Any, typed: Any) -> None:
    """A config is read as text for its schema to convert, but only a model or a server knows the keys of `options`."""
    for entry, other in zip(steps, typed, strict=True) if isinstance(steps, list) else ():
        if isinstance(entry, dict) and "options" in entry:
            entry["options"] = other["options"]


def _sources(value: Any, origin: str, document: Document, files: list[Path]) -> dict[str, Source]:
    """A meta file is added to `files`."""
    if not isinstance(value, str | Path):
        return parse_sources(value, origin, document.folder)
    meta = Path(value).expanduser()
    files.append(document.folder / meta if not meta.exists() and (document.folder / meta).exists() else meta)
    return read_meta(files[-1])


def _entries(steps: Any, document: Document) -> dict[str, dict[str, Any]]:
    """By name, with `defaults` spelled out."""
    if not isinstance(steps, list | str | None):
        raise UserError(f"{document}: steps: must be a list of steps, each {_EXAMPLE}.")
    listed = [
        {"step": entry} if isinstance(entry, str) else entry for entry in as_list(DEFAULTS if steps is None else steps)
    ]
    for number, entry in enumerate(listed, 1):
        if not isinstance(entry, dict) or not isinstance(entry.get("step"), str):
            raise UserError(f"{document}: steps, entry {number}: must name its `step`, {_EXAMPLE}.")
    names = [_name_of(entry) for entry in listed]
    entries: dict[str, dict[str, Any]] = {}
    groups = [_defaults(entry, names, document) if entry["step"] == DEFAULTS else [entry] for entry in listed]
    for entry in chain(*groups):
        if (name := _name_of(entry)) in (*entries, READ, REVIEW) or "." in name:
            raise UserError(
                f"{document}: steps: the name `{name}` is taken or has a dot. Give that step another `name`."
            )
        entries[name] = dict(entry)
    return entries


def _name_of(entry: dict[str, Any]) -> str:
    return str(entry.get("name") or entry["step"].rpartition(":")[2])


def _defaults(entry: dict[str, Any], listed: list[str], document: Document) -> list[dict[str, Any]]:
    """Without those that the config lists itself."""
    keys = ["step", "without", "exempt", "only"]
    for key in entry.keys() - keys:
        raise UserError(f"{document}: steps.{DEFAULTS}.{key}: {unknown_among(str(key), keys)}")
    without = [str(name) for name in as_list(entry.get("without"))]
    for name in set(without) - DEFAULT_STEPS.keys():
        raise UserError(
            f"{document}: steps.{DEFAULTS}.without: `{name}` is not one of {', '.join(DEFAULT_STEPS)}. Correct it."
        )
    shared: dict[str, Any] = {key: entry[key] for key in ("exempt", "only") if key in entry}
    return [{"step": name, **shared} for name in DEFAULT_STEPS if name not in (*without, *listed)]


def _step(name: str, entry: dict[str, Any], document: Document) -> Step:
    word = entry["step"]
    if word not in STEPS and ":" not in word:
        match = nearest(word, [*STEPS, DEFAULTS])
        hint = f"Did you mean `{match}`?" if match else f"They are {', '.join(STEPS)}; name your own like MODULE:CLASS."
        raise UserError(f"{document}: steps: there is no step `{word}`. {hint}")
    kind: type[Step] = STEPS[word] if word in STEPS else _imported(word, document)
    try:
        return kind.model_validate({key: value for key, value in entry.items() if key != "step"} | {"name": name})
    except ValidationError as error:
        raise refusal(error, lambda _: str(document), ("steps", name), list(kind.model_fields)) from None


def _imported(word: str, document: Document) -> type[Step]:
    module, _, name = word.partition(":")
    if module == "__main__":
        raise UserError(
            f"{document}: steps: `{word}`: worker processes must import it. Move it into a module of its own."
        )
    # Last, so that a file beside the config cannot stand in for a library. Workers inherit the list.
    sys.path += [folder for folder in (str(document.folder.absolute()), str(Path.cwd())) if folder not in sys.path]
    try:
        kind = getattr(import_module(module), name, None)
    except (ModuleNotFoundError, ValueError, TypeError) as error:
        raise UserError(f"{document}: steps: `{word}`: {error}. Install it, or put it beside the config.") from None
    if not (isinstance(kind, type) and issubclass(kind, Step)):
        raise UserError(
            f"{document}: steps: `{word}` must be a subclass of internvl_train.curate.Step. Correct the name."
        )
    return kind


def _check_source_names(step: Step, sources: dict[str, Source], document: Document) -> None:
    known = [*sources, *filter(None, (source.category for source in sources.values()))]
    named = {"exempt": step.exempt, "only": step.only, "domains": step.domains if isinstance(step, Quality) else ()}
    for key, names in named.items():
        for name in set(names) - set(known):
            raise UserError(
                f"{document}: steps.{step.name}.{key}: `{name}` is neither a source nor a category. "
                f"Did you mean `{nearest(name, known, cutoff=0)}`?"
            )
