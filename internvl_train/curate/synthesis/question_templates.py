"""Writes questions and answers from what is known of an image. There is one function for each kind."""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from internvl_train.curate.synthesis.annotations import Objects, box_tags

Kind = Literal["naming", "choice", "presence", "counting", "grounding", "table"]

# A larger group is often annotated in part, or as one crowd.
_MAX_COUNT = 10
_WRONG_OPTIONS = 3
_DRAWS_FOR_AN_ABSENT_NAME = 20
_NUMBER = re.compile(r"[$€£]?(-?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?) ?%?")
_SUMMARY = re.compile(r"\b(?:(?:grand |sub-?)?total|sum|average|mean|overall|all)\b:?|合计|总计|平均", re.IGNORECASE)

_NAMING = (
    "What is this?",
    "What does the picture show?",
    "Name what you see in this image.",
    "What kind of thing is shown here? Answer with a word or a phrase.",
)
_CHOICE = ("What does the picture show?", "Which of these is in the image?", "Choose the best name for this.")
_BY_LETTER = "Answer with the option's letter."
# Names come in any number and language, so no template puts an article or a plural ending on one.
# Nor is one in quotes, which `translate` would take for text off the picture.
_PRESENCE = (
    "Does the picture show any kind of {name}?",
    "Is there any {name} in this image?",
    "Can you see any {name} here? Answer yes or no.",
    "Would {name} be a right tag for this picture?",
)
_COUNTING = (
    "How many instances of {name} are in the picture?",
    "Count each {name} in this image. Answer with a number.",
    "How many times does any {name} appear here?",
)
_LOCATING = (
    "Locate every <ref>{name}</ref> in the image.",
    "Give the bounding boxes of <ref>{name}</ref>.",
    "Where is <ref>{name}</ref>? Answer with boxes.",
)
_LOCATING_ONE = ("Locate one <ref>{name}</ref> in the image.", "Give a bounding box for <ref>{name}</ref>.")
_REGION = ("What is in the region {box}?", "Name the object at {box}.", "What does {box} hold?")
_CELL = ('In the table, what is "{column}" for "{row}"?', 'Look up "{row}". What stands under "{column}"?')
_EXTREME = ('Which row of the table has the {extreme} "{column}"?', 'For which entry is "{column}" the {extreme}?')


class Question(NamedTuple):
    template: str
    text: str
    answer: str


@dataclass(frozen=True)
class Facts:
    """What is known of one image, and of the others in its source."""

    label: str | None
    objects: Objects
    # The image has more of these than it has boxes for.
    crowds: list[str]
    table: list[list[str]]
    # These say how many of the source's images have each label, and each kind of object.
    labels: Mapping[str, int]
    object_names: Mapping[str, int]


def _ask(templates: tuple[str, ...], answer: str, draws: random.Random, **values: str) -> Question:
    template = draws.choice(templates)
    return Question(template, template.format(**values), answer)


def _absent_names(facts: Facts, of_labels: bool, draws: random.Random) -> list[str]:
    """Return names that the image lacks. Common ones are drawn more often, so that no name gives its answer away."""
    if of_labels:
        vocabulary, present = facts.labels, [str(facts.label)]
    else:
        vocabulary, present = facts.object_names, [*facts.objects.boxes_by_name, *facts.crowds]
    if not vocabulary or not (of_labels or facts.objects.is_complete):
        return []
    drawn = draws.choices(list(vocabulary), list(vocabulary.values()), k=_DRAWS_FOR_AN_ABSENT_NAME)
    # A picture of a `red apple` is not without an `apple`.
    present_words = [_words_of(name) for name in present]
    return [
        name
        for name in dict.fromkeys(drawn)
        if not any(_words_of(name) <= words or words <= _words_of(name) for words in present_words)
    ]


def _words_of(name: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"\w+", name.casefold())}


def naming(facts: Facts, draws: random.Random) -> Iterator[list[Question]]:
    if facts.label:
        yield [_ask(_NAMING, facts.label, draws)]
    owners = Counter(box for boxes in facts.objects.boxes_by_name.values() for box in boxes)
    for name, boxes in facts.objects.boxes_by_name.items():
        box = draws.choice(boxes)
        if owners[box] == 1:
            yield [_ask(_REGION, name, draws, box=box_tags([box]))]


def choice(facts: Facts, draws: random.Random) -> Iterator[list[Question]]:
    if facts.label and (wrong_options := _absent_names(facts, True, draws)[:_WRONG_OPTIONS]):
        options = [facts.label, *wrong_options]
        draws.shuffle(options)
        by_letter = dict(zip("ABCD", options, strict=False))
        right_letter = next(letter for letter, option in by_letter.items() if option == facts.label)
        template = draws.choice(_CHOICE)
        lines = [template, *(f"{letter}. {option}" for letter, option in by_letter.items()), _BY_LETTER]
        yield [Question(template, "\n".join(lines), right_letter)]


def presence(facts: Facts, draws: random.Random) -> Iterator[list[Question]]:
    """Yield questions in pairs of a yes and a no, so that neither answer is the safer guess."""
    pairs = list(zip([facts.label], _absent_names(facts, True, draws), strict=False)) if facts.label else []
    pairs += zip(facts.objects.boxes_by_name, _absent_names(facts, False, draws), strict=False)
    for present, absent in pairs:
        yield [_ask(_PRESENCE, "Yes.", draws, name=str(present)), _ask(_PRESENCE, "No.", draws, name=absent)]


def counting(facts: Facts, draws: random.Random) -> Iterator[list[Question]]:
    if not facts.objects.is_complete:
        return
    for name, boxes in facts.objects.boxes_by_name.items():
        if len(boxes) <= _MAX_COUNT and name not in facts.crowds:
            yield [_ask(_COUNTING, str(len(boxes)), draws, name=name)]
    for name in _absent_names(facts, False, draws)[:1]:
        yield [_ask(_COUNTING, "0", draws, name=name)]


def grounding(facts: Facts, draws: random.Random) -> Iterator[list[Question]]:
    for name, boxes in facts.objects.boxes_by_name.items():
        if facts.objects.is_complete and name not in facts.crowds:
            yield [_ask(_LOCATING, f"<ref>{name}</ref>{box_tags(boxes)}", draws, name=name)]
        else:
            yield [_ask(_LOCATING_ONE, f"<ref>{name}</ref>{box_tags([draws.choice(boxes)])}", draws, name=name)]
    for name in _absent_names(facts, False, draws)[:1]:
        yield [_ask(_LOCATING, f"There is no {name} in the image.", draws, name=name)]


def table(facts: Facts, draws: random.Random) -> Iterator[list[Question]]:
    """Yield questions about the rows and the columns whose names are unique. A row's name is its first cell."""
    if not facts.table:
        return
    headings, *rows = facts.table
    row_names = Counter(row[0] for row in rows)
    for column, heading in enumerate(headings[1:], 1):
        if not heading or headings.count(heading) > 1:
            continue
        if filled := [row for row in rows if row[0] and row[column] and row_names[row[0]] == 1]:
            row = draws.choice(filled)
            yield [_ask(_CELL, row[column], draws, column=heading, row=row[0])]
        entries = [row for row in rows if not _SUMMARY.fullmatch(row[0])]
        if any(_SUMMARY.search(row[0]) for row in entries):  # `Total sales` may or may not be a sum of the others.
            continue
        values = [float(match[1].replace(",", "")) for row in entries if (match := _NUMBER.fullmatch(row[column]))]
        if len(values) == len(entries) > 1:
            extreme, value = draws.choice([("highest", max(values)), ("lowest", min(values))])
            name = entries[values.index(value)][0]
            if name and values.count(value) == 1:
                yield [_ask(_EXTREME, name, draws, extreme=extreme, column=heading)]


# Each function yields groups of questions. A group is taken whole, or not at all.
WRITERS: dict[Kind, Callable[[Facts, random.Random], Iterator[list[Question]]]] = {
    "naming": naming,
    "choice": choice,
    "presence": presence,
    "counting": counting,
    "grounding": grounding,
    "table": table,
}
