"""Refuses settings that are absurdly large or deep, such as a few lines of YAML whose aliases stand for gigabytes."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import yaml

from internvl_train.errors import UserError

MAX_DOCUMENT_MIB = 16
MAX_DEPTH = 32
MAX_VALUES = 1_000_000


def refuse_if_oversized(document: Any, origin: str) -> None:
    """Refuse settings, or the YAML nodes of some, that would take too long or too much memory to work through."""
    level = [document]
    values = characters = 0
    for _ in range(MAX_DEPTH):
        next_level: list[Any] = []
        for value in level:
            content = value.value if isinstance(value, yaml.Node) else value
            if isinstance(content, str):
                characters += len(content)
            elif isinstance(value, yaml.MappingNode):
                next_level += chain.from_iterable(content)
            elif isinstance(content, Mapping):
                next_level += chain.from_iterable(content.items())
            elif isinstance(content, list | tuple):
                next_level += content
            if values + len(next_level) > MAX_VALUES or characters > MAX_DOCUMENT_MIB * 2**20:
                raise UserError(
                    f"{origin}: stands for over {MAX_VALUES:,} values or {MAX_DOCUMENT_MIB} MiB of text, with any "
                    "aliases written out. Name many files by a pattern."
                )
        if not next_level:
            return
        values += len(next_level)
        level = next_level
    raise too_deep_error(origin)


def too_deep_error(origin: str) -> UserError:
    return UserError(f"{origin}: is nested over {MAX_DEPTH} deep, or contains itself. No setting needs that.")
