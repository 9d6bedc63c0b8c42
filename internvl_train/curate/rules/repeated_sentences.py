"""Finds sentences that keep coming back between others, or with only a counter changed."""

import math
import re
from collections import Counter
from typing import NamedTuple

from internvl_train.curate.rules.code_spans import without_code
from internvl_train.curate.rules.repeat_limits import CODE_SYMBOL, LETTER
from internvl_train.curate.words import word_count

# A sentence of at least four words counts as repeated once it comes four times.
_IDENTICAL_LIMIT = 4
_MIN_IDENTICAL_WORDS = 4
_SHORT_IDENTICAL_LIMIT = 25
# A template is a sentence whose first counter has been replaced with `N`.
_TEMPLATE_LIMIT = 15
_SHORT_TEMPLATE_LIMIT = 60
_MIN_LONG_TEMPLATE_WORDS = 5

_SENTENCE_END = re.compile(r"[.!?\n。！？；]")
_LIST_MARKS = "0123456789)）、-*• \r"
# Forms, data and answer keys say one thing often.
_NOT_PROSE = re.compile(r"[|\t<>{}\[\]=\\_$^:：/\d]|\w\(|answer is|is (?:true|false|correct)|答案")
_COUNTER = re.compile(
    r"\d+"
    r"|\b(?:first|second|third|\w+(?<=[rfxnhl])th)\b"  # English ordinals, but not "with" or "both"
    r"|(?<=第)[一二三四五六七八九十百]+"  # Chinese ordinals
)


class RepeatedSentences(NamedTuple):
    """The sentences of a text that come too often."""

    # The share of all the sentences' characters that is in their second and later occurrences.
    share: float
    commonest: str
    # How often the commonest comes.
    occurrences: int
    # Whether the text's last sentence is another one, and not the start of one of these.
    has_other_ending: bool


def find_repeated_sentences(text: str, tolerance: float) -> RepeatedSentences | None:
    """Return None if no sentence outside code comes too often. `tolerance` multiplies each limit."""
    pieces = [piece.lstrip(_LIST_MARKS) for piece in _SENTENCE_END.split(without_code(text))]
    sentences = [piece for piece in pieces if len(piece) > 1]
    counts = _count_identical(sentences, tolerance) or _count_templates(sentences, tolerance)
    if not counts:
        return None
    repeated_characters = sum(len(sentence) * (count - 1) for sentence, count in counts)
    commonest, occurrences = counts[0]
    last_forms = (sentences[-1], _template_of(sentences[-1]))
    has_other_ending = not any(sentence.startswith(last_forms) for sentence, _ in counts)
    return RepeatedSentences(repeated_characters / sum(map(len, sentences)), commonest, occurrences, has_other_ending)


def _count_identical(sentences: list[str], tolerance: float) -> list[tuple[str, int]]:
    """Return each sentence of prose that comes too often with its count, the commonest first."""
    if len(sentences) - len(set(sentences)) < _IDENTICAL_LIMIT - 1:
        return []
    return [
        (sentence, count)
        for sentence, count in Counter(sentences).most_common()
        if count >= _identical_limit(sentence) * tolerance and not _NOT_PROSE.search(sentence)
    ]


def _identical_limit(sentence: str) -> float:
    words = word_count(sentence)
    if words >= _MIN_IDENTICAL_WORDS:
        return _IDENTICAL_LIMIT
    # A single word may be the answer to each of many questions.
    return _SHORT_IDENTICAL_LIMIT if words > 1 else math.inf


def _count_templates(sentences: list[str], tolerance: float) -> list[tuple[str, int]]:
    """Return each template that comes too often with its count, the commonest first."""
    # A loop keeps its sentence's end, so most texts are spared the search for counters.
    endings = {sentence[-2:] for sentence in sentences}
    if len(sentences) - len(endings) < _TEMPLATE_LIMIT * tolerance - 1:
        return []
    templates = (_template_of(sentence) for sentence in sentences if not CODE_SYMBOL.search(sentence))
    return [
        (template, count)
        for template, count in Counter(templates).most_common()
        if count >= _template_limit(template) * tolerance
    ]


def _template_of(sentence: str) -> str:
    return _COUNTER.sub("N", sentence, count=1)


def _template_limit(template: str) -> float:
    """Return how many occurrences of a template are too many."""
    is_only_counter = len(LETTER.findall(template)) <= len("N")
    # A questionnaire has many a scale, such as `never / sometimes / often`.
    is_scale = template.count("/") > 1
    if is_only_counter or is_scale:
        return math.inf
    # A table of contents has many a `Chapter N`.
    return _TEMPLATE_LIMIT if word_count(template) >= _MIN_LONG_TEMPLATE_WORDS else _SHORT_TEMPLATE_LIMIT
