"""Replays the stored verdicts to tell the state of each row, without reading the source."""

from dataclasses import dataclass, replace
from typing import Self

from internvl_train.curate.runner.decisions import Decisions
from internvl_train.curate.runner.parts import BLANK_LINE_DIGEST, Part
from internvl_train.curate.runner.phase import PhaseGroup, StepPhase
from internvl_train.curate.runner.row_state import RowState
from internvl_train.curate.runner.verdict_store import VerdictStore
from internvl_train.curate.step import READ
from internvl_train.curate.verdicts import Verdict
from internvl_train.errors import UserError


@dataclass(frozen=True)
class VerdictLog:
    """People's decisions, and the phase groups that have run so far.

    The verdicts themselves stay on disk, so this is small enough to send to every worker.
    """

    decisions: Decisions
    groups: tuple[PhaseGroup, ...] = ()

    @property
    def phases(self) -> list[StepPhase]:
        """All the phases that have run, in order."""
        return [phase for group in self.groups for phase in group]

    def with_group(self, group: PhaseGroup) -> Self:
        """Return the log that includes one more group, whose verdicts are all stored."""
        return replace(self, groups=(*self.groups, group))

    def row_states(self, part: Part) -> list[RowState]:
        """Return the state of each row of the part, in order, each followed by those of the samples made of it."""
        states = self._states_before_any_step(part)
        for group in self.groups:
            store = VerdictStore(part, group)
            for state in states:
                if state.stopped_by:
                    continue
                verdicts = store.get(state)
                if verdicts is None:
                    raise UserError(f"{part.folder}: some of this run's work is missing. Run the same command again.")
                for phase, verdict in zip(store.phases, verdicts, strict=False):
                    state.record(phase, verdict)
            if store.phases and store.phases[-1].may_make_samples:
                phase = store.phases[-1]
                states = [
                    each for state in states for each in (state, *state.made_samples(phase, part, self.decisions))
                ]
        return states

    def _states_before_any_step(self, part: Part) -> list[RowState]:
        """Return states in which only the unreadable rows, and those that a person dropped, are stopped."""
        bad_rows = part.bad_rows()
        states = []
        for row_index, digest in enumerate(part.row_table()["digest"].tolist()):
            if digest == BLANK_LINE_DIGEST or (part.chosen_rows is not None and row_index not in part.chosen_rows):
                continue
            state = RowState(row_index, digest, self.decisions.about_row(part, row_index, digest))
            if row_index in bad_rows:
                state.stop(READ, Verdict("drop", bad_rows[row_index].reason))
            state.stop_if_a_person_dropped_it()
            states.append(state)
        return states
