"""The checks that the `duplicates` step is made of."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from internvl_train.curate.duplicates.confirming import Confirmer
from internvl_train.curate.duplicates.leaks import LeakFinder, build_index
from internvl_train.curate.duplicates.neighbours import print_of
from internvl_train.curate.duplicates.step import Duplicates
from internvl_train.curate.duplicates.suspects import find_suspects
from internvl_train.curate.item import Item
from internvl_train.curate.runner.ledger import Check, Ledger
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.curate.step import Verdict
from internvl_train.io.cache import cache_key

_BATCH_WITH_A_MODEL = 64


def leak_check(step: Duplicates, whole: Check, test_parts: Sequence[Part], work: Path, workers: PartWorkers) -> Check:
    key = cache_key(whole.key, [part.key for part in test_parts])
    build_index(test_parts, work / "tests" / key, workers)
    finder = LeakFinder(work / "tests" / key, test_parts, step.leaks == "question")
    return replace(whole, name=f"{whole.name}.leaks", key=key, examine=finder)


def print_check(step: Duplicates, whole: Check, parts: Sequence[Part]) -> Check:
    """Of exempt sources too, since others may hold copies of their samples."""
    sources = frozenset(part.source_name for part in parts)
    return replace(
        whole, key=cache_key("prints", step.VERSION, step.near), sources=sources, examine=partial(_prints, step.near)
    )


def _prints(near: bool, items: list[Item]) -> list[Verdict]:
    return [Verdict("skip", note=print_of(item, near).hex()) for item in items]


def confirming_check(
    step: Duplicates, whole: Check, ledger: Ledger, parts: Sequence[Part], work: Path, workers: PartWorkers
) -> Check:
    return replace(
        whole,
        examine=Confirmer(step, {part.key: part for part in parts}),
        batch=_BATCH_WITH_A_MODEL if step.text_model or step.image_model else 0,
        given=find_suspects(step, whole.sources, ledger, parts, work, workers),
    )
