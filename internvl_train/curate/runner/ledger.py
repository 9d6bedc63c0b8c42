"""What has been said of each row so far. It is replayed from stored verdicts, without reading the source.

A verdict is stored under its part, its steps' settings and the sample as it reached them. So a changed setting or a
new decision repeats only the work that it touches, and the stored verdicts are also the markers that a rerun goes by.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from internvl_train.curate.item import Item
from internvl_train.curate.runner.decisions import Decision, Decisions
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.step import KEEP, READ, REVIEW, SKIP, Verdict
from internvl_train.data.sources.containers import Row
from internvl_train.errors import UserError
from internvl_train.io.atomic import atomic_file
from internvl_train.io.cache import cache_key
from internvl_train.io.urls import redacted

# Most verdicts are one of these, and are stored as their number.
_PLAIN = (KEEP, SKIP)


@dataclass(frozen=True)
class Check:
    """A step, or one phase of it, ready to run."""

    name: str
    # Changes when its findings could.
    key: str
    sources: frozenset[str]
    examine: Callable[[list[Item]], list[Verdict]]
    decide: Callable[[Verdict], Verdict] | None = None
    batch: int = 0
    # A folder with a file for each part, of what its samples are given. Those that are given nothing pass.
    given: Path | None = None


# Checks that run together, on one reading of the source.
Pass = tuple[Check, ...]


@dataclass(slots=True)
class Entry:
    place: int
    digest: int
    decisions: Sequence[Decision]
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    texts: list[str] | None = None
    # The step whose verdict took it out.
    stopped_by: str | None = None

    def is_overruled(self, step: str) -> bool:
        return any(one.step == step and one.decision == "keep" for one in self.decisions)

    def record(self, check: Check, found: Verdict) -> None:
        verdict = check.decide(found) if check.decide and found.action == "keep" else found
        if verdict.action == "unreadable":
            self.verdicts[READ], self.stopped_by = verdict._replace(action="drop"), READ
            return
        if verdict.action in ("drop", "review"):
            if self.is_overruled(check.name):
                verdict = Verdict("keep", f"kept in review: {verdict.reason}", verdict.score)
            else:
                self.stopped_by = check.name
        elif verdict.action == "rewrite":
            self.texts = verdict.texts
        self.verdicts[check.name] = verdict


class Findings:
    """One pass's stored verdicts on one part."""

    def __init__(self, part: Part, checks: Pass) -> None:
        self.checks = [check for check in checks if part.source_name in check.sources]
        self._path = part.folder / f"{cache_key([check.key for check in self.checks])}.json"
        self._stored: dict[str, list[Any]] = json.loads(self._path.read_bytes()) if self._path.exists() else {}
        folder = checks[0].given
        self.given: dict[int, Any] | None = None
        if folder and self.checks:
            self.given = dict(json.loads((folder / f"{part.key}.json").read_bytes()))

    def _key(self, entry: Entry) -> str:
        given = self.given[entry.place] if self.given else None
        overruled = [entry.is_overruled(check.name) for check in self.checks[:-1]] if entry.decisions else []
        if not (entry.texts or given or any(overruled)):
            return str(entry.place)
        return f"{entry.place} {cache_key(entry.texts, given, any(overruled) and overruled)}"

    def of(self, entry: Entry) -> list[Verdict] | None:
        if not self.checks:
            return []
        if self.given is not None and entry.place not in self.given:
            return [KEEP]
        stored = self._stored.get(self._key(entry))
        return stored and [_PLAIN[one] if type(one) is int else Verdict(*one) for one in stored]

    def add(self, entry: Entry, verdicts: list[Verdict]) -> None:
        """`entry` is as it was before the pass."""
        self._stored[self._key(entry)] = [_PLAIN.index(one) if one in _PLAIN else one for one in verdicts]

    def save(self) -> None:
        with atomic_file(self._path) as file:
            file.write(json.dumps(self._stored, separators=(",", ":")).encode())


@dataclass(frozen=True)
class Ledger:
    decisions: Decisions
    passes: tuple[Pass, ...] = ()

    def after(self, checks: Pass) -> "Ledger":
        return Ledger(self.decisions, (*self.passes, checks))

    def entries(self, part: Part) -> list[Entry]:
        bad, entries = part.bad_rows(), []
        for place, digest in enumerate(part.places()["digest"].tolist()):
            if not digest:
                continue
            entries.append(entry := Entry(place, digest, self.decisions.of(part, place, digest)))
            if place in bad:
                entry.verdicts[READ], entry.stopped_by = Verdict("drop", bad[place].reason), READ
            for one in entry.decisions:
                if one.decision == "drop" and not entry.stopped_by:
                    entry.verdicts[REVIEW], entry.stopped_by = Verdict("drop", f"{one.step}: {one.reason}"), REVIEW
        for checks in self.passes:
            findings = Findings(part, checks)
            for entry in entries:
                if entry.stopped_by:
                    continue
                if (verdicts := findings.of(entry)) is None:
                    raise UserError(f"{part.folder}: some of this run's work is missing. Run the same command again.")
                for check, verdict in zip(findings.checks, verdicts, strict=False):
                    entry.record(check, verdict)
        return entries


def with_rows(part: Part, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Row | None]]:
    """`entries` are in order. A row is None if it is not even JSON."""
    records = enumerate(part.scan() if entries else ())
    for entry in entries:
        record = next((record for place, record in records if place == entry.place), None)
        if record is None:
            raise UserError(f"{redacted(part.file.url)}: has changed during this run. Run the same command again.")
        yield entry, record.row if isinstance(record.row, Row) else None
