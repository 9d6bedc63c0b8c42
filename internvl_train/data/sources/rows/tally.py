"""Collects what a source's rows show about its fields, for the notes that users get."""

from dataclasses import dataclass, field
from typing import ClassVar

# Rows whose keys are data themselves could otherwise fill the memory.
_MAX_TALLIED_FIELDS = 1000
# This is a `FieldTally` as JSON holds it.
StoredTally = dict[str, list[str]]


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
