"""Keeps verdicts on disk.

A verdict is stored under its part, the settings of its phase group, and the sample as it reached that group. So a
changed setting or a new decision repeats only the work that it touches, and a rerun needs no other marker of progress.
"""

import json
from pathlib import Path
from typing import Any

from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.phase import PhaseGroup, StepPhase
from internvl_train.curate.runner.row_state import RowState
from internvl_train.curate.verdicts import KEEP, SKIP, Verdict
from internvl_train.io.cache import cache_key
from internvl_train.io.seals import read_checked, write_checked

# Most verdicts are one of these, and are stored as their position here. Any other is stored as a list of its fields.
_COMMON_VERDICTS = (KEEP, SKIP)


def _phases_for(part: Part, group: PhaseGroup) -> list[StepPhase]:
    """Return the phases that examine the part's source."""
    return [phase for phase in group if part.source_name in phase.sources]


def store_path(part: Part, group: PhaseGroup) -> Path:
    """Return the file of the group's verdicts. A model's took long, so they have a name that pruning passes over."""
    prefix = "model-" if group[0].batch else ""
    return part.folder / f"{prefix}{cache_key([phase.key for phase in _phases_for(part, group)])}.json"


class VerdictStore:
    """One phase group's verdicts on one part: a JSON file that maps each row's key to a list of verdicts.

    The list has a verdict for each phase, up to the one that stopped the row. Every `RowState` that is passed in must
    be as it was before the group ran.
    """

    def __init__(self, part: Part, group: PhaseGroup) -> None:
        self.phases = _phases_for(part, group)
        self._path = store_path(part, group)
        self._verdicts_by_row_key: dict[str, list[Any]] = json.loads(read_checked(self._path) or "{}")
        # A phase whose rows are given values is alone in its group.
        given_folder = group[0].context
        self._given_by_name: dict[str, Any] | None = None
        if given_folder and self.phases:
            self._given_by_name = dict(json.loads((given_folder / f"{part.key}.json").read_bytes()))

    def given_to(self, state: RowState) -> Any:
        """Return what an earlier phase of the step found out about the row, or None."""
        return self._given_by_name[state.name] if self._given_by_name else None

    def get(self, state: RowState) -> list[Verdict] | None:
        """Return the verdicts on the row, or None if it has still to be examined."""
        if not self.phases:
            return []
        if self._given_by_name is not None and state.name not in self._given_by_name:
            return [self.phases[0].otherwise]
        stored = self._verdicts_by_row_key.get(self._row_key(state))
        if stored is None:
            return None
        return [_COMMON_VERDICTS[value] if type(value) is int else Verdict.from_json(value) for value in stored]

    def put(self, state: RowState, verdicts: list[Verdict]) -> None:
        """Set the verdicts on the row. They reach the disk with the next `save`."""
        self._verdicts_by_row_key[self._row_key(state)] = [
            _COMMON_VERDICTS.index(verdict) if verdict in _COMMON_VERDICTS else verdict for verdict in verdicts
        ]

    def save(self) -> None:
        write_checked(self._path, json.dumps(self._verdicts_by_row_key, separators=(",", ":")).encode())

    def _row_key(self, state: RowState) -> str:
        """Return the sample's name, followed by a hash of anything else that the group's verdicts on it depend on."""
        context = self.given_to(state)
        # Overruling a phase lets the row reach the later ones of the group. The last phase has none after it.
        overruled = [state.is_overruled(phase.name) for phase in self.phases[:-1]] if state.decisions else []
        is_any_overruled = any(overruled)
        if not (state.changes or context or is_any_overruled):
            return state.name
        circumstances = cache_key(state.changes, context, overruled if is_any_overruled else False)
        return f"{state.name} {circumstances}"
