"""Overrides of single settings: `KEY=VALUE` on the command line, or a mapping of dotted keys in Python."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from internvl_train.config.documents import parse_yaml, plain_copy
from internvl_train.errors import UserError

Overrides = Mapping[str, Any] | Sequence[str]

COMMAND_LINE = "command line"


class Override(NamedTuple):
    """One new value for a dotted key."""

    key: str
    # Numbers from the command line are still text here, for the schema to convert.
    value: Any
    # The same with YAML's own types, for a setting that has no schema.
    typed_value: Any
    # Where it was given, for messages.
    origin: str


def parse_overrides(overrides: Overrides | None, example: str) -> list[Override]:
    """Return the overrides in their order. `example` is shown beside one that is malformed."""
    if isinstance(overrides, Mapping):
        values = plain_copy(overrides, "overrides")
        return [Override(key, value, value, "overrides") for key, value in values.items()]
    if isinstance(overrides, str):
        overrides = [overrides]
    return [_parse_argument(argument, example) for argument in overrides or ()]


def _parse_argument(argument: str, example: str) -> Override:
    key, equals, text = argument.partition("=")
    if not equals or not key:
        raise UserError(f"{COMMAND_LINE}: `{argument}` is not an override. Write it like {example}.")
    if not _is_yaml(key, text):
        return Override(key, text, text, COMMAND_LINE)
    where = f"{COMMAND_LINE}: {key}"
    return Override(key, parse_yaml(text, where), parse_yaml(text, where, is_typed=True), COMMAND_LINE)


def _is_yaml(key: str, text: str) -> bool:
    """Only `null`, lists and mappings are parsed. Any other value stays as it was typed."""
    if text == "null":
        return True
    if key.endswith(("_prompt", ".prompt")):
        return False
    # A pattern such as `{000..099}.tar` only opens like a mapping.
    is_mapping = text.startswith("{") and text.rstrip().endswith("}")
    return is_mapping or text.startswith("[")
