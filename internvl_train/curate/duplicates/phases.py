"""Puts the phases of the `duplicates` step in order.

Each starts from `base_phase`, which has the step's name, key and sources, and replaces what differs.
"""

from dataclasses import replace
from functools import partial

from internvl_train.curate.duplicates.candidates import find_candidates
from internvl_train.curate.duplicates.comparison import CopyFinder
from internvl_train.curate.duplicates.fingerprints import fingerprint_of
from internvl_train.curate.duplicates.leak_index import build_leak_index
from internvl_train.curate.duplicates.leaks import LeakFinder
from internvl_train.curate.duplicates.step import Duplicates
from internvl_train.curate.item import Item
from internvl_train.curate.runner.phase import StepPhase
from internvl_train.curate.runner.row_state import RowState
from internvl_train.curate.runner.scheduler import PhaseScheduler
from internvl_train.curate.verdicts import Verdict
from internvl_train.io.cache import cache_key

_BATCH_SIZE_WITH_A_MODEL = 64
# Pictures are decoded for a whole batch at a time.
_BATCH_SIZE_OF_EDITED_LEAKS = 16


def schedule_duplicates(step: Duplicates, base_phase: StepPhase, scheduler: PhaseScheduler) -> None:
    if base_phase.name in scheduler.test_parts_by_step:
        _schedule_leaks(step, base_phase, scheduler)
    parts = scheduler.parts
    # This phase drops nothing, and stores each sample's fingerprint as its verdict's note.
    scheduler.add(
        replace(
            base_phase,
            key=cache_key("prints", step.VERSION, step.near),
            # Exempt sources are included, since others may hold copies of their samples.
            sources=frozenset(part.source_name for part in parts),
            examine=partial(_fingerprint_verdicts, step.near),
        )
    )
    # Of two copies the earlier stays, so the sources that cannot lose any come first.
    exempt_first = sorted(parts, key=lambda part: part.source_name in base_phase.sources)
    candidates = find_candidates(
        base_phase.name,
        partial(_stored_fingerprint, base_phase.name),
        step.text_similarity if step.near else None,
        scheduler.flush(),
        exempt_first,
        scheduler.work_dir,
        scheduler.workers,
    )
    batch = _BATCH_SIZE_WITH_A_MODEL if step.text_model or step.image_model else 0
    finder = CopyFinder(step, {part.key: part for part in parts})
    scheduler.add(replace(base_phase, examine=finder, batch=batch, context=candidates))


def _schedule_leaks(step: Duplicates, base_phase: StepPhase, scheduler: PhaseScheduler) -> None:
    """Index the test sets, and add the phases that drop the samples that leak them."""
    test_parts = scheduler.test_parts_by_step[base_phase.name]
    key = cache_key(base_phase.key, [part.key for part in test_parts])
    index_folder = scheduler.work_dir / "tests" / key
    build_leak_index(test_parts, index_folder, scheduler.workers)
    finder = LeakFinder(index_folder, test_parts, needs_question=step.leaks == "question")
    scheduler.add(replace(base_phase, name=f"{base_phase.name}.leaks", key=key, examine=finder))
    if not step.image_model:
        return
    from internvl_train.curate.duplicates.edited_leaks import EditedLeakFinder  # It imports OpenCV.

    key = cache_key(key, "edited")
    edited_finder = EditedLeakFinder(finder, step.image_model, scheduler.work_dir / "tests" / key)
    edited_finder.embed_test_pictures(scheduler.workers.distributed)
    name = f"{base_phase.name}.edited_leaks"
    scheduler.add(replace(base_phase, name=name, key=key, examine=edited_finder, batch=_BATCH_SIZE_OF_EDITED_LEAKS))


def _fingerprint_verdicts(near: bool, items: list[Item]) -> list[Verdict]:
    return [Verdict("skip", note=fingerprint_of(item, near).hex()) for item in items]


def _stored_fingerprint(step_name: str, state: RowState) -> str:
    return str(state.verdicts[step_name].note)
