"""Gathers phases into groups, and runs each group over all parts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from internvl_train.curate.models.loading import release_models
from internvl_train.curate.runner.examiner import examine_part
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.phase import PhaseGroup, StepPhase
from internvl_train.curate.runner.verdict_log import VerdictLog
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.curate.verdicts import Verdict


class PhaseScheduler:
    """Runs phases in the order that they are added.

    Neighbouring rules wait for one another, to share one reading of the source and one decoding of its pictures.
    """

    def __init__(
        self,
        verdict_log: VerdictLog,
        parts: Sequence[Part],
        test_parts_by_step: Mapping[str, Sequence[Part]],
        work_dir: Path,
        workers: PartWorkers,
    ) -> None:
        self._verdict_log = verdict_log
        self.parts = parts
        self.test_parts_by_step = test_parts_by_step
        self.work_dir = work_dir
        self.workers = workers
        self._waiting: list[StepPhase] = []

    def add(self, phase: StepPhase) -> None:
        """Queue the phase. One that runs alone is run at once, after those that were waiting."""
        if phase.runs_alone:
            self.flush()
            self._run((phase,))
        else:
            self._waiting.append(phase)
            if phase.may_make_samples:
                self.flush()

    def flush(self) -> VerdictLog:
        """Run the waiting phases, and return the log of all verdicts so far."""
        if self._waiting:
            self._run(tuple(self._waiting))
            self._waiting = []
        return self._verdict_log

    def decide_last_phase_by(self, decide: Callable[[Verdict], Verdict]) -> None:
        """Give the latest phase a `decide` that could be known only once all its verdicts were in."""
        *earlier_groups, (*earlier_phases, phase) = self.flush().groups
        last_group = (*earlier_phases, replace(phase, decide=decide))
        self._verdict_log = replace(self._verdict_log, groups=(*earlier_groups, last_group))

    def _run(self, group: PhaseGroup) -> None:
        title = group[0].name if len(group) == 1 else f"{group[0].name} to {group[-1].name}"
        examine = partial(examine_part, self._verdict_log, group)
        if group[0].batch:
            # A phase with batches has a model, of which each rank should load only one copy.
            replace(self.workers, processes=1).map(title, examine, self.parts)
            release_models()
        else:
            self.workers.map(title, examine, self.parts)
        self._verdict_log = self._verdict_log.with_group(group)
