"""Reads a curation's config, together with the meta files and the decisions files that it names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from internvl_train.config import Source, read_meta
from internvl_train.config.documents import ConfigInput, Document
from internvl_train.config.error_messages import to_user_error
from internvl_train.config.field_types import Folder, PositiveCount, Section, as_list
from internvl_train.config.meta import parse_sources
from internvl_train.config.overrides import Override, Overrides, parse_overrides
from internvl_train.config.source import PictureSource
from internvl_train.curate.duplicates.step import Duplicates
from internvl_train.curate.runner.decisions import DECISIONS_FILE, Decisions, read_decisions
from internvl_train.curate.step import Step
from internvl_train.curate.step_config import build_steps, check_source_names
from internvl_train.data.sources.conversions.image_folders import has_answers
from internvl_train.data.sources.folder_listing import list_folder_tree
from internvl_train.io.paths import local_path
from internvl_train.io.urls import is_remote

# A trial's result goes into this folder of `output_dir`, so that it never replaces a whole one.
_TRIAL_FOLDER = "trial"


class Settings(Section):
    """The top-level keys of a curation's config. `load_curation` validates `sources` and `steps`."""

    sources: Any
    output_dir: Folder
    steps: Any = None
    # The default is `decisions.json` in `output_dir` and in its trial's folder, where there is one.
    decisions: Annotated[list[Folder], BeforeValidator(as_list)] | None = None
    workers: Annotated[PositiveCount, Field(le=4096)] | None = None
    cache_dir: Folder | None = None
    # The review page shows this many flagged samples of each step.
    review_samples: Annotated[PositiveCount, Field(le=10_000)] = 100
    # A trial takes only so many rows of each source.
    limit: PositiveCount | None = None


@dataclass(frozen=True)
class Curation:
    """A validated config, with all that it refers to already read."""

    settings: Settings
    sources: dict[str, Source]
    # They are in the order that they run, and each has its `name` set.
    steps: list[Step]
    # The sources of the test sets, by the name of the step that looks for their leaks.
    test_sets: dict[str, dict[str, Source]]
    decisions: Decisions
    # The config, and the meta and decisions files that it names. The result must not replace any of them.
    input_files: list[Path]

    def sources_examined_by(self, step: Step) -> frozenset[str]:
        """Return the names of the sources that the step's `exempt` and `only` leave for it to examine."""
        examined = set()
        for name, source in self.sources.items():
            labels = {name, source.category}
            is_exempt = not labels.isdisjoint(step.exempt)
            is_selected = not step.only or not labels.isdisjoint(step.only)
            if is_selected and not is_exempt:
                examined.add(name)
        return frozenset(examined)

    def sources_with_optional_text(self) -> set[str]:
        """Return the names of the bare folders, and of the sources for which a step starts from the pictures."""
        names = {name for name, source in self.sources.items() if isinstance(source, PictureSource)}
        return names.union(*(self.sources_examined_by(step) for step in self.steps if step.STARTS_FROM_PICTURES))


def load_curation(config: ConfigInput, overrides: Overrides | None = None) -> Curation:
    """Read and validate a config, from a file or a mapping. No rows are read yet."""
    document = Document.of(config)
    settings, step_overrides = _read_settings(document, overrides)
    if settings.limit:
        settings = settings.model_copy(update={"output_dir": settings.output_dir / _TRIAL_FOLDER})
    steps = build_steps(settings.steps, step_overrides, document)
    input_files = [document.file] if document.file else []

    def read_sources(value: Any, key: str) -> dict[str, Source]:
        """Read sources that are given inline or by a path, which joins `input_files`."""
        if not isinstance(value, str | Path):
            return parse_sources(value, f"{document}: {key}", document.folder)
        if is_remote(str(value)):
            return read_meta(value)
        meta_file = _find_meta_file(value, document)
        input_files.append(meta_file)
        return read_meta(meta_file, document.folder)

    sources = {
        name: allowing_bare_folders(source) for name, source in read_sources(settings.sources, "sources").items()
    }
    for step in steps:
        check_source_names(step, sources, document)
    test_sets = {
        str(step.name): {
            name: allowing_bare_folders(source.for_held_out_data())
            for name, source in read_sources(step.test_sets, f"steps.{step.name}.test_sets").items()
        }
        for step in steps
        if isinstance(step, Duplicates) and step.test_sets is not None
    }
    decisions_files = _decisions_files(settings)
    return Curation(
        settings=settings,
        sources=sources,
        steps=steps,
        test_sets=test_sets,
        decisions=read_decisions(decisions_files),
        input_files=input_files + decisions_files,
    )


def allowing_bare_folders(source: Source) -> Source:
    """Return a source of folders that have only images and videos as one that needs no answers."""
    folders = [path for path in source.annotation if not is_remote(path) and Path(path).is_dir()]
    if folders == source.annotation and not any(has_answers(list_folder_tree(folder)) for folder in folders):
        return source.for_pictures_alone()
    return source


def _read_settings(document: Document, overrides: Overrides | None) -> tuple[Settings, list[Override]]:
    """Return the settings with their overrides applied, and the overrides that are meant for single steps."""
    content = document.read()
    _use_typed_options(content.get("steps"), document.read(is_typed=True).get("steps"))
    step_overrides = []
    for override in parse_overrides(overrides, example="steps.loops.tolerance=2"):
        _use_typed_options(override.value, override.typed_value)
        value = override.typed_value if "options" in override.key.split(".") else override.value
        if override.key.startswith("steps."):
            step_overrides.append(override._replace(value=value))
        else:
            content[override.key] = value
    try:
        return Settings.model_validate(content), step_overrides
    except ValidationError as error:
        raise to_user_error(error, lambda _: str(document), keys=list(Settings.model_fields)) from None


def _use_typed_options(steps: Any, typed_steps: Any) -> None:
    """Replace the `options` of each of `steps` with those of `typed_steps`, the same list read with YAML's types.

    A config is read as text for its schema to convert, but only a model or a server knows the keys of `options`.
    """
    if isinstance(steps, list):
        for config, typed_config in zip(steps, typed_steps, strict=True):
            _use_typed_options(config, typed_config)
    elif isinstance(steps, dict):
        # A step's second model has options too.
        for (key, value), typed_value in zip(steps.items(), typed_steps.values(), strict=False):
            if key == "options":
                steps[key] = typed_value
            else:
                _use_typed_options(value, typed_value)


def _find_meta_file(name: str | Path, document: Document) -> Path:
    """Return the path as it is written, unless the file is found only beside the config."""
    path = local_path(name)
    beside_config = document.folder / path
    if not path.exists() and beside_config.exists():
        return beside_config
    return path


def _decisions_files(settings: Settings) -> list[Path]:
    if settings.decisions is not None:
        return settings.decisions
    default_files = [folder / DECISIONS_FILE for folder in (settings.output_dir / _TRIAL_FOLDER, settings.output_dir)]
    return [file for file in default_files if file.is_file()]
