"""Merges the like questions that `instructions` has written about one image, whichever rows they were made of."""

from functools import partial

from internvl_train.curate.duplicates.candidates import Candidate, find_candidates
from internvl_train.curate.duplicates.fingerprints import exact_fingerprint
from internvl_train.curate.item import Item
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.phase import StepPhase
from internvl_train.curate.runner.row_state import RowState
from internvl_train.curate.runner.scheduler import PhaseScheduler
from internvl_train.curate.step import Step
from internvl_train.curate.verdicts import SKIP, Verdict, drop
from internvl_train.curate.words import normalized_words
from internvl_train.io.cache import cache_key

_WORDS_WITHOUT_WEIGHT = (
    "a an the this that these those is are was were be do does can could you we i me tell please there here of in s "
    "image picture photo scene shown seen see visible depicted present"
)
_SAME_WORDS = {"which": "what", "colour": "color", "located": "where", "type": "kind", "sort": "kind"}


def question_fingerprint(image_digest: bytes, question: str) -> str:
    """Return a fingerprint that two questions about one image share if they have the same words of any weight."""
    words = {word for word in normalized_words(question) if any(map(str.isalnum, word))}
    stems = {word.removesuffix("s") for word in words.difference(_WORDS_WITHOUT_WEIGHT.split())}
    plain_stems = sorted({_SAME_WORDS.get(stem, stem) for stem in stems})
    return exact_fingerprint(image_digest + ascii(plain_stems).encode()).hex()


def schedule_instructions(step: Step, phase: StepPhase, scheduler: PhaseScheduler) -> None:
    """Run the step, and then a phase that keeps the first of each group of like questions."""
    scheduler.add(phase)
    name = f"{phase.name}.like_questions"
    parts = [part for part in scheduler.parts if part.source_name in phase.sources]
    fingerprint_of = partial(_stored_fingerprint, phase.name)
    candidates = find_candidates(
        name, fingerprint_of, None, scheduler.flush(), parts, scheduler.work_dir, scheduler.workers
    )
    examine = partial(_drop_all, {part.key: part for part in parts})
    key = cache_key(phase.key, "like questions")
    scheduler.add(StepPhase(name, key, phase.sources, examine, context=candidates, otherwise=SKIP))


def _stored_fingerprint(step_name: str, state: RowState) -> str:
    is_made_by_step = state.origin and state.origin.step_name == step_name
    # A sample that a person has kept has no note.
    return (state.verdicts[step_name].note or "") if is_made_by_step else ""


def _drop_all(parts_by_key: dict[str, Part], items: list[Item]) -> list[Verdict]:
    verdicts = []
    for item in items:
        first = Candidate._make(item.context[0])
        earlier = parts_by_key[first.part_key].describe_row(first.row_index, first.is_made)
        verdicts.append(drop(f"its question is like that of {earlier}")._replace(note={"is_copy": True}))
    return verdicts
