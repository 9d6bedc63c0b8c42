"""Answers that repeat a character, a word, a sentence or a line.

Tables, code, matrices and receipts repeat themselves too, so how often is too often depends on what is repeated.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rapidfuzz.distance import Postfix, Prefix

from internvl_train.config.schema import Positive
from internvl_train.curate.item import Item
from internvl_train.curate.rules.code import fenced_spans, without_code
from internvl_train.curate.step import Step, Verdict, drop, keep
from internvl_train.curate.words import word_count

_PROBE, _STRIDE, _TRIES, _LONGEST_UNIT = 12, 16, 3, 4000

_LETTER, _DIGIT = re.compile(r"[^\W\d_]"), re.compile(r"\d")
_TABLE = re.compile(r"[|\t&]|</?t[dhr]|<[a-z]cel>")
_CODE = re.compile(r"[<>{}\[\]=\\_$^]|\w\(")
# What rules, leaders, borders, blanks and bars are drawn with.
_DRAWING = re.compile(r"[\s\d\-=_*.·…~#+|:,;/\\<>^&\[\]{}()'\"`—–•\u2500-\u25ff]*")
_SENTENCE_END = re.compile(r"[.!?\n。！？；]")
_NOT_PROSE = re.compile(r"[|\t<>{}\[\]=\\_$^:：\d]|\w\(")
_LIST_MARKS = "0123456789)）、-*• \r"


class _Run(NamedTuple):
    start: int
    stop: int
    period: int

    @property
    def repeats(self) -> int:
        """The last of them may lack the space or the line break that follows the others."""
        return (self.stop - self.start + min(2, self.period // 3)) // self.period


class Loops(Step):
    # Multiplies the number of repeats that each kind of text is allowed.
    tolerance: Positive = 1

    def examine(self, item: Item) -> Verdict:
        share = 0.0
        for answer in item.answers:
            own, reason = looping(answer, self.tolerance)
            if reason:
                return drop(reason, own)
            share = max(share, own)
        return keep(share)


def looping(text: str, tolerance: float = 1) -> tuple[float, str]:
    """The share of the text that its longest repetition takes, and what loops, if anything does."""
    share, code = 0.0, fenced_spans(text) if "```" in text else []
    for run in _runs(text):
        unit, own = text[run.start : run.start + run.period], (run.stop - run.start) / len(text)
        is_code = any(start <= (run.start + run.stop) // 2 < stop for start, stop in code)
        if run.repeats >= tolerance * _too_many(unit, is_code, own, is_end=run.stop >= len(text) - 2):
            return own, f"{unit.strip() or unit!r:.60} is repeated {run.repeats} times in a row"
        share = max(share, own)
    own, sentence, repeats = _scattered(text)
    if own >= 0.5 and repeats >= 4 * tolerance:
        return own, f"{sentence!r:.60} comes {repeats} times, and {own:.0%} of the answer is repeated sentences"
    return max(share, own), ""


def _too_many(unit: str, is_code: bool, share: float, is_end: bool) -> float:
    letters = len(_LETTER.findall(unit))
    if unit.isdigit() and not is_code:
        return 300 / len(unit)
    if not letters:
        if is_code or _DRAWING.fullmatch(unit):
            return max(100, 4000 / len(unit))
        return max(15, 30 / len(unit)) if is_end else 100  # A row of emoji may be a banner.
    if _TABLE.search(unit):
        return 40 if letters >= 8 and "<" not in unit else 100
    if is_code or _CODE.search(unit):
        return max(16, 400 / len(unit)) if letters >= 6 else max(100, 1000 / len(unit))
    words = word_count(unit + unit) - word_count(unit)
    if words < 3 or (_DIGIT.search(unit) and words < 6):
        return max(12, 30 / len(unit))
    # A chorus is neither much of the answer nor its end.
    return (3 if words >= 10 else 4) if share >= 0.3 or is_end else 8


def _runs(text: str) -> Iterator[_Run]:
    """Looks for where short probes come again, which takes linear time and needs no words."""
    at = 0
    while at + _PROBE < len(text):
        probe, again, step = text[at : at + _PROBE], at, _STRIDE
        for _ in range(_TRIES):
            if (again := text.find(probe, again + 1, at + _LONGEST_UNIT)) < 0:
                break
            if text.startswith(text[at:again], again):
                run = _grown(text, at, again - at)
                if run.repeats >= 3:
                    yield run
                    # A run within the unit of a longer one, such as an indent, must not hide that one.
                    step = max(_STRIDE, run.stop - at - _PROBE + 1)
                break
        at += step


def _grown(text: str, start: int, period: int) -> _Run:
    unit, stop = text[start : start + period], start
    while text.startswith(unit, stop):
        stop += period
    while text.endswith(unit, 0, start):
        start -= period
    before = Postfix.similarity(text[max(0, start - period) : start], unit)
    return _Run(start - before, stop + Prefix.similarity(text[stop : stop + period], unit), period)


def _scattered(text: str) -> tuple[float, str, int]:
    """Sentences that keep coming back between others, or under new numbers: their share, the commonest, its count."""
    sentences = [one.lstrip(_LIST_MARKS) for one in _SENTENCE_END.split(without_code(text)) if len(one) > 5]
    if len(sentences) - len(set(sentences)) < 3:
        return 0, "", 0
    repeated = [
        (sentence, count)
        for sentence, count in Counter(sentences).most_common()
        if count >= 4 and word_count(sentence) >= 4 and not _NOT_PROSE.search(sentence)
    ]
    share = (
        sum(len(sentence) * (count - 1) for sentence, count in repeated) / sum(map(len, sentences)) if repeated else 0
    )
    return (share, *repeated[0]) if repeated else (0, "", 0)
