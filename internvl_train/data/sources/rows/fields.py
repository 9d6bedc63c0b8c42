"""Hands out the fields of a row, a turn or a part by name, and remembers which of them nobody has read.

A field's *name* is its key in lower case, with `_` between words: `File Name` and `fileName` are `file_name`.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from functools import lru_cache
from typing import Any

from internvl_train.config import Source
from internvl_train.data.sources.rows.tally import FieldTally
from internvl_train.data.sources.rows.values import EMPTY_VALUES, as_list, as_text, is_empty, structured

# The fields that a source's settings put out of use move under this key, so that a row that is written again has them.
SET_ASIDE = "ignored_fields"
# On a turn or a part, 0 under one of these means that it is not learned.
WEIGHT_NAMES = ("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "train", "training")
_WORD_START = re.compile("(?<=[a-z])(?=[A-Z])")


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
        self.values = {name: stored[key] for name, key in self.keys.items() if stored[key] not in EMPTY_VALUES}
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


class RowFields(Fields):
    """The fields of a row, after the source's `columns` and `ignore_fields`. It also keeps the objects within it."""

    __slots__ = ("_ignored", "_nested", "source", "tally")

    def __init__(self, stored: Mapping[str, Any], source: Source, tally: FieldTally) -> None:
        self.source = source
        self.tally = tally
        self._ignored = set(map(name_of, source.ignore_fields))
        self._nested: list[Fields] = []
        super().__init__(self._apply_settings(stored) if source.columns or self._ignored else stored)

    def changed(self, removed: Iterable[str], added: Mapping[str, Any]) -> "RowFields":
        """Return the row, unread, without the fields of some names, and with others."""
        removed_keys = {self.keys.get(name) for name in (*removed, *added)}
        kept = {key: value for key, value in self._stored.items() if key not in removed_keys}
        row = copy(self)
        row._nested = []
        Fields.__init__(row, kept | dict(added))
        return row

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
    return [item for value in values for item in as_list(value) if not is_empty(item)]
