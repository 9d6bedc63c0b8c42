"""Reads sources by name, with their paths made absolute, from a meta file or from the path of the data itself."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from internvl_train.config.documents import ConfigInput, as_path, plain_copy, read_mapping
from internvl_train.config.error_messages import closest_match, to_user_error
from internvl_train.config.size_limits import MAX_DOCUMENT_MIB
from internvl_train.config.source import Source
from internvl_train.errors import MissingFile, UserError
from internvl_train.io.location import Location
from internvl_train.io.paths import local_path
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
    "system_message": "system_prompt",
    "question": "prompt",
    "num_repeats": "repeat_time",
    "sample_ratio": "repeat_time",
    "sampling_rate": "repeat_time",
    "sampling_strategy": "max_samples",
    "num_samples": "max_samples",
    "limit": "max_samples",
    "max_patches": "max_dynamic_patch",
    "file_name": "annotation",
    "path": "annotation",
    "json_path": "annotation",
    "image_root": "root",
    "image_folder": "root",
    "media_root": "root",
    "timestamps": "frame_timestamps",
}
_EXAMPLE = '{"NAME": {"root": "IMAGE_FOLDER", "annotation": "ROWS.jsonl"}}'
# Public meta files carry these, and so does any key that starts with `_`. They change nothing.
# fmt: off
_NOTES = frozenset({
    "length", "size", "name", "description", "comment", "comments", "note", "notes", "source", "url", "homepage",
    "license", "citation", "version", "language", "task", "task_type", "data_type", "conv_style",
})
# fmt: on
_META_SUFFIXES = (".yaml", ".yml", ".meta", "")
# `shard` and `curate` write this into their folders.
_OUR_META_FILE = "meta.json"


def load_sources(sources: ConfigInput) -> dict[str, Source]:
    """Return the sources that a path names, or those of a mapping that is like a meta file's content."""
    if isinstance(sources, Mapping):
        return parse_sources(plain_copy(sources, "sources"), "sources", Path())
    return read_meta(sources if isinstance(sources, str) else as_path(sources, "sources"))


def read_meta(location: str | Path, folder: Path = Path()) -> dict[str, Source]:
    """Return the sources of a meta file, or the one source that a data file, a pattern or a folder is.

    Data that is not in the working directory is also looked for in `folder`.
    """
    location = Location(os.fspath(location))
    meta_file = None if is_remote(location) else _meta_file_at(local_path(location))
    if meta_file is None:
        return parse_sources({_source_name_for(location): location}, location, folder)
    content = read_mapping(meta_file)
    if isinstance(content.get("output_dir"), str):
        raise UserError(f"{location}: data is needed here, not a config. Put its sources in a file like {_EXAMPLE}.")
    return parse_sources(content, str(meta_file), meta_file.parent)


def _meta_file_at(path: Path) -> Path | None:
    """Return the meta file that the path is, or that a folder of ours has. Return None if the path is data."""
    if path.is_dir():
        inside = path / _OUR_META_FILE
        return inside if inside.is_file() and PATHS_FROM_META.encode() in _start_of(inside) else None
    suffix = path.suffix.lower()
    if suffix == ".json" and path.is_file():
        return None if _holds_rows(path) else path
    is_pattern = "*" in str(path) or "{" in str(path)
    is_missing_folder = not suffix and not path.exists()
    return path if suffix in (*_META_SUFFIXES, ".json") and not is_pattern and not is_missing_folder else None


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_DOCUMENT_MIB * 2**20 + 1)


def _holds_rows(path: Path) -> bool:
    """Tell a `.json` file of rows from a meta file, which is one small object of sources."""
    start = _start_of(path)
    text = start.decode(json.detect_encoding(start), errors="replace").strip()
    if text.startswith("[") or len(start) > MAX_DOCUMENT_MIB * 2**20:
        return True
    try:
        first_value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return False  # It gets the message for a meta file that is not JSON.
    if text[end:].lstrip().startswith("{"):
        return True
    if not isinstance(first_value, dict) or not first_value or first_value.keys() & {"annotation", "output_dir"}:
        return False
    values = first_value.values()
    if any(isinstance(value, dict) and value.keys() & {"annotation", "root"} for value in values):
        return False
    return not all(isinstance(value, dict) for value in values)


def _source_name_for(location: str) -> str:
    """Return `bills` for `data/bills.csv`, for `data/bills` and for `data/bills/*.tar`."""
    parts = location.split("/") if is_remote(location) else local_path(location).resolve().parts
    if not is_remote(location) and Path(location).name not in ("", ".."):
        parts = (*parts[:-1], Path(location).name)  # A link keeps its own name.
    names = [part.partition(".")[0] for part in parts if "*" not in part and "{" not in part]
    return next((name for name in reversed(names) if name.strip("/")), "data")


def parse_sources(entries: Any, origin: str, folder: Path) -> dict[str, Source]:
    """Validate a mapping of names to sources. `folder` holds the file that it was written in."""
    if not isinstance(entries, dict) or not entries or isinstance(entries.get("annotation"), str | list):
        raise UserError(f"{origin}: must be one path, or at least one source by its name, like {_EXAMPLE}.")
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
    if isinstance(fields, str):
        fields = {"annotation": fields}
    if not isinstance(fields, dict):
        raise UserError(f"{origin}: source `{name}` must be a path or a mapping, like {_EXAMPLE}.")
    _refuse_unknown_keys(fields, f"{origin}: {name}")
    settings = {key: fields[key] for key in Source.model_fields if fields.get(key) is not None}
    try:
        source = Source.model_validate(settings)
    except ValidationError as error:
        raise to_user_error(error, lambda _: origin, prefix=(name,)) from None

    search_folders = [folder.absolute()]
    if fields.get(PATHS_FROM_META) not in (True, "true"):
        # The working directory comes first because upstream's meta files rely on it.
        search_folders.insert(0, Path.cwd())
    for location in filter(None, [*source.annotation, source.root]):
        if not is_remote(location):
            local_path(location, where=f"{origin}: {name}: ")
    base = _first_folder_with(source.annotation[0], search_folders, f"{origin}: {name}.annotation")
    annotation = [absolute(pattern, base) for pattern in source.annotation]
    root = None if source.root is None else absolute(source.root, base)
    return source.model_copy(update={"annotation": annotation, "root": root})


def _refuse_unknown_keys(fields: dict[str, Any], where: str) -> None:
    for key in map(str, fields):
        if key in Source.model_fields or key in _NOTES or key == PATHS_FROM_META or key.startswith("_"):
            continue
        suggestion = SOURCE_KEY_SYNONYMS.get(key) or closest_match(key, Source.model_fields)
        advice = f"Did you mean `{suggestion}`?" if suggestion else f"The keys are {', '.join(Source.model_fields)}."
        raise UserError(f"{where}.{key}: unknown key. {advice} If it is only a note, write it as `_{key}`.")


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
    raise MissingFile(f"{where}: no file at {' or '.join(tried)}. Correct the path.")


def _finds_a_file(pattern: str, where: str) -> bool:
    """Look only for the first local file, so that a config loads at once. Indexing checks all, remote ones too."""
    if is_remote(pattern):
        return True
    first_pattern = next(expand_braces(pattern, where))
    return any(Path(match).is_file() or "*" not in first_pattern for match in local_matches(first_pattern))
