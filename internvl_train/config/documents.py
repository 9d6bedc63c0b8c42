"""Reads settings from a YAML file, a JSON file or a Python mapping into plain dicts."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

import yaml

from internvl_train.config.size_limits import MAX_DOCUMENT_MIB, refuse_if_oversized, too_deep_error
from internvl_train.errors import MissingFile, UserError
from internvl_train.io.paths import local_path
from internvl_train.safe_text import quoted
from internvl_train.wording import first_line

ConfigInput = str | os.PathLike[str] | Mapping[str, Any]

# YAML is slow to read, so it may spell out fewer values than JSON.
MAX_YAML_VALUES = 100_000


@dataclass(frozen=True)
class Document:
    """A config as the user gave it: a file, or a mapping in Python."""

    file: Path | None
    _mapping: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, config: ConfigInput) -> Self:
        if isinstance(config, Mapping):
            return cls(None, config)
        return cls(as_path(config, "config"))

    def __str__(self) -> str:
        """Return what messages call this document."""
        return str(self.file or "config")

    @property
    def folder(self) -> Path:
        """Return the folder in which the files that it names are also looked for."""
        return self.file.parent if self.file else Path()

    def read(self, is_typed: bool = False) -> dict[str, Any]:
        """Return a new copy of its content. `is_typed` is as in `parse_yaml`."""
        if self.file:
            return read_mapping(self.file, is_typed)
        return plain_copy(self._mapping or {}, str(self))


def as_path(argument: object, origin: str) -> Path:
    """Return the path for an argument that must be a path or a mapping, and that is not a mapping."""
    if not isinstance(argument, str | os.PathLike):
        raise UserError(f"{origin}: must be a file's path or a dict, not {quoted(argument, 80)}.")
    return local_path(argument)


def plain_copy(mapping: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Return a deep copy of a mapping from Python, as a JSON file would hold it: with lists, and paths as text."""

    def as_json(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            return dict(value)
        # These two cover NumPy's numbers.
        if isinstance(value, Integral):
            return int(value)
        if isinstance(value, Real):
            return float(value)
        raise UserError(
            f"{origin}: {quoted(value, 80)} cannot be a setting. Use text, numbers, paths, lists and dicts."
        )

    refuse_if_oversized(mapping, origin)
    try:
        text = json.dumps(mapping, default=as_json)
    except TypeError:
        raise UserError(f"{origin}: has a key that is not text. Use text for every key.") from None
    except ValueError as error:
        raise UserError(f"{origin}: {error}. Correct the setting.") from None
    copy: dict[str, Any] = json.loads(text)
    return copy


def read_mapping(path: Path, is_typed: bool = False) -> dict[str, Any]:
    """Read a file named `*.json` as JSON, and any other as YAML. `is_typed` is as in `parse_yaml`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_DOCUMENT_MIB * 2**20 + 1)
    except OSError as error:
        error_type = MissingFile if isinstance(error, FileNotFoundError) else UserError
        raise error_type(f"{path.absolute()!s:.1000}: {error.strerror}. Check the path.") from None
    if len(content) > MAX_DOCUMENT_MIB * 2**20:
        raise UserError(f"{path}: over {MAX_DOCUMENT_MIB} MiB, so it is not a config or a meta file.")
    if path.suffix.lower() == ".json":
        mapping = _parse_json(content, str(path))
    else:
        mapping = parse_yaml(content, str(path), is_typed)
    if not isinstance(mapping, dict):
        raise UserError(f"{path}: must hold a mapping of keys to values. If it holds rows, name it as `data.sources`.")
    return mapping


def parse_yaml(text: str | bytes, origin: str, is_typed: bool = False) -> Any:
    """Parse YAML. Numbers and booleans stay text for the schema to convert, unless `is_typed` is set."""
    try:
        loader = _TypedLoader(text, origin) if is_typed else _TextLoader(text, origin)
        root = loader.get_single_node()
        # Until values are built from the nodes, an alias has cost nothing.
        refuse_if_oversized(root, origin)
        return root and loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except RecursionError:
        raise too_deep_error(origin) from None
    # A value that does not suit its tag, as in `!!bool maybe`, raises all sorts of errors.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise UserError(f"{origin}: not valid YAML: {first_line(error):.300}.") from None


def _parse_json(content: bytes, origin: str) -> Any:
    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _refuse_repeated_keys(key for key, _ in pairs)
        return dict(pairs)

    try:
        document = json.loads(content, object_pairs_hook=build_object)
    except RecursionError:
        raise too_deep_error(origin) from None
    except ValueError as error:
        raise UserError(f"{origin}: not valid JSON: {error}.") from None
    refuse_if_oversized(document, origin)
    return document


def _refuse_repeated_keys(keys: Iterable[str]) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise ValueError(f"the key `{key:.80}` appears twice in one mapping. Remove or rename one")
        seen.add(key)


class _LimitedLoader(yaml.SafeLoader):
    """A loader that gives up early on a huge document."""

    def __init__(self, text: str | bytes, origin: str) -> None:
        super().__init__(text)
        self._origin = origin
        self._values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._values += 1
        if self._values > MAX_YAML_VALUES:
            raise UserError(f"{self._origin}: has over {MAX_YAML_VALUES:,} values. Use patterns, or save it as JSON.")
        return super().compose_node(parent, index)


class _TextLoader(_LimitedLoader):
    """A loader that leaves every scalar but null as text, and refuses repeated keys.

    YAML 1.1's types would make `4e-5` text, `010` eight and `no` false.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _refuse_repeated_keys(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node


class _TypedLoader(_LimitedLoader):
    """A loader with YAML's types, for values that no schema knows. It also reads `1e-2` as a number."""


_TypedLoader.add_implicit_resolver(
    tag="tag:yaml.org,2002:float", regexp=re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), first="-0123456789"
)
