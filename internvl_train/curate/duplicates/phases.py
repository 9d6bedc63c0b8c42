"""Builds the three phases that the `duplicates` step is made of, in the order that they run.

Each starts from `base_phase`, which has the step's name, key and sources, and replaces what differs.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from internvl_train.curate.duplicates.candidates import find_candidates
from internvl_train.curate.duplicates.comparison import CopyFinder
from internvl_train.curate.duplicates.fingerprints import fingerprint_of
from internvl_train.curate.duplicates.leak_index import build_leak_index
from internvl_train.curate.duplicates.leaks import LeakFinder
from internvl_train.curate.duplicates.step import Duplicates
from internvl_train.curate.item import Item
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.verdict_log import StepPhase, VerdictLog
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.curate.step import Verdict
from internvl_train.io.cache import cache_key

_BATCH_SIZE_WITH_A_MODEL = 64


def leak_phase(
    step: Duplicates, base_phase: StepPhase, test_parts: Sequence[Part], work_dir: Path, workers: PartWorkers
) -> StepPhase:
    """Index the test sets, and return the phase that drops the samples that leak them."""
    key = cache_key(base_phase.key, [part.key for part in test_parts])
    index_folder = work_dir / "tests" / key
    build_leak_index(test_parts, index_folder, workers)
    finder = LeakFinder(index_folder, test_parts, needs_question=step.leaks == "question")
    return replace(base_phase, name=f"{base_phase.name}.leaks", key=key, examine=finder)


def fingerprint_phase(step: Duplicates, base_phase: StepPhase, parts: Sequence[Part]) -> StepPhase:
    """Return the phase that drops nothing, and stores each sample's fingerprint as its verdict's note."""
    return replace(
        base_phase,
        key=cache_key("prints", step.VERSION, step.near),
        # Exempt sources are included, since others may hold copies of their samples.
        sources=frozenset(part.source_name for part in parts),
        examine=partial(_fingerprint_verdicts, step.near),
    )


def _fingerprint_verdicts(near: bool, items: list[Item]) -> list[Verdict]:
    return [Verdict("skip", note=fingerprint_of(item, near).hex()) for item in items]


def comparison_phase(
    step: Duplicates,
    base_phase: StepPhase,
    verdict_log: VerdictLog,
    parts: Sequence[Part],
    work_dir: Path,
    workers: PartWorkers,
) -> StepPhase:
    """Find candidates from the stored fingerprints, and return the phase that compares samples with theirs."""
    uses_a_model = step.text_model or step.image_model
    return replace(
        base_phase,
        examine=CopyFinder(step, {part.key: part for part in parts}),
        batch=_BATCH_SIZE_WITH_A_MODEL if uses_a_model else 0,
        context=find_candidates(step, base_phase.sources, verdict_log, parts, work_dir, workers),
    )
