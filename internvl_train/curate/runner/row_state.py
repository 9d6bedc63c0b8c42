"""Tracks one row on its way through the steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from internvl_train.curate.runner.decisions import Decision
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.phase import StepPhase
from internvl_train.curate.step import READ, Verdict
from internvl_train.data.sources.containers import Row


@dataclass(slots=True)
class RowState:
    """What the steps have said of one row so far. It does not hold the row's content."""

    row_index: int
    digest: int
    decisions: Sequence[Decision]
    # These are by the name of their step, in the order that the steps ran.
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    # These are the texts of the turns after the last rewrite, if there was one.
    texts: list[str] | None = None
    # This names the step that dropped the row or held it for review. No later step sees it.
    stopped_by: str | None = None

    def is_overruled(self, step_name: str) -> bool:
        """Return whether a person has decided that the row passes this step."""
        return any(decision.step == step_name and decision.decision == "keep" for decision in self.decisions)

    def stop(self, step_name: str, verdict: Verdict) -> None:
        """Take the row out, with this verdict as the reason."""
        self.verdicts[step_name] = verdict
        self.stopped_by = step_name

    def record(self, phase: StepPhase, verdict: Verdict) -> None:
        """Apply what `phase.examine` returned, after the phase's `decide` and people's decisions have had their say."""
        if phase.decide and verdict.action == "keep":
            verdict = phase.decide(verdict)
        if verdict.action == "unreadable":
            # The row is charged to `read`, so it must not count as examined by the steps after that.
            self.verdicts.clear()
            self.stop(READ, verdict._replace(action="drop"))
        elif verdict.action in ("drop", "review"):
            if self.is_overruled(phase.name):
                self.verdicts[phase.name] = Verdict("keep", f"kept in review: {verdict.reason}", verdict.score)
            else:
                self.stop(phase.name, verdict)
        else:
            self.verdicts[phase.name] = verdict
            if verdict.action == "rewrite":
                self.texts = verdict.texts


def pair_with_rows(part: Part, states: Sequence[RowState]) -> Iterator[tuple[RowState, Row | None]]:
    """Scan the part, and yield each state with its row, which is None if it is not even JSON.

    The states must be in the order of their rows.
    """
    records = enumerate(part.scan())
    for state in states:
        # All searches share one iterator, so each goes on from where the last one ended.
        record = next((record for row_index, record in records if row_index == state.row_index), None)
        if record is None:
            raise part.file.changed_error()
        row = record.row if isinstance(record.row, Row) else None
        yield state, row
