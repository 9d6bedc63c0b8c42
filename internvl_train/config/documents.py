"""Reads YAML and JSON settings files into plain mappings."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from internvl_train.errors import UserError

ConfigInput = str | os.PathLike[str] | Mapping[str, Any]

MAX_DOCUMENT_BYTES = 16 * 2**20


def _refuse_repeats(keys: Iterable[str]) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise ValueError(f"the key `{key}` appears twice in one mapping. Remove or rename one")
        seen.add(key)


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert: YAML 1.1 would make `4e-5` text, `010` eight and `no` false."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _refuse_repeats(str(key.value) for key, _ in node.value)
        return node


class _TypedLoader(yaml.SafeLoader):
    """For values that no schema knows. It reads `1e-2` as a number."""


_TypedLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), "-0123456789")


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _refuse_repeats(key for key, _ in pairs)
    return dict(pairs)


def parse_yaml(text: str | bytes, origin: str, is_typed: bool = False) -> Any:
    try:
        return yaml.load(text, _TypedLoader if is_typed else _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin}: not valid YAML: {error}.") from None


def read_mapping(path: Path, is_typed: bool = False) -> dict[str, Any]:
    """A file named `*.json` is read as JSON, any other as YAML."""
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise UserError(f"{path}: over {MAX_DOCUMENT_BYTES >> 20} MiB, so it is not a config or a meta file.")
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path.absolute()}: {error.strerror}. Check the path.") from None
    if path.suffix.lower() == ".json":
        try:
            document = json.loads(content, object_pairs_hook=_json_object)
        except ValueError as error:
            raise UserError(f"{path}: not valid JSON: {error}.") from None
    else:
        document = parse_yaml(content, str(path), is_typed)
    if not isinstance(document, dict):
        raise UserError(f"{path}: must hold a mapping of keys to values. If it holds rows, name it in a meta file.")
    return document


def plain_copy(mapping: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Return a deep copy of a mapping from Python, as a JSON file would hold it: with lists, and paths as text."""

    def as_json(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            return dict(value)
        raise UserError(f"{origin}: {value!r:.80} cannot be a setting. Use text, numbers, paths, lists and dicts.")

    copy: dict[str, Any] = json.loads(json.dumps(mapping, default=as_json))
    return copy


@dataclass(frozen=True)
class Document:
    """A config as the user gave it: a file, or a mapping in Python."""

    file: Path | None
    _mapping: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, config: ConfigInput) -> Self:
        return cls(None, config) if isinstance(config, Mapping) else cls(Path(config).expanduser())

    def __str__(self) -> str:
        return str(self.file or "config")

    @property
    def folder(self) -> Path:
        """Return the folder in which the files that it names are also looked for."""
        return self.file.parent if self.file else Path()

    def read(self, is_typed: bool = False) -> dict[str, Any]:
        """Return a new copy of its content."""
        return read_mapping(self.file, is_typed) if self.file else plain_copy(self._mapping or {}, str(self))
