"""The rules on an answer's length and characters."""

import re
from typing import Annotated, ClassVar

from pydantic import Field

from internvl_train.config.field_types import Count, PositiveCount
from internvl_train.curate.item import Item
from internvl_train.curate.rules.code_spans import without_code
from internvl_train.curate.rules.mojibake import decoding_problem
from internvl_train.curate.step import Share, Step
from internvl_train.curate.verdicts import Verdict, drop, keep

# These are the space, the zero-width characters and the byte order mark.
_INVISIBLE = " \u200b\u200c\u200d\ufeff"
# An answer of only these is empty too: a role's name, an empty fence, empty tags, a space's entity, or an ellipsis.
_ONLY_A_FRAME = re.compile(
    r"(?:(?:answer|assistant|response|caption|output|答案?|回答)[:：]|```\w*\n\s*```|</?(?:think|answer)>|&nbsp;|\.\.\.|…|\s)+",
    re.IGNORECASE,
)
_ASKS_FOR_A_SIGN = re.compile(r"symbol|punctuation|ellipsis|entity|morse|operator|\btags?\b|符号|标点", re.IGNORECASE)
_SPECIAL_CHARACTER = re.compile(r"[^\w\s]")

_FULL_WIDTH_ZERO = "０"
_ZEROS = re.compile("0+")
_EXPLAINS_ZEROS = re.compile(r"hash|sha-?\d|commit|address|\bbits?\b|binary|googol|0x0|哈希|二进制", re.IGNORECASE)
_MAX_EXPLAINED_ZEROS = 256

# Besides tabs and line breaks, two are allowed: a form feed ends a page of OCR text, and an escape colours a terminal.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b\x0e-\x1a\x1c-\x1f\x7f]")
# This is what is left of `\frac` once its `\f` has been read as an escape.
_BROKEN_FRAC = "\N{FORM FEED}rac"
_UNDECODED = re.compile(
    r"(?:\\u[0-9a-f]{4}){4}"  # JSON's escapes
    r"|^b['\"](?:\\x[89a-f][0-9a-f]){3}"  # The repr of Python's bytes
    r"|(?:\(cid:\d+\) ?){3}"  # A PDF's glyph numbers
    r"|^(?:%[89A-F][0-9A-F]){6}"  # A URL's escapes
    r"|(?:[Ġ▁]\w+ ?){4}"  # A tokenizer's pieces
    r"|[a-z]\\u00[c-f][0-9a-f]|_x000D_"  # One such escape inside a word, and Excel's for a line break
    r"|^\?{8}|^\?{4}[?\s.,]*$|\?{3} \?{2,} \?{3}"  # Characters that a codec has replaced
)
_IS_ABOUT_ENCODINGS = re.compile(
    r"mojibake|garbled|\bUTF-?(?:8|16)\b|latin-?1|cp1252|charset|replacement character|U\+FFFD|乱码|文字化け"
    r"|(?:URL|percent)[- ]encod|escape sequence|tokeni[sz]er",
    re.IGNORECASE,
)


class Length(Step):
    """Drops a sample with an empty question, or an answer that is too short or too long. The score is a length."""

    min_characters: Count = 1
    # A pack of 16,384 tokens holds about 65,000 characters of English.
    max_characters: PositiveCount = 100_000

    VERSION: ClassVar[int] = 2

    def examine(self, item: Item) -> Verdict:
        lengths = [0 if _is_empty_frame(answer, item) else len(answer.strip(_INVISIBLE)) for answer in item.answers]
        shortest = min(lengths)
        longest = max(lengths)
        if shortest < self.min_characters:
            reason = f"an answer has only {shortest} characters" if shortest else "an answer is empty"
            return drop(reason, shortest)
        if item.sample.is_document:  # Training splits a long document.
            return keep(longest)
        if longest > self.max_characters:
            return drop(f"an answer has {longest:,} characters", longest)
        if item.questions and not any(item.questions) and not item.has_media:
            return drop("the question is empty", longest)
        return keep(longest)


def _is_empty_frame(answer: str, item: Item) -> bool:
    return bool(_ONLY_A_FRAME.fullmatch(answer)) and not any(map(_ASKS_FOR_A_SIGN.search, item.questions))


class Zeros(Step):
    """Drops a sample with a long run of zeros in an answer, unless it is in code or the text explains it."""

    run: Annotated[PositiveCount, Field(le=10**6)] = 40

    def examine(self, item: Item) -> Verdict:
        for answer in item.answers:
            if "000" not in answer and _FULL_WIDTH_ZERO not in answer:
                continue
            text = without_code(answer).replace(",000", "000").replace(_FULL_WIDTH_ZERO, "0")
            if "0" * self.run not in text:
                continue
            zeros = max(map(len, _ZEROS.findall(text)))
            is_explained = zeros <= _MAX_EXPLAINED_ZEROS and any(map(_EXPLAINS_ZEROS.search, item.texts))
            if not is_explained:
                return drop(f"an answer has {zeros:,} zeros in a row", zeros)
        return keep()


class SpecialCharacters(Step):
    """Drops a sample with an answer that is largely symbols. The score is their share.

    It is off by default: tables, code and formulas are full of them.
    """

    at_most: Share = 0.3
    # A shorter answer is not judged.
    min_characters: PositiveCount = 20

    def examine(self, item: Item) -> Verdict:
        answers = [answer for answer in item.answers if len(answer) >= self.min_characters]
        share = max((len(_SPECIAL_CHARACTER.findall(answer)) / len(answer) for answer in answers), default=0.0)
        if share > self.at_most:
            return drop(f"{share:.0%} of an answer is neither letters nor digits", share)
        return keep(share)


class Encoding(Step):
    """Drops a sample with control characters or raw escapes in an answer, or with wrongly decoded text anywhere."""

    VERSION: ClassVar[int] = 2

    def examine(self, item: Item) -> Verdict:
        for answer in item.answers:
            if (problem := _escape_problem(answer)) and not _is_about_encodings(item):
                return drop(problem)
        for text in item.questions + item.answers:
            if text.isascii():
                continue
            problem = decoding_problem(without_code(text))
            if problem and not _is_about_encodings(item):
                return drop(problem)
        return keep()


def _is_about_encodings(item: Item) -> bool:
    return any(map(_IS_ABOUT_ENCODINGS.search, item.texts))


def _escape_problem(answer: str) -> str | None:
    """Name a control character, an escape that was never decoded, or one that should not have been."""
    if control := _CONTROL_CHARACTER.search(answer):
        return f"an answer has the control character {control.group()!r}"
    # These substrings spare most answers the slower search.
    may_be_undecoded = any(sign in answer for sign in ("\\", "(cid", "??", "_x0", "%", "Ġ", "▁"))
    undecoded = _UNDECODED.search(without_code(answer)) if may_be_undecoded else None
    if undecoded:
        return f"an answer was never decoded: {undecoded.group()!r}"
    if _BROKEN_FRAC in answer:
        return "an answer has a form feed where \\frac lost its backslash"
    return None
