"""Hands out the fields of a row, a turn or a part by name, and remembers which of them nobody has read.

A field's *name* is its key in lower case, with `_` between words: `File Name` and `fileName` are `file_name`.
"""

import ast
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar

from internvl_train.config import Source
from internvl_train.errors import BadSample

# The fields that a source's settings put out of use move under this key, so that a row that is written again has them.
SET_ASIDE = "ignored_fields"
# A workbook's cell without a text is an object with this key. That makes its row bad only if its column is used.
UNREADABLE_CELL = "unreadable cell"
# On a turn or a part, 0 under one of these means that it is not learned.
WEIGHT_NAMES = ("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "train", "training")
_WORD_START = re.compile("(?<=[a-z])(?=[A-Z])")
_EMPTY_VALUES: tuple[Any, ...] = (None, "", [], {})
_MAX_PYTHON_LITERAL_CHARACTERS = 2**20
# Rows whose keys are data themselves could otherwise fill the memory.
_MAX_TALLIED_FIELDS = 1000


# This is a `FieldTally` as JSON holds it.
StoredTally = dict[str, list[str]]


def is_empty(value: Any) -> bool:
    """Tell a missing value from one that is only false, such as a label of 0."""
    return value in _EMPTY_VALUES


@lru_cache(maxsize=4096)
def name_of(key: str) -> str:
    return "_".join(_WORD_START.sub(" ", key).lower().replace("-", " ").split())


@lru_cache(maxsize=1024)
def _keys_by_name(keys: tuple[str, ...]) -> dict[str, str]:
    """Name each key. Of two that would share a name, the one that is spelled so gets it, and the other its own."""
    keys_by_name = {key: key for key in keys if key == name_of(key)}
    for key in keys:
        if key != name_of(key):
            keys_by_name[key if name_of(key) in keys_by_name else name_of(key)] = key
    return keys_by_name


def _is_struct_of_nulls(name: str, value: Any) -> bool:
    """Tell what Parquet has for an object that only other rows have. A call's arguments may really be null."""
    return isinstance(value, dict) and name != "arguments" and all(item is None for item in value.values())


class Fields:
    """The fields of one JSON object. An empty field counts as absent, as in Parquet every row has every column."""

    __slots__ = ("_stored", "keys", "place", "unread", "values")

    def __init__(self, stored: Mapping[str, Any], place: str = "") -> None:
        """`place` says what the object is, such as "a turn". A row has none."""
        self._stored = stored
        self.place = place
        # This has each field's key as it is written, by its name. Empty fields are in it too.
        self.keys = _keys_by_name(tuple(stored))
        self.values = {name: stored[key] for name, key in self.keys.items() if stored[key] not in _EMPTY_VALUES}
        if dict in map(type, self.values.values()):
            self.values = {name: value for name, value in self.values.items() if not _is_struct_of_nulls(name, value)}
        self.unread = self.values.copy()

    def first_name(self, names: tuple[str, ...]) -> str | None:
        """Return the first of these names whose field has a value."""
        for name in names:
            if name in self.values:
                return name
        return None

    def take(self, *names: str) -> Any:
        """Return the value of the first of these fields that has one, or None. Only that field counts as read."""
        for name in names:
            if name in self.values:
                self.unread.pop(name, None)
                return self.values[name]
        return None

    def has_column(self, names: tuple[str, ...]) -> bool:
        """Return whether one of these fields is there, with a value or empty."""
        return not self.keys.keys().isdisjoint(names)

    def notes(self) -> dict[str, Any]:
        """Return the fields that were not read, under their keys as they are written."""
        return {
            key: self._stored[key] for name, key in self.keys.items() if name in self.unread or name not in self.values
        }


@dataclass
class FieldTally:
    """What the rows of a source have shown about its fields and its settings, for the notes that users get."""

    # These fields are neither used nor known to be notes. Each is described for a message: "`mood` of a turn".
    unknown: set[str] = field(default_factory=set)
    # This has those of the findings below that hold for at least one row.
    findings: set[str] = field(default_factory=set)
    # These say what may surprise the rows' author.
    notes: set[str] = field(default_factory=set)

    NEEDED_PROMPT: ClassVar = "needed the prompt"

    @staticmethod
    def column_found(key: str) -> str:
        return f"has the column {key}"

    def add_unknown(self, description: str) -> None:
        if len(self.unknown) < _MAX_TALLIED_FIELDS:
            self.unknown.add(description)

    def stored(self) -> StoredTally:
        return {"unknown": sorted(self.unknown), "findings": sorted(self.findings), "notes": sorted(self.notes)}

    def merge(self, stored: StoredTally) -> None:
        for description in stored["unknown"]:
            self.add_unknown(description)
        self.findings.update(stored["findings"])
        self.notes.update(stored["notes"])


class RowFields(Fields):
    """The fields of a row, after the source's `columns` and `ignore_fields`. It also keeps the objects within it."""

    __slots__ = ("_ignored", "_nested", "source", "tally")

    def __init__(self, stored: Mapping[str, Any], source: Source, tally: FieldTally) -> None:
        self.source = source
        self.tally = tally
        self._ignored = set(map(name_of, source.ignore_fields))
        self._nested: list[Fields] = []
        super().__init__(self._apply_settings(stored) if source.columns or self._ignored else stored)

    def nested(self, stored: Mapping[str, Any], place: str) -> Fields:
        """Return the fields of an object within the row."""
        fields = Fields(stored, place)
        self._nested.append(fields)
        return fields

    def of_turn(self, stored: Mapping[str, Any], place: str, role: str) -> Fields:
        """Return the fields of a turn or of a part, without those that `ignore_fields` names as `KEY` or `ROLE.KEY`.

        Only the second form hides a weight. Whoever ignores a row's `weight` does not ask to learn the bad answers.
        """

        def is_hidden(name: str) -> bool:
            return f"{role}.{name}" in self._ignored or (name in self._ignored and name not in WEIGHT_NAMES)

        if self._ignored:
            stored = {key: value for key, value in stored.items() if not is_hidden(name_of(key))}
        return self.nested(stored, place)

    def names_for(self, column: str, usual_names: tuple[str, ...]) -> tuple[str, ...]:
        """Return the names to look for. Where the source maps a column, no other field stands in for a blank in it."""
        return (column,) if column in self.source.columns and column in self.keys else usual_names

    def all_unread(self) -> Iterator[tuple[Fields, str, Any]]:
        """Yield the object, the name and the value of each field, at any depth, that is neither read nor ignored."""
        for fields in (self, *self._nested):
            for name, value in fields.unread.items():
                if name not in self._ignored:
                    yield fields, name, value

    def _apply_settings(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return the row with the user's columns under our names, and with the fields that give way set aside."""
        keys = _keys_by_name(tuple(stored))
        renamed: dict[str, Any] = {}
        renamed_keys = set()
        for name, columns in self.source.columns.items():
            values = {}
            for column in columns:
                key = column if column in stored else keys.get(name_of(column))
                if key is not None:
                    self.tally.findings.add(FieldTally.column_found(column))
                    renamed_keys.add(key)
                    values[key] = stored[key]
            if values and len(columns) == 1:
                (renamed[name],) = values.values()
            elif values:
                renamed[name] = _joined_question(values) if name == "question" else _joined_lists(values.values())

        kept = {}
        set_aside = {}
        for key, value in stored.items():
            if key in renamed_keys:
                continue
            if name_of(key) in self._ignored:
                set_aside[key] = value
            elif name_of(key) in renamed:
                set_aside[key] = value
                self.tally.add_unknown(f"`{key}`")
            else:
                kept[key] = value
        return with_set_aside(kept | renamed, set_aside)


def with_set_aside(row: dict[str, Any], set_aside: dict[str, Any]) -> dict[str, Any]:
    """Return the row with these fields under `SET_ASIDE`, beside any that are there."""
    if not set_aside:
        return row
    earlier = row.get(SET_ASIDE) or {}
    return row | {SET_ASIDE: (earlier if isinstance(earlier, dict) else {SET_ASIDE: earlier}) | set_aside}


def _joined_question(values: Mapping[str, Any]) -> str:
    """Return several columns as lines. Options, in a list or in columns named by a letter, become `B. cat`."""
    lines = []
    for key, value in values.items():
        if isinstance(options := structured(value), list):
            lines += [
                f"{chr(ord('A') + index)}. {as_text(option, 'an option')}" for index, option in enumerate(options)
            ]
        elif not is_empty(value):
            letter = f"{key}. " if len(key) == 1 and key.isascii() and key.upper() != "Q" else ""
            lines.append(letter + as_text(value, f"`{key}`"))
    return "\n".join(lines)


def _joined_lists(values: Iterable[Any]) -> list[Any]:
    """Return the images or videos of several columns as one list."""
    joined = []
    for value in values:
        joined += value if isinstance(value, list) else [value]
    return [value for value in joined if not is_empty(value)]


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
    raise BadSample(f"`{name}` is {value!r:.40}, not a list of objects")


def as_text(value: Any, description: str) -> str:
    """Return the value as text. A finite number will do, but a boolean will not."""
    if type(value) in (str, int) or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    raise not_text_error(value, description)


def not_text_error(value: Any, description: str) -> BadSample:
    if isinstance(value, dict) and UNREADABLE_CELL in value:
        return BadSample(f"{description} is the cell {value[UNREADABLE_CELL]!s:.100}; make it a text in the workbook")
    return BadSample(f"{description} is {value!r:.60}, not one text")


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
