"""InternVL meta files: the sources by name, with their paths made absolute."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from internvl_train.config.documents import ConfigInput, plain_copy, read_mapping
from internvl_train.config.problems import nearest, refusal
from internvl_train.config.schema import Source
from internvl_train.errors import UserError
from internvl_train.io.urls import absolute, expand_braces, is_remote, local_matches

EXAMPLE = '{"NAME": {"root": "IMAGE_FOLDER", "annotation": "ROWS.jsonl"}}'
# For meta files that we write: a folder of the same name in the working directory must not be read instead.
BESIDE_META = "paths_from_meta"
OTHER_NAMES = {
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


def load_sources(sources: ConfigInput) -> dict[str, Source]:
    """Return the sources of a meta file, or of a mapping that is like its content."""
    if isinstance(sources, Mapping):
        return parse_sources(plain_copy(sources, "sources"), "sources", Path())
    return read_meta(Path(sources).expanduser())


def read_meta(path: Path) -> dict[str, Source]:
    if path.suffix.lower() in (".jsonl", ".parquet", ".tar", ".gz"):
        raise UserError(f"{path}: a meta file is needed here, not the rows. Write one like {EXAMPLE}.")
    entries = read_mapping(path)
    if isinstance(entries.get("output_dir"), str):
        raise UserError(f"{path}: a meta file is needed here, not a config. Put its sources in a file like {EXAMPLE}.")
    return parse_sources(entries, str(path), path.parent)


def parse_sources(entries: Any, origin: str, folder: Path) -> dict[str, Source]:
    """`folder` holds the file that the entries were written in."""
    if not isinstance(entries, dict) or not entries:
        raise UserError(f"{origin}: must be one meta file, or at least one source, like {EXAMPLE}.")
    return {str(name): _parse_source(str(name), entry, origin, folder) for name, entry in entries.items()}


def _parse_source(name: str, entry: Any, origin: str, folder: Path) -> Source:
    if not isinstance(entry, dict):
        raise UserError(f"{origin}: source `{name}` must be a mapping, like {EXAMPLE}.")
    # Meta files carry notes such as `length`, so only a key that looks like a misspelt setting is refused.
    for key in entry.keys() - Source.model_fields.keys():
        if match := OTHER_NAMES.get(key) or nearest(str(key), Source.model_fields, cutoff=0.78):
            raise UserError(f"{origin}: {name}.{key}: unknown key. Did you mean `{match}`?")
    try:
        source = Source.model_validate({key: entry[key] for key in Source.model_fields if entry.get(key) is not None})
    except ValidationError as error:
        raise refusal(error, lambda _: origin, prefix=(name,)) from None

    # The working directory comes first because upstream's meta files rely on it.
    bases = list(
        dict.fromkeys([*([] if entry.get(BESIDE_META) in (True, "true") else [Path.cwd()]), folder.absolute()])
    )
    where = f"{origin}: {name}.annotation"
    base = next((base for base in bases if _finds_a_file(absolute(source.annotation[0], base), where)), None)
    if base is None:
        tried = " or ".join(dict.fromkeys(absolute(source.annotation[0], base) for base in bases))
        raise UserError(
            f"{where}: no file at {tried}. Correct the path; for a folder, write FOLDER/*.parquet or FOLDER/*.tar."
        )
    annotation = [absolute(pattern, base) for pattern in source.annotation]
    root = None if source.root is None else absolute(source.root, base)
    return source.model_copy(update={"annotation": annotation, "root": root})


def _finds_a_file(pattern: str, where: str) -> bool:
    """Only a first look, since a config is answered at once. Indexing checks every file, remote ones too."""
    if is_remote(pattern):
        return True
    first = next(expand_braces(pattern, where))
    return any(Path(match).is_file() for match in local_matches(first))
