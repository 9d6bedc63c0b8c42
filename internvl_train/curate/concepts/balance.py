"""The step that thins the concepts which are far too frequent, such as a logo."""

import base64
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from internvl_train.config.field_types import Count, Name, PositiveCount
from internvl_train.curate.concepts.clusters import CONCEPT_SIMILARITY, Embeddings, find_concepts
from internvl_train.curate.item import Item
from internvl_train.curate.models.loading import model_version
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.phase import StepPhase
from internvl_train.curate.runner.scheduler import PhaseScheduler
from internvl_train.curate.runner.verdict_log import VerdictLog
from internvl_train.curate.step import Share, Step, examine_where
from internvl_train.curate.verdicts import KEEP, Verdict, drop
from internvl_train.distributed.workers import map_in_threads
from internvl_train.io.progress import print_line
from internvl_train.wording import counted

# Concepts are found among at most about this many samples, drawn at random.
_MAX_SURVEYED = 20_000
_SOURCES_TO_NAME = 3


class ConceptBalance(Step):
    """Drops random samples of each concept that is over all three limits, until it is at the highest of them."""

    model: Name = "facebook/dinov2-small"
    batch_size: PositiveCount = 32
    # A concept is the samples whose first pictures have this cosine with its centre's.
    similarity: Annotated[float, Field(gt=0, lt=1)] = CONCEPT_SIMILARITY
    max_share: Share = 0.01
    # This is a multiple of the size of the median sample's concept, so that data about a few things is left alone.
    max_times_typical: Annotated[float, Field(ge=1)] = 10
    max_samples: PositiveCount = 50
    seed: Count = 0

    SETTINGS_OUTSIDE_KEY: ClassVar[set[str]] = Step.SETTINGS_OUTSIDE_KEY | {
        "batch_size",
        "similarity",
        "max_share",
        "max_times_typical",
        "max_samples",
    }
    NEEDS_TEXT: ClassVar[bool] = False

    def batch(self) -> int:
        return self.batch_size

    def inputs(self) -> Any:
        return model_version(self.model)

    def examine_all(self, items: list[Item]) -> list[Verdict]:
        """Keep every sample. Its note has its embedding, a draw for the survey, and a draw for the thinning."""
        return examine_where(items, lambda item: item.has_media, self._embed)

    def _embed(self, items: list[Item]) -> list[Verdict]:
        from internvl_train.curate.models.encoders import embed_pictures

        embeddings = embed_pictures(self.model, map_in_threads(lambda item: next(item.pictures()), items))
        verdicts = []
        for item, embedding in zip(items, embeddings, strict=True):
            # Copies must not share one draw, so the row's place is in the seed.
            draws = item.random(self.seed + item.part.position_in_source(item.row_index) * 2**32)
            packed = base64.b64encode(embedding.astype(np.float16).tobytes()).decode()
            verdicts.append(KEEP._replace(note=[packed, draws.random(), draws.random()]))
        return verdicts


class _Surveyed(NamedTuple):
    source: str
    place: str
    embedding: Embeddings
    draw: float


@dataclass(frozen=True)
class _Thinning:
    """Decides on each sample by its stored note. Its fields have an element for each concept that is thinned."""

    centres: Embeddings
    similarity: float
    # A member stays if its draw is under this.
    cutoffs: list[float]
    descriptions: list[str]

    def __call__(self, verdict: Verdict) -> Verdict:
        packed, _, draw = verdict.note
        cosines = self.centres @ _unpacked(packed)
        for concept in islice(np.flatnonzero(cosines >= self.similarity), 1):
            if draw >= self.cutoffs[concept]:
                return drop(f"its concept is too frequent: {self.descriptions[concept]}", cosines[concept])
        return verdict


def schedule_concept_balance(step: ConceptBalance, phase: StepPhase, scheduler: PhaseScheduler) -> None:
    """Embed all samples, find the frequent concepts among some of them, and then decide on each."""
    scheduler.add(phase)
    verdict_log = scheduler.flush()
    workers = scheduler.workers
    parts = [part for part in scheduler.parts if part.source_name in phase.sources]
    total = sum(workers.map(f"{phase.name}: counting", partial(_count_embedded, verdict_log, phase.name), parts))
    survey = partial(_survey, verdict_log, phase.name, _MAX_SURVEYED / max(1, total))
    surveyed = [sample for of_part in workers.map(f"{phase.name}: surveying", survey, parts) for sample in of_part]
    if thinning := workers.distributed.on_main(partial(_plan_thinning, step, surveyed, total)):
        scheduler.decide_last_phase_by(thinning)


def _notes_of(verdict_log: VerdictLog, step_name: str, part: Part) -> list[tuple[int, Any]]:
    """Return the row index and the note of each sample that the step has embedded."""
    verdicts = [(state.row_index, state.verdicts.get(step_name)) for state in verdict_log.row_states(part)]
    return [(row_index, verdict.note) for row_index, verdict in verdicts if verdict and verdict.note]


def _count_embedded(verdict_log: VerdictLog, step_name: str, part: Part) -> int:
    return len(_notes_of(verdict_log, step_name, part))


def _survey(verdict_log: VerdictLog, step_name: str, share: float, part: Part) -> list[_Surveyed]:
    return [
        _Surveyed(part.source_name, part.describe_row(row_index), _unpacked(packed), thinning_draw)
        for row_index, (packed, survey_draw, thinning_draw) in _notes_of(verdict_log, step_name, part)
        if survey_draw < share
    ]


def _unpacked(packed: str) -> Embeddings:
    return np.frombuffer(base64.b64decode(packed), np.float16).astype(np.float32)


def _plan_thinning(step: ConceptBalance, surveyed: list[_Surveyed], total: int) -> _Thinning | None:
    """Find the concepts that are too frequent, and print a line about each."""
    if not surveyed:
        return None
    embeddings = np.stack([sample.embedding for sample in surveyed])
    concepts = find_concepts(embeddings, step.similarity)
    # Sizes count surveyed samples, each of which stands for this many.
    weight = total / len(surveyed)
    sizes = np.array([len(concept.members) for concept in concepts])
    typical_size = np.median(np.repeat(sizes, sizes))
    limit = int(max(step.max_share * len(surveyed), step.max_times_typical * typical_size, step.max_samples / weight))
    frequent = [concept for concept in concepts if len(concept.members) > limit]
    if not frequent:
        return None

    cutoffs = []
    descriptions = []
    for concept in frequent:
        members = [surveyed[index] for index in concept.members]
        cutoffs.append(sorted(member.draw for member in members)[limit])
        sources = Counter(member.source for member in members).most_common(_SOURCES_TO_NAME)
        shares = ", ".join(f"{count / len(members):.0%} from `{source}`" for source, count in sources)
        size = f"{'about ' if weight > 1 else ''}{counted(round(len(members) * weight), 'sample')}"
        descriptions.append(f"{size} look like {surveyed[concept.centre].place}, {shares}")
        print_line(f"{step.name}: {descriptions[-1]}. They are thinned to {round(limit * weight):,}.")
    return _Thinning(embeddings[[concept.centre for concept in frequent]], step.similarity, cutoffs, descriptions)
