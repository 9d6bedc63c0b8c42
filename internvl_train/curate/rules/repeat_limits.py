"""Decides how often a stretch of text, the unit, must come back to back to count as a loop.

Tables, code, matrices and receipts repeat themselves too, so how often is too often depends on what is repeated.
The limits are lower at the end of an answer: a loop usually runs until it is cut off, while a table or a program is
closed.
"""

import re
from typing import NamedTuple

from internvl_train.curate.words import word_count


class _Limit(NamedTuple):
    """A repetition is a loop once it has both this many repeats and this many characters."""

    repeats: int = 0
    characters: int = 0


# These limits are for units with letters.
_FILLER_CELLS = _Limit(repeats=100)
_TABLE_ROW = _Limit(repeats=20)
_CODE_AT_END = _Limit(repeats=10, characters=150)
_CODE = _Limit(repeats=16, characters=400)
_ONE_WORD_OF_CODE = _Limit(repeats=16, characters=600)
_MOLECULE = _Limit(repeats=100)
_RECEIPT_LINE = _Limit(repeats=12)
_SHORT_PHRASE = _Limit(repeats=12, characters=30)
_SHORT_SENTENCE = _Limit(repeats=8)
_CHORUS = _Limit(repeats=8)
_SENTENCE = _Limit(repeats=4)
_LONG_SENTENCE = _Limit(repeats=3)

# These are for units without letters.
_LINE_BREAKS = _Limit(repeats=60)
_DIGITS = _Limit(characters=200)
_SYMBOLS_AT_END = _Limit(repeats=15, characters=30)
_SYMBOLS = _Limit(repeats=100)  # A row of emoji may be a banner.
_FIGURES = _Limit(repeats=20)
_DRAWING_AT_END = _Limit(repeats=100, characters=200)
_DRAWING = _Limit(repeats=100, characters=4000)

# From this many words on, a unit is prose even with a few symbols, or with one mark of a table.
_MIN_WORDS_OF_CLEAR_PROSE = 7
_MIN_PROSE_WORDS_PER_SYMBOL = 3
_MIN_SENTENCE_WORDS = 3
_MIN_LONG_SENTENCE_WORDS = 10
# A line in which more than one character in six is a digit is a receipt's or a log's.
_RECEIPT_CHARACTERS_PER_DIGIT = 6
_MAX_CHORUS_SHARE = 0.3

LETTER = re.compile(r"[^\W\d_]")
# These are rare in prose, and common in code, markup and formulas. The last is a call, as in `f(`.
CODE_SYMBOL = re.compile(r"[<>{}\[\]=\\_$^|&\t]|\w\(")
_DIGIT = re.compile(r"\d")
_LETTER_OR_DIGIT = re.compile(r"[^\W_]")
_FULL_STOP_OR_EXCLAMATION = re.compile("[.。!！]")
_TABLE_MARK = re.compile(
    r"</?t[dhr]"  # HTML
    r"|<[a-z]cel>"  # OTSL, as in `<fcel>`
    r"|\t"
    r"|(?:^|[^<])[|&](?!>)"  # Markdown and LaTeX, but not a token such as `<|im_end|>`
    r"|\w,\w"  # CSV
)
_ROW_END = re.compile(r"</tr>|<nl>|&.*\\\\")  # HTML, OTSL and LaTeX
# A table's cells hold these when there is nothing to say. The Chinese is "passed", "normal", "none", "yes" and "no".
_FILLER = re.compile(r"<[^<>]*>|\b(?:n/?a|none|null|nan|yes|no|true|false|[0.]+)\b|合格|正常|[无是否]", re.IGNORECASE)
_CARBON_OR_DNA_BASES = re.compile("C|[ACGTU]{2,}")
# Rules, leaders, borders, blanks and bars are drawn with these.
_DRAWING_CHARACTERS = re.compile(r"[\s\d\-=_*.·…~#+|:,;/\\<>^&\[\]{}()'\"`—–•\u2500-\u25ff]*")


def repeat_limit(unit: str, *, share: float, is_code: bool, is_at_end: bool) -> float:
    """Return the number of repeats from which `unit` loops. `share` is how much of the answer the repetition takes."""
    if LETTER.search(unit):
        limit = _limit_with_letters(unit, share, is_code, is_at_end)
    else:
        limit = _limit_without_letters(unit, is_code, is_at_end)
    return max(limit.repeats, limit.characters / len(unit))


def is_record(unit: str) -> bool:
    """Return whether the unit is a table's row, or a line of a receipt or a log."""
    return _is_receipt_line(unit) or ("\n" in unit and "|" in unit) or bool(_ROW_END.search(unit + unit))


def _is_receipt_line(unit: str) -> bool:
    return "\n" in unit and len(_DIGIT.findall(unit)) > len(unit) / _RECEIPT_CHARACTERS_PER_DIGIT


def _limit_with_letters(unit: str, share: float, is_code: bool, is_at_end: bool) -> _Limit:
    # A unit may start anywhere in what repeats. Rotate it so that no tag is cut in two.
    tag_start = max(0, unit.find("<"))
    unit = unit[tag_start:] + unit[:tag_start]
    # Count the words that one more repeat adds, so that a word that is cut in two counts once.
    words = word_count(unit + unit) - word_count(unit)

    is_wordy = words >= _MIN_WORDS_OF_CLEAR_PROSE
    allowed_symbols = words / _MIN_PROSE_WORDS_PER_SYMBOL if is_wordy else 0
    is_prose = not is_code and len(CODE_SYMBOL.findall(unit)) <= allowed_symbols
    is_clear_prose = is_prose and is_wordy and unit.count(",") <= unit.count(" ")
    is_table_row = not is_clear_prose and bool(_TABLE_MARK.search(unit))

    is_only_filler = not _LETTER_OR_DIGIT.search(_FILLER.sub("", unit))
    # `N/A` and the Chinese fillers need no table around them, but "no no no" in prose is a loop.
    if is_only_filler and (is_table_row or "/" in unit or not unit.isascii()):
        return _FILLER_CELLS
    if is_table_row:
        return _TABLE_ROW
    if is_prose:
        return _limit_of_prose(unit, words, share, is_at_end)
    if is_at_end:
        return _CODE_AT_END
    return _ONE_WORD_OF_CODE if words < 2 else _CODE


def _limit_of_prose(unit: str, words: float, share: float, is_at_end: bool) -> _Limit:
    if _CARBON_OR_DNA_BASES.fullmatch(unit):
        return _MOLECULE
    if _is_receipt_line(unit):
        return _RECEIPT_LINE
    lines = max(1, unit.count("\n"))
    if words < _MIN_SENTENCE_WORDS * lines:
        return _SHORT_SENTENCE if _FULL_STOP_OR_EXCLAMATION.search(unit) else _SHORT_PHRASE
    # A chorus is neither much of the answer nor its end.
    if share < _MAX_CHORUS_SHARE and not is_at_end:
        return _CHORUS
    return _LONG_SENTENCE if words >= _MIN_LONG_SENTENCE_WORDS else _SENTENCE


def _limit_without_letters(unit: str, is_code: bool, is_at_end: bool) -> _Limit:
    if is_code:
        return _DRAWING
    if unit.isspace() and "\n" in unit:
        return _LINE_BREAKS
    if unit.isdigit():
        return _DIGITS
    if not _DRAWING_CHARACTERS.fullmatch(unit):
        return _SYMBOLS_AT_END if is_at_end else _SYMBOLS
    # With two digits besides zero, it is the same figures again and not a matrix of zeros and ones.
    if len(set(_DIGIT.findall(unit)) - {"0"}) > 1:
        return _FIGURES
    return _DRAWING_AT_END if is_at_end else _DRAWING
