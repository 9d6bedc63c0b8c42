"""Answers that repeat a character, a word, a sentence or a line.

Tables, code, matrices and receipts repeat themselves too, so how often is too often depends on what is repeated.
"""

import math
import re
from bisect import bisect
from collections import Counter

from internvl_train.config.schema import Positive
from internvl_train.curate.item import Item
from internvl_train.curate.rules.code import fenced_spans, without_code
from internvl_train.curate.step import Step, Verdict, drop, keep
from internvl_train.curate.words import word_count
from internvl_train.data.repeats import find_repetitions

_LETTER, _DIGIT = re.compile(r"[^\W\d_]"), re.compile(r"\d")
_SYMBOL = re.compile(r"[<>{}\[\]=\\_$^|&\t]|\w\(")
_TABLE = re.compile(r"</?t[dhr]|<[a-z]cel>|\t|(?:^|[^<])[|&](?!>)|\w,\w")
# What a table's cells hold when there is nothing to say.
_FILLER = re.compile(r"<[^<>]*>|\b(?:n/?a|none|null|nan|yes|no|true|false|[0.]+)\b|合格|正常|[无是否]", re.IGNORECASE)
_MOLECULE = re.compile("C|[ACGTU]{2,}")
# What rules, leaders, borders, blanks and bars are drawn with.
_DRAWING = re.compile(r"[\s\d\-=_*.·…~#+|:,;/\\<>^&\[\]{}()'\"`—–•\u2500-\u25ff]*")
_SENTENCE_END = re.compile(r"[.!?\n。！？；]")
# Forms, data and answer keys say one thing often.
_NOT_PROSE = re.compile(r"[|\t<>{}\[\]=\\_$^:：/\d]|\w\(|answer is|is (?:true|false|correct)|答案")
_COUNTER = re.compile(r"\d+|\b(?:first|second|third|\w+(?<=[rfxnhl])th)\b|(?<=第)[一二三四五六七八九十百]+")
_LIST_MARKS = "0123456789)）、-*• \r"
_COUNTED_REPEATS = 15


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
    share, fences = 0.0, [edge for span in fenced_spans(text) for edge in span] if "```" in text else []
    end = len(text.rstrip(" \n.。"))
    for run in find_repetitions(text):
        unit, own = text[run.start : run.start + run.period], (run.stop - run.start) / len(text)
        is_code = bisect(fences, (run.start + run.stop) // 2) % 2 == 1
        if run.repeats >= tolerance * _too_many(unit, is_code, own, is_end=run.stop >= end):
            return own, f"{unit.strip() or unit!r:.60} is repeated {run.repeats} times in a row"
        share = max(share, own)
    own, sentence, repeats = _scattered(text, tolerance)
    if own >= 0.5:
        return own, f"{sentence!r:.60} comes {repeats} times, and {own:.0%} of the answer is repeated sentences"
    return max(share, own), ""


def _too_many(unit: str, is_code: bool, share: float, is_end: bool) -> float:
    """A loop usually runs until the answer is cut off, while a table or a program is closed."""
    if not _LETTER.search(unit):
        return _too_many_symbols(unit, is_code, is_end)
    start = max(0, unit.find("<"))  # So that no tag is cut in two.
    unit = unit[start:] + unit[:start]
    words, symbols = word_count(unit + unit) - word_count(unit), len(_SYMBOL.findall(unit))
    is_prose = not is_code and (symbols <= words / 3 if words >= 7 else not symbols)
    is_row = _TABLE.search(unit) and (not is_prose or words < 7 or unit.count(",") > unit.count(" "))
    if not re.search(r"[^\W_]", _FILLER.sub("", unit)) and (is_row or "/" in unit or not unit.isascii()):
        return 100
    if is_row:
        return 20
    if not is_prose:
        return max(10, 150 / len(unit)) if is_end else max(16, (600 if words < 2 else 400) / len(unit))
    if _MOLECULE.fullmatch(unit):
        return 100
    if "\n" in unit and len(_DIGIT.findall(unit)) > len(unit) / 6:  # A receipt's or a log's line.
        return 12
    if words < 3 or words < 3 * unit.count("\n"):
        return 8 if re.search("[.。!！]", unit) else max(12, 30 / len(unit))
    # A chorus is neither much of the answer nor its end.
    return (3 if words >= 10 else 4) if share >= 0.3 or is_end else 8


def _too_many_symbols(unit: str, is_code: bool, is_end: bool) -> float:
    if is_code:
        return max(100, 4000 / len(unit))
    if unit.isspace() and "\n" in unit:
        return 60
    if unit.isdigit():
        return 200 / len(unit)
    if not _DRAWING.fullmatch(unit):
        return max(15, 30 / len(unit)) if is_end else 100  # A row of emoji may be a banner.
    if len(set(_DIGIT.findall(unit)) - {"0"}) > 1:  # The same figures, and not a matrix of zeros and ones.
        return 20
    return max(100, (200 if is_end else 4000) / len(unit))


def _scattered(text: str, tolerance: float) -> tuple[float, str, int]:
    """Sentences that keep coming back between others, or under new numbers: their share, the commonest, its count."""
    sentences = [own for one in _SENTENCE_END.split(without_code(text)) if len(own := one.lstrip(_LIST_MARKS)) > 1]
    repeated = []
    if len(sentences) - len(set(sentences)) >= 3:
        counts = Counter(sentences).most_common()
        repeated = [
            (one, n) for one, n in counts if n >= 4 * tolerance and word_count(one) >= 4 and not _NOT_PROSE.search(one)
        ]
    # A loop keeps its sentence's end, so most texts are spared the search for counters.
    if not repeated and len(sentences) - len({one[-2:] for one in sentences}) >= _COUNTED_REPEATS * tolerance - 1:
        counts = Counter(_COUNTER.sub("N", one, 1) for one in sentences if not _SYMBOL.search(one)).most_common()
        repeated = [(one, n) for one, n in counts if n >= _too_many_counted(one) * tolerance]
    if not repeated:
        return 0, "", 0
    return sum(len(one) * (count - 1) for one, count in repeated) / sum(map(len, sentences)), *repeated[0]


def _too_many_counted(sentence: str) -> float:
    """A table of contents has many a `Chapter N`, and a questionnaire many a scale."""
    if len(_LETTER.findall(sentence)) < 2 or sentence.count("/") > 1:
        return math.inf
    return _COUNTED_REPEATS if word_count(sentence) >= 5 else 4 * _COUNTED_REPEATS
