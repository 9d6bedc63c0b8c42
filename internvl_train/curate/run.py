"""A curation from top to bottom: read, examine pass by pass, write."""

import hashlib
import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from internvl_train.curate.duplicates.phases import confirming_check, leak_check, print_check
from internvl_train.curate.duplicates.step import Duplicates
from internvl_train.curate.models.loading import release_models
from internvl_train.curate.output.folder import WORK, claim
from internvl_train.curate.output.writing import write_output
from internvl_train.curate.result import CurationResult
from internvl_train.curate.runner.examining import examine_part
from internvl_train.curate.runner.ledger import Check, Ledger
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.reading import read_parts
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.curate.settings import STEPS, Curation
from internvl_train.curate.step import Step
from internvl_train.distributed.ranks import SINGLE_RANK, RankGroup, require_shared
from internvl_train.io.cache import cache_folder, cache_key
from internvl_train.io.locks import lock_folder


def curate(curation: Curation, distributed: RankGroup = SINGLE_RANK) -> CurationResult:
    settings = curation.settings
    output, cache_dir, workers = (
        settings.output_dir.absolute(),
        cache_folder(settings.cache_dir),
        PartWorkers(distributed, settings.workers),
    )
    work = output / WORK
    with ExitStack() as lock:
        distributed.on_main(partial(claim, output, curation))
        distributed.on_main(
            lambda: lock.enter_context(lock_folder(output, "another job is curating there. Wait for it"))
        )
        require_shared(work, "output_dir", distributed)
        require_shared(cache_dir, "cache_dir", distributed)
        parts = read_parts(curation.sources, work, cache_dir, workers)
        tests = {
            name: read_parts(sources, work, cache_dir, workers, is_test=True)
            for name, sources in curation.test_sets.items()
        }
        passes = _Passes(Ledger(curation.decisions), parts, workers)
        for step in curation.steps:
            check = distributed.on_main(partial(_check_of, step, curation.sources_of(step)))
            if isinstance(step, Duplicates):
                if step.name in tests:
                    passes.add(leak_check(step, check, tests[step.name], work, workers))
                passes.add(print_check(step, check, parts))
                passes.add(confirming_check(step, check, passes.finish(), parts, work, workers))
            else:
                passes.add(check)
        summary = write_output(
            curation, passes.finish(), parts, [part for own in tests.values() for part in own], workers
        )
    return CurationResult.of(summary, output)


class _Passes:
    """Neighbouring rules wait for one another, to share one reading of the source and one decoding of its pictures."""

    def __init__(self, ledger: Ledger, parts: Sequence[Part], workers: PartWorkers) -> None:
        self._ledger, self._parts, self._workers = ledger, parts, workers
        self._waiting: list[Check] = []

    def add(self, check: Check) -> None:
        if is_alone := bool(check.batch or check.given or check.decide):
            self.finish()
        self._waiting.append(check)
        if is_alone:
            self.finish()

    def finish(self) -> Ledger:
        if checks := tuple(self._waiting):
            first, last = checks[0], checks[-1]
            workers = replace(self._workers, workers=1) if first.batch else self._workers
            title = first.name if first is last else f"{first.name} to {last.name}"
            workers.map(title, partial(examine_part, self._ledger, checks), self._parts)
            if first.batch:
                release_models()
            self._ledger, self._waiting = self._ledger.after(checks), []
        return self._ledger


def _check_of(step: Step, sources: frozenset[str]) -> Check:
    step_class = type(step)
    key = cache_key(_version_of(step_class), step.as_json(step.NOT_EXAMINED), step.inputs())
    decide = None if step_class.decide is Step.decide else step.decide
    return Check(str(step.name), key, sources, step.examine_all, decide, step.batch())


def _version_of(step_class: type[Step]) -> list[object]:
    """Return what identifies a step's code. Ours declare a version, so that editing their files discards nothing.

    A user's step counts by the bytes of its file, together with the version of any step of ours that it extends.
    """
    version: list[object] = [(word, ours.VERSION) for word, ours in STEPS.items() if issubclass(step_class, ours)]
    if step_class not in STEPS.values():
        code = Path(inspect.getfile(step_class)).read_bytes()
        version += [step_class.__qualname__, hashlib.sha256(code).hexdigest()]
    return version
