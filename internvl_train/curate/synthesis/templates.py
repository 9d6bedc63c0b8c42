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
from internvl_train.curate.synthesis.annotations import is_subject, label_of, objects_of, readable, table_of
from internvl_train.curate.synthesis.question_templates import WRITERS, Facts, Kind, Question
from internvl_train.curate.verdicts import SKIP, Verdict, make, new_sample
from internvl_train.errors import BadSample
from internvl_train.io.cache import cache_key
from internvl_train.io.progress import print_line

# Only a source's commonest names are asked about as absent. The rarest are often phrases, which may fit any picture.
_MAX_NAMES = 2000


class Vocabulary(NamedTuple):
    """How many of a source's images have each label, and each kind of object."""

    labels: Mapping[str, int]
    object_names: Mapping[str, int]
    # Some image is in several rows with other names, or has a list as its label. So no row tells all that it shows.
    rows_are_partial: bool = False


class Survey(NamedTuple):
    """What a row does not tell of itself."""

    vocabulary_by_source: Mapping[str, Vocabulary]
    crowds_by_file: Mapping[str, Mapping[str, list[str]]]


class Templates(Step):
    """Adds samples with one question each, for a sample with one image. A row without text gives way to them."""

    kinds: Annotated[tuple[Kind, ...], BeforeValidator(as_list), Field(min_length=1)] = get_args(Kind)
    # Each image gets at most this many.
    questions: Annotated[PositiveCount, Field(le=1000)] = 4
    label_field: Name = "label"
    # If some objects have no box, nothing is counted, and nothing is called absent.
    all_objects_have_boxes: bool = True
    seed: Count = 0

    NEEDS: ClassVar[str] = (
        "Its `kinds` need one image, with a class's name in `label_field`, with boxes or with a table."
    )
    STARTS_FROM_PICTURES: ClassVar[bool] = True
    NEEDS_TEXT: ClassVar[bool] = False

    def examine_with(self, survey: Survey, items: list[Item]) -> list[Verdict]:
        return [self._examine(item, survey) for item in items]

    def _examine(self, item: Item, survey: Survey) -> Verdict:
        questions = self._questions_for(item, survey) if is_subject(item) else []
        if not questions:
            return SKIP
        samples = [new_sample([(question.text, question.answer)], prompt=question.template) for question in questions]
        return make(samples, replace=not item.has_text)

    def _questions_for(self, item: Item, survey: Survey) -> list[Question]:
        objects = objects_of(item)
        vocabulary = survey.vocabulary_by_source[item.source]
        tells_all = self.all_objects_have_boxes and not vocabulary.rows_are_partial
        objects = objects._replace(is_complete=objects.is_complete and tells_all)
        crowds = list(map(readable, survey.crowds_by_file[item.part.file.url].get(str(item.fields.get("id")), ())))
        other_labels = {} if vocabulary.rows_are_partial else vocabulary.labels
        facts = Facts(
            label_of(item, self.label_field), objects, crowds, table_of(item), other_labels, vocabulary.object_names
        )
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
    partial_sources = set()
    for part, names in zip(parts, scheduler.workers.map(f"{phase.name}: names", count_names, parts), strict=True):
        labels[part.source_name].update(names.labels)
        object_names[part.source_name].update(names.object_names)
        if names.rows_are_partial:
            partial_sources.add(part.source_name)
    for name in sorted(partial_sources):
        line = (
            f"{phase.name}: in `{name}`, an image has several labels or rows, so nothing is counted or called absent."
        )
        scheduler.workers.distributed.on_main(partial(print_line, line))
    vocabulary_by_source = {
        name: Vocabulary(_commonest(labels[name]), _commonest(object_names[name]), name in partial_sources)
        for name in labels
    }
    files = {part.file.url: part.file for part in parts}
    crowds = scheduler.workers.distributed.on_main(lambda: {url: file.coco_crowds() for url, file in files.items()})
    key = cache_key(phase.key, vocabulary_by_source)
    scheduler.add(replace(phase, key=key, examine=partial(step.examine_with, Survey(vocabulary_by_source, crowds))))


def _count_names(label_field: str, verdict_log: VerdictLog, part: Part) -> Vocabulary:
    labels = Counter[str]()
    object_names = Counter[str]()
    facts_by_image: dict[int, object] = {}
    rows_are_partial = False
    states = [state for state in verdict_log.row_states(part) if not state.stopped_by]
    for state, row in pair_with_rows(part, states):
        if row is None or not is_subject(item := state.item(part, row)):
            continue
        label = label_of(item, label_field)
        boxes_by_name = {}
        # The step itself reports a row whose boxes are faulty.
        with suppress(BadSample):
            if (objects := objects_of(item)).is_complete:
                boxes_by_name = objects.boxes_by_name
        labels.update([label] if label else [])
        object_names.update(boxes_by_name.keys())
        if label or boxes_by_name:
            facts = (label, boxes_by_name)
            is_a_list = bool(label and (";" in label or "|" in label))
            rows_are_partial |= is_a_list or facts_by_image.setdefault(hash(item.sample.images[0]), facts) != facts
    return Vocabulary(_commonest(labels), _commonest(object_names), rows_are_partial)


def _commonest(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.most_common(_MAX_NAMES)))
