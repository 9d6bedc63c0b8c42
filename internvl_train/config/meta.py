"""Reads InternVL meta files into sources by name, with their paths made absolute."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from internvl_train.config.documents import ConfigInput, as_path, plain_copy, read_mapping
from internvl_train.config.error_messages import closest_match, to_user_error
from internvl_train.config.sections import Source
from internvl_train.errors import UserError
from internvl_train.io.urls import absolute, expand_braces, is_remote, local_matches

# A source with this key looks for its files only beside the meta file. The meta files that we write have it,
# so that a folder of the same name in the working directory is not read instead.
PATHS_FROM_META = "paths_from_meta"
# What users may call a source's settings, where spelling alone would not find them.
SOURCE_KEY_SYNONYMS = {
    "max_tiles": "max_dynamic_patch",
    "repeat": "repeat_time",
    "repeats": "repeat_time",
    "repeat_factor": "repeat_time",
    "weight": "repeat_time",
    "augment": "data_augment",
    "system": "system_prompt",
    "prompt": "caption_prompt",
    "timestamps": "frame_timestamps",
}
_EXAMPLE = '{"NAME": {"root": "IMAGE_FOLDER", "annotation": "ROWS.jsonl"}}'
_DATA_SUFFIXES = (".jsonl", ".parquet", ".tar", ".gz")
# An unknown key that is at least this similar to a setting's name counts as a misspelling of it.
_MISSPELLING_SIMILARITY = 0.78


def load_sources(sources: ConfigInput) -> dict[str, Source]:
    """Return the sources of a meta file, or of a mapping that is like its content."""
    if isinstance(sources, Mapping):
        return parse_sources(plain_copy(sources, "sources"), "sources", Path())
    return read_meta(as_path(sources, "sources"))


def read_meta(path: Path) -> dict[str, Source]:
    """Return the sources of a meta file. A file of rows or a config is refused."""
    if path.suffix.lower() in _DATA_SUFFIXES:
        raise UserError(f"{path}: a meta file is needed here, not the rows. Write one like {_EXAMPLE}.")
    content = read_mapping(path)
    if isinstance(content.get("output_dir"), str):
        raise UserError(f"{path}: a meta file is needed here, not a config. Put its sources in a file like {_EXAMPLE}.")
    return parse_sources(content, str(path), path.parent)


def parse_sources(entries: Any, origin: str, folder: Path) -> dict[str, Source]:
    """Validate a mapping of names to sources. `folder` holds the file that it was written in."""
    if not isinstance(entries, dict) or not entries:
        raise UserError(f"{origin}: must be one meta file, or at least one source, like {_EXAMPLE}.")
    return {str(name): _parse_source(str(name), fields, origin, folder) for name, fields in entries.items()}


def refuse_unknown_names(names: Iterable[str], sources: Mapping[str, Source], where: str) -> None:
    """Refuse a name that is neither a source's nor a category's. `where` names the setting that holds it."""
    categories = [source.category for source in sources.values() if source.category]
    known_names = [*sources, *categories]
    for name in names:
        if name not in known_names:
            suggestion = closest_match(name, known_names, cutoff=0)
            raise UserError(f"{where}: `{name}` is neither a source nor a category. Did you mean `{suggestion}`?")


def _parse_source(name: str, fields: Any, origin: str, folder: Path) -> Source:
    if not isinstance(fields, dict):
        raise UserError(f"{origin}: source `{name}` must be a mapping, like {_EXAMPLE}.")
    _refuse_misspelt_keys(fields, f"{origin}: {name}")
    settings = {key: fields[key] for key in Source.model_fields if fields.get(key) is not None}
    try:
        source = Source.model_validate(settings)
    except ValidationError as error:
        raise to_user_error(error, lambda _: origin, prefix=(name,)) from None

    search_folders = [folder.absolute()]
    if fields.get(PATHS_FROM_META) not in (True, "true"):
        # The working directory comes first because upstream's meta files rely on it.
        search_folders.insert(0, Path.cwd())
    base = _first_folder_with(source.annotation[0], search_folders, f"{origin}: {name}.annotation")
    annotation = [absolute(pattern, base) for pattern in source.annotation]
    root = None if source.root is None else absolute(source.root, base)
    return source.model_copy(update={"annotation": annotation, "root": root})


def _refuse_misspelt_keys(fields: dict[str, Any], where: str) -> None:
    """Refuse only the unknown keys that look like a setting, because meta files carry notes such as `length`."""
    for key in fields:
        if key in Source.model_fields:
            continue
        suggestion = SOURCE_KEY_SYNONYMS.get(key) or closest_match(
            str(key), Source.model_fields, _MISSPELLING_SIMILARITY
        )
        if suggestion:
            raise UserError(f"{where}.{key}: unknown key. Did you mean `{suggestion}`?")


def _first_folder_with(pattern: str, folders: list[Path], where: str) -> Path:
    """Return the first of the folders from which the pattern finds a file."""
    tried: list[str] = []
    for folder in folders:
        absolute_pattern = absolute(pattern, folder)
        if absolute_pattern in tried:
            continue
        if _finds_a_file(absolute_pattern, where):
            return folder
        tried.append(absolute_pattern)
    raise UserError(
        f"{where}: no file at {' or '.join(tried)}. "
        "Correct the path; for a folder, write FOLDER/*.parquet or FOLDER/*.tar."
    )


def _finds_a_file(pattern: str, where: str) -> bool:
    """Look only for the first local file, so that a config loads at once. Indexing checks all, remote ones too."""
    if is_remote(pattern):
        return True
    first_pattern = next(expand_braces(pattern, where))
    return any(Path(match).is_file() for match in local_matches(first_pattern))
