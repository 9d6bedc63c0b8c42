"""Overrides of single settings: `KEY=VALUE` on the command line, or a mapping of dotted keys in Python."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from internvl_train.config.documents import parse_yaml, plain_copy
from internvl_train.errors import UserError
from internvl_train.safe_text import quoted

Overrides = Mapping[str, Any] | Sequence[str]

# What messages call the two origins.
_COMMAND_LINE = "command line"
_PYTHON = "overrides"


class Override(NamedTuple):
    """One new value for a dotted key."""

    key: str
    # Numbers from the command line are still text here, for the schema to convert.
    value: Any
    # The same value with YAML's types, for a setting that has no schema.
    typed_value: Any
    # Where it was given, for messages.
    origin: str


def parse_overrides(overrides: Overrides | None, example: str) -> list[Override]:
    """Return the overrides in their order. `example` is shown beside one that is malformed."""
    if overrides is None:
        return []
    if isinstance(overrides, Mapping):
        values = plain_copy(overrides, _PYTHON)
        return [Override(key, value, typed_value=value, origin=_PYTHON) for key, value in values.items()]
    if isinstance(overrides, str) or not isinstance(overrides, Iterable):
        return [_parse_argument(overrides, example)]
    return [_parse_argument(argument, example) for argument in overrides]


def as_arguments(overrides: Overrides | None) -> tuple[str, ...]:
    """Return valid overrides as they would be written on a command line."""
    return tuple(
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value, *_ in parse_overrides(overrides, example="")
    )


def _parse_argument(argument: object, example: str) -> Override:
    if not isinstance(argument, str):
        raise UserError(
            f"{_PYTHON}: {quoted(argument, 80)} is not an override. "
            f"Give a dict of dotted keys, or texts like {example}."
        )
    key, equals_sign, text = argument.partition("=")
    if not equals_sign or not key:
        raise UserError(f"{_COMMAND_LINE}: `{argument}` is not an override. Write it like {example}.")
    if not _is_yaml(key, text):
        return Override(key, text, typed_value=text, origin=_COMMAND_LINE)
    where = f"{_COMMAND_LINE}: {key}"
    return Override(key, parse_yaml(text, where), parse_yaml(text, where, is_typed=True), _COMMAND_LINE)


def _is_yaml(key: str, text: str) -> bool:
    """Return whether a value is `null`, a list or a mapping. Any other value stays as it was typed."""
    if text == "null":
        return True
    # A prompt is free text, which may open with a bracket.
    if key.endswith(("_prompt", ".prompt")):
        return False
    # A pattern such as `{000..099}.tar` only opens like a mapping.
    is_mapping = text.startswith("{") and text.rstrip().endswith("}")
    return is_mapping or text.startswith("[")
