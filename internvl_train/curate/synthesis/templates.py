"""The step that makes questions from labels, boxes and tables, with no model."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Annotated, ClassVar, NamedTuple, get_args

from pydantic import BeforeValidator, Field

from internvl_train.config.field_types import Count, Name, PositiveCount, as_list
from internvl_train.curate.item import Item
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.phase import StepPhase
from internvl_train.curate.runner.row_state import pair_with_rows
from internvl_train.curate.runner.scheduler import PhaseScheduler
from internvl_train.curate.runner.verdict_log import VerdictLog
from internvl_train.curate.step import Step
from internvl_train.curate.synthesis.annotations import has_one_image, label_of, objects_of, table_of
from internvl_train.curate.synthesis.question_templates import WRITERS, Facts, Kind, Question
from internvl_train.curate.verdicts import SKIP, Verdict, drop, make, new_sample
from internvl_train.errors import BadSample
from internvl_train.io.cache import cache_key

# Only a source's commonest names are asked about as absent. The rarest are often phrases, which may fit any picture.
_MAX_NAMES = 2000


class Vocabulary(NamedTuple):
    """How many of a source's images have each label, and each kind of object."""

    labels: Mapping[str, int]
    object_names: Mapping[str, int]


class Templates(Step):
    """Adds samples with one question each, for a sample with one image. A row without text gives way to them."""

    kinds: Annotated[tuple[Kind, ...], BeforeValidator(as_list), Field(min_length=1)] = get_args(Kind)
    # Each image gets at most this many.
    questions: Annotated[PositiveCount, Field(le=1000)] = 4
    label_field: Name = "label"
    # If some objects have no box, nothing is counted, and nothing is called absent.
    all_objects_have_boxes: bool = True
    seed: Count = 0

    STARTS_FROM_PICTURES: ClassVar[bool] = True
    NEEDS_TEXT: ClassVar[bool] = False

    def examine_with(self, vocabulary_by_source: Mapping[str, Vocabulary], items: list[Item]) -> list[Verdict]:
        return [self._examine(item, vocabulary_by_source[item.source]) for item in items]

    def _examine(self, item: Item, vocabulary: Vocabulary) -> Verdict:
        questions = self._questions_for(item, vocabulary) if has_one_image(item) else []
        if not questions:
            return SKIP if item.has_text else drop("it has no text, and no label, boxes or table to ask about")
        samples = [new_sample([(question.text, question.answer)], prompt=question.template) for question in questions]
        return make(samples, replace=not item.has_text)

    def _questions_for(self, item: Item, vocabulary: Vocabulary) -> list[Question]:
        objects = objects_of(item)
        objects = objects._replace(is_complete=objects.is_complete and self.all_objects_have_boxes)
        facts = Facts(label_of(item, self.label_field), objects, table_of(item), *vocabulary)
        draws = item.random(self.seed)
        groups_by_kind = [list(WRITERS[kind](facts, draws)) for kind in dict.fromkeys(self.kinds)]
        draws.shuffle(groups_by_kind)
        for groups in groups_by_kind:
            draws.shuffle(groups)

        # The kinds take turns, so that one with many questions does not crowd out the others.
        questions: list[Question] = []
        for one_of_each_kind in zip_longest(*groups_by_kind, fillvalue=[]):
            for group in one_of_each_kind:
                if len(questions) + len(group) <= self.questions:
                    questions += group
        return questions


def schedule_templates(step: Templates, phase: StepPhase, scheduler: PhaseScheduler) -> None:
    """Collect each source's names, since a question about what is absent needs those of the other images."""
    parts = [part for part in scheduler.parts if part.source_name in phase.sources]
    count_names = partial(_count_names, step.label_field, scheduler.flush())
    labels = defaultdict[str, Counter[str]](Counter)
    object_names = defaultdict[str, Counter[str]](Counter)
    for part, names in zip(parts, scheduler.workers.map(f"{phase.name}: names", count_names, parts), strict=True):
        labels[part.source_name].update(names.labels)
        object_names[part.source_name].update(names.object_names)
    vocabulary_by_source = {
        name: Vocabulary(_commonest(labels[name]), _commonest(object_names[name])) for name in labels
    }
    key = cache_key(phase.key, vocabulary_by_source)
    scheduler.add(replace(phase, key=key, examine=partial(step.examine_with, vocabulary_by_source)))


def _count_names(label_field: str, verdict_log: VerdictLog, part: Part) -> Vocabulary:
    labels = Counter[str]()
    object_names = Counter[str]()
    states = [state for state in verdict_log.row_states(part) if not state.stopped_by]
    for state, row in pair_with_rows(part, states):
        if row is None or not has_one_image(item := Item(part, state.row_index, row, state.changes)):
            continue
        if label := label_of(item, label_field):
            labels[label] += 1
        # The step itself reports a row whose boxes are faulty.
        with suppress(BadSample):
            if (objects := objects_of(item)).is_complete:
                object_names.update(objects.boxes_by_name.keys())
    return Vocabulary(_commonest(labels), _commonest(object_names))


def _commonest(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.most_common(_MAX_NAMES)))
