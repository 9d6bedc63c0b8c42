"""Tracks one sample on its way through the steps: a row's own, or one that a step has made of it."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from internvl_train.curate.changes import Changes, combined
from internvl_train.curate.item import Item
from internvl_train.curate.runner.decisions import Decision, Decisions
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.phase import StepPhase
from internvl_train.curate.step import READ, REVIEW
from internvl_train.curate.verdicts import Verdict
from internvl_train.data.sources.containers import Row


class Origin(NamedTuple):
    """How a made sample came about."""

    step_name: str
    # This has a step's name and the sample's number for each generation, as in `-shots-2-video_captions-1`.
    lineage: str
    # These are the changes and the verdicts of the sample that it was made of, at that time.
    changes: Changes | None
    history: tuple[tuple[str, Verdict], ...]


@dataclass(slots=True)
class RowState:
    """What the steps have said of one sample so far. It does not hold the row's content."""

    row_index: int
    digest: int
    decisions: Sequence[Decision]
    # These are by the name of their step, in the order that the steps ran.
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    changes: Changes | None = None
    # This names the step that dropped the sample, held it for review or replaced it. No later step sees it.
    stopped_by: str | None = None
    origin: Origin | None = None

    @property
    def name(self) -> str:
        """What tells the sample from the others of its part."""
        return f"{self.row_index}{self.origin.lineage}" if self.origin else str(self.row_index)

    @property
    def history(self) -> tuple[tuple[str, Verdict], ...]:
        """Each step's name and verdict, starting with those on the samples that this one was made of."""
        return (*(self.origin.history if self.origin else ()), *self.verdicts.items())

    def item(self, part: Part, row: Row, context: Any = None) -> Item:
        """Return the sample as a step sees it now."""
        return Item(part, self.row_index, row, self.changes, context, is_made=self.origin is not None)

    def is_overruled(self, step_name: str) -> bool:
        """Return whether a person has decided that the sample passes this step."""
        return any(decision.step == step_name and decision.decision == "keep" for decision in self.decisions)

    def stop(self, step_name: str, verdict: Verdict) -> None:
        """Take the sample out, with this verdict as the reason."""
        self.verdicts[step_name] = verdict
        self.stopped_by = step_name

    def stop_if_a_person_dropped_it(self) -> None:
        for decision in self.decisions:
            if decision.decision == "drop" and not self.stopped_by:
                self.stop(REVIEW, Verdict("drop", f"{decision.step}: {decision.reason}"))

    def record(self, phase: StepPhase, verdict: Verdict) -> None:
        """Apply what `phase.examine` returned, after the phase's `decide` and people's decisions have had their say."""
        if phase.decide and verdict.action == "keep":
            verdict = phase.decide(verdict)
        if verdict.action == "unreadable" and not self.origin:
            # The row is charged to `read`, so it must not count as examined by the steps after that.
            self.verdicts.clear()
            self.stop(READ, verdict._replace(action="drop"))
        elif verdict.action == "unreadable":
            self.stop(phase.name, verdict._replace(action="drop"))
        elif verdict.action in ("drop", "review") and self.is_overruled(phase.name):
            self.verdicts[phase.name] = Verdict("keep", f"kept in review: {verdict.reason}", verdict.score)
        elif verdict.action in ("drop", "review", "replace"):
            self.stop(phase.name, verdict)
        else:
            self.verdicts[phase.name] = verdict
            if verdict.action == "rewrite" and (changes := verdict.all_changes):
                self.changes = combined(self.changes, changes)

    def made_samples(self, phase: StepPhase, part: Part, decisions: Decisions) -> Iterator["RowState"]:
        """Yield the state of each sample that the phase, whose verdict has been recorded, has made of this one."""
        verdict = self.verdicts.get(phase.name)
        if not (verdict and verdict.samples):
            return
        earlier_lineage = self.origin.lineage if self.origin else ""
        history = self.history[:-1]
        for number, made in enumerate(verdict.samples, 1):
            changes = made.all_changes
            digest = _digest_of_made_sample(self.digest, phase.name, changes)
            state = RowState(
                self.row_index,
                digest,
                # Without changes, it stands for a sample that could not be made, which no decision can keep.
                decisions.about_row(part, self.row_index, digest) if changes else (),
                changes=combined(self.changes, changes or {}),
                origin=Origin(phase.name, f"{earlier_lineage}-{phase.name}-{number}", self.changes, history),
            )
            state.verdicts[phase.name] = made._replace(action="keep")
            state.stop_if_a_person_dropped_it()
            if not state.stopped_by:
                state.record(phase, made)
                # Whatever `decide` or a person has said, the history must tell how the sample was made.
                making = {"texts": made.texts, "changes": made.changes, "credit": made.credit}
                state.verdicts[phase.name] = state.verdicts[phase.name]._replace(**making)  # type: ignore[arg-type]
            yield state


def _digest_of_made_sample(parent_digest: int, step_name: str, changes: Changes | None) -> int:
    """Decisions files store these, so a change to what they cover is a new decisions format."""
    text = json.dumps([parent_digest, step_name, changes], sort_keys=True)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def pair_with_rows(part: Part, states: Sequence[RowState]) -> Iterator[tuple[RowState, Row | None]]:
    """Scan the part, and yield each state with its row, which is None if it is not even JSON.

    The states must be in the order of their rows.
    """
    records = enumerate(part.scan())
    for wanted_index, states_of_row in groupby(states, lambda state: state.row_index):
        # All searches share one iterator, so each goes on from where the last one ended.
        record = next((record for row_index, record in records if row_index == wanted_index), None)
        if record is None:
            raise part.file.changed_error()
        row = record.row if isinstance(record.row, Row) else None
        for state in states_of_row:
            yield state, row
