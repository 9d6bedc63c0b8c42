"""Takes a JSON answer apart into its fields, for `json_f1`."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

# A field is the keys that lead to a value, and the value's text. Places in lists do not count.
Field = tuple[tuple[str, ...], str]

_CODE_BLOCK = re.compile(r"```\w*(.*?)```", re.DOTALL)
_DECIMAL_FRACTION = re.compile(r"-?\d+\.\d+")


def json_fields(text: str) -> Counter[Field] | None:
    """Return the fields of the object or list that starts at the text's first bracket, or None if it is not JSON."""
    if block := _CODE_BLOCK.search(text):
        text = block[1]
    start = re.search(r"[{\[]", text)
    if start is None:
        return None
    try:
        value, _ = json.JSONDecoder(parse_float=str, parse_int=str).raw_decode(text, start.start())
        return Counter(_fields_of(value, keys=()))
    except (ValueError, RecursionError):
        return None


def _fields_of(value: Any, keys: tuple[str, ...]) -> Iterator[Field]:
    """Yield each value that is not blank. A model that leaves out an empty field has missed nothing."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _fields_of(item, (*keys, key))
    elif isinstance(value, list):
        for item in value:
            yield from _fields_of(item, keys)
    elif isinstance(value, bool):
        yield keys, json.dumps(value)
    elif value is not None and str(value).strip():
        text = " ".join(str(value).split())
        yield keys, text.rstrip("0").rstrip(".") if _DECIMAL_FRACTION.fullmatch(text) else text
