"""Runs a curation from top to bottom: reads the sources, runs the steps over them, and writes the result."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from internvl_train.curate.builtin_steps import FILTERS, SCHEDULES
from internvl_train.curate.models.estimate import announce_requests
from internvl_train.curate.models.prompted_step import PromptedStep
from internvl_train.curate.output.folder import WORK_FOLDER, claim_output_dir
from internvl_train.curate.output.writer import write_output
from internvl_train.curate.result import CurationResult
from internvl_train.curate.runner.part_reader import read_parts
from internvl_train.curate.runner.phase import StepPhase
from internvl_train.curate.runner.pruning import mark_start, prune_work
from internvl_train.curate.runner.scheduler import PhaseScheduler
from internvl_train.curate.runner.step_key import step_key
from internvl_train.curate.runner.verdict_log import VerdictLog
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.curate.settings import Curation
from internvl_train.curate.step import Step
from internvl_train.distributed.ranks import SINGLE_RANK, RankGroup, require_shared
from internvl_train.io.cache import cache_folder
from internvl_train.io.locks import lock_folder
from internvl_train.io.progress import print_line


def curate(curation: Curation, distributed: RankGroup = SINGLE_RANK) -> CurationResult:
    """Run a curation, reusing whatever an earlier run left in `output_dir`. Every rank must call this."""
    output_dir = curation.settings.output_dir.absolute()
    work_dir = output_dir / WORK_FOLDER
    cache_dir = cache_folder(curation.settings.cache_dir)
    workers = PartWorkers(distributed, curation.settings.workers)

    with ExitStack() as stack:
        distributed.on_main(partial(claim_output_dir, output_dir, curation))
        distributed.on_main(
            lambda: stack.enter_context(lock_folder(output_dir, "another job is curating there. Wait for it"))
        )
        distributed.on_main(partial(mark_start, work_dir))
        require_shared(work_dir, "output_dir", distributed)
        require_shared(cache_dir, "cache_dir", distributed)

        parts = read_parts(
            curation.sources,
            work_dir,
            cache_dir,
            workers,
            text_is_optional_in=curation.sources_with_optional_text(),
            limit=curation.settings.limit,
        )
        test_parts_by_step = {
            step_name: read_parts(sources, work_dir, cache_dir, workers, is_test=True)
            for step_name, sources in curation.test_sets.items()
        }
        scheduler = PhaseScheduler(VerdictLog(curation.decisions), parts, test_parts_by_step, work_dir, workers)
        verdict_log = _run_steps(curation, scheduler, cache_dir)
        all_test_parts = [part for test_parts in test_parts_by_step.values() for part in test_parts]
        summary = write_output(curation, verdict_log, parts, all_test_parts, workers)
        distributed.on_main(partial(prune_work, work_dir, [*parts, *all_test_parts], verdict_log))
        result = CurationResult.from_summary(summary, output_dir)
        distributed.on_main(partial(_name_idle_makers, curation, result))
    return result


def _name_idle_makers(curation: Curation, result: CurationResult) -> None:
    """A filter may well find nothing to judge, but a step that makes data is then likely set up wrongly."""
    examined = {counts.step: counts.examined for counts in result.steps}
    for step in curation.steps:
        if type(step) not in FILTERS.values() and not examined[str(step.name)]:
            print_line(f"`{step.name}` has found no sample to work on. {step.NEEDS}".strip())


def _run_steps(curation: Curation, scheduler: PhaseScheduler, cache_dir: Path) -> VerdictLog:
    """Run every step over the parts, and return the log of their verdicts."""
    workers = scheduler.workers
    for step in curation.steps:
        if isinstance(step, PromptedStep):
            step = step.bound_to(cache_dir)
        phase = _phase_of(
            step, workers.distributed.on_main(partial(step_key, step)), curation.sources_examined_by(step)
        )
        if isinstance(step, PromptedStep) and any(model.url for model in step.models()):
            announce_requests(step, phase, scheduler.flush(), scheduler.parts, cache_dir, workers)
        schedule = next((schedule for kind, schedule in SCHEDULES.items() if isinstance(step, kind)), None)
        if schedule:
            schedule(step, phase, scheduler)
        else:
            scheduler.add(phase)
    return scheduler.flush()


def _phase_of(step: Step, key: str, source_names: frozenset[str]) -> StepPhase:
    """Return the whole step as one phase."""
    overrides_decide = type(step).decide is not Step.decide
    return StepPhase(
        name=str(step.name),
        key=key,
        sources=source_names,
        examine=step.examine_all,
        decide=step.decide if overrides_decide else None,
        batch=step.batch(),
        needs_text=step.NEEDS_TEXT,
        may_make_samples=type(step) not in FILTERS.values(),
    )
