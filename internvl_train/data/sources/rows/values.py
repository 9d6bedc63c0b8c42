"""Reads the values of fields, which a table may have turned into text."""

import ast
import json
import math
from contextlib import suppress
from typing import Any

from internvl_train.errors import BadSample
from internvl_train.safe_text import quoted

# A workbook's cell without a text is an object with this key. That makes its row bad only if its column is used.
UNREADABLE_CELL = "unreadable cell"
EMPTY_VALUES: tuple[Any, ...] = (None, "", [], {})
_MAX_PYTHON_LITERAL_CHARACTERS = 2**20


def is_empty(value: Any) -> bool:
    """Tell a missing value from one that is only false, such as a label of 0."""
    return value in EMPTY_VALUES


def structured(value: Any) -> Any:
    """Return the list or the object that a text spells, as JSON or as pandas prints it. Return anything else as is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    if len(value) <= _MAX_PYTHON_LITERAL_CHARACTERS:
        # This reads literals and runs nothing. The trip through JSON refuses those that JSON lacks, such as sets.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
    return value


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, and any other value as a list of one."""
    return value if isinstance(value, list) else [value]


def as_objects(value: Any, name: str) -> list[dict[str, Any]]:
    """Return a field's value as a list of objects. Tables also store one as text, or as an object of lists."""
    value = structured(value)
    if isinstance(value, list):
        if set(map(type, value)) <= {dict}:
            return value
        items = [item if isinstance(item, dict) else structured(item) for item in value]
        if all(isinstance(item, dict) for item in items):
            return items
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        lengths = {len(column) for column in value.values()}
        if len(lengths) == 1:
            return [{key: column[index] for key, column in value.items()} for index in range(lengths.pop())]
    raise BadSample(f"`{name}` is {quoted(value, 40)}, not a list of objects")


def as_text(value: Any, description: str) -> str:
    """Return the value as text. A finite number will do, but a boolean will not."""
    if type(value) in (str, int) or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    raise not_text_error(value, description)


def not_text_error(value: Any, description: str) -> BadSample:
    if isinstance(value, dict) and UNREADABLE_CELL in value:
        return BadSample(f"{description} is the cell {value[UNREADABLE_CELL]!s:.100}; make it a text in the workbook")
    return BadSample(f"{description} is {quoted(value, 60)}, not one text")


def as_number(value: Any) -> float | None:
    """Return the finite number that the value is, or that a table's cell spells. Otherwise return None."""
    if type(value) in (int, float, str):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := float(value)):
                return number
    return None


def as_weight(value: Any) -> float | None:
    """Return a weight or a flag as a number, or None if it is neither."""
    if isinstance(value, bool):
        return float(value)
    return {"true": 1.0, "false": 0.0}.get(str(value).lower(), as_number(value))
