"""Gathers phases into groups, and runs each group over all parts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from internvl_train.curate.models.loading import release_models
from internvl_train.curate.runner.examiner import examine_part
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.phase import PhaseGroup, StepPhase
from internvl_train.curate.runner.verdict_log import VerdictLog
from internvl_train.curate.runner.workers import PartWorkers


class PhaseScheduler:
    """Runs phases in the order that they are added.

    Neighbouring rules wait for one another, to share one reading of the source and one decoding of its pictures.
    """

    def __init__(self, verdict_log: VerdictLog, parts: Sequence[Part], workers: PartWorkers) -> None:
        self._verdict_log = verdict_log
        self._parts = parts
        self._workers = workers
        self._waiting: list[StepPhase] = []

    def add(self, phase: StepPhase) -> None:
        """Queue the phase. One that runs alone is run at once, after those that were waiting."""
        if phase.runs_alone:
            self.flush()
            self._run((phase,))
        else:
            self._waiting.append(phase)

    def flush(self) -> VerdictLog:
        """Run the waiting phases, and return the log of all verdicts so far."""
        if self._waiting:
            self._run(tuple(self._waiting))
            self._waiting = []
        return self._verdict_log

    def _run(self, group: PhaseGroup) -> None:
        title = group[0].name if len(group) == 1 else f"{group[0].name} to {group[-1].name}"
        examine = partial(examine_part, self._verdict_log, group)
        if group[0].batch:
            # A phase with batches has a model, of which each rank should load only one copy.
            replace(self._workers, processes=1).map(title, examine, self._parts)
            release_models()
        else:
            self._workers.map(title, examine, self._parts)
        self._verdict_log = self._verdict_log.with_group(group)
