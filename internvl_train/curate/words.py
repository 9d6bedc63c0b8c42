"""Splits text into words, in scripts with and without spaces, and makes it fit for a tokenizer."""

import re

# Thai, Japanese kana and Chinese characters are written without spaces.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
_SPACED_WORD = re.compile(rf"[^\W{_UNSPACED}]+")
_CHARACTERS_PER_CHINESE_WORD = 2

_WORD = re.compile(
    # A number such as `3.14`, `1,000` or `12:30` is one word.
    rf"[^\W{_UNSPACED}]+(?:(?<=\d)[.,:]\d+)*"
    # Any symbol but a sentence's punctuation is a word, or `2+3` would equal `2-3`, and `f'(0)` would equal `f(0)`.
    r"|[^\s.,!?;:\"。、“”]"
    # So is the punctuation of code and mathematics: `!=`, `.5`, `a.b` or `[1:]`, unless that is beside Chinese,
    rf"|(?<![{_UNSPACED}])[.,!?;:](?![\s.,!?;\"”'{_UNSPACED}]|$)"
    # a factorial, the end of a statement, the two halves of `a ? b : c`, and the quote that opens a string.
    r"|(?:(?<=[\d)])|(?<=\b[a-z]))!|(?<=[)\]]);|(?<= )[?:](?= \S)|(?:(?<=[(\[=])|(?<== ))\""
)

# These are the full-width forms of ASCII's characters, and curly apostrophes.
_HAS_ASCII_FORM = re.compile("[\uff01-\uff5e’‘]")
_FULL_WIDTH_OFFSET = ord("！") - ord("!")
_TO_ASCII = {code + _FULL_WIDTH_OFFSET: code for code in range(ord("!"), ord("~") + 1)}
_TO_ASCII |= {ord("’"): ord("'"), ord("‘"): ord("'")}


def word_count(text: str) -> float:
    """Estimate the number of words. Two Chinese characters make a word, on average."""
    return len(_SPACED_WORD.findall(text)) + len(_UNSPACED_CHARACTER.findall(text)) / _CHARACTERS_PER_CHINESE_WORD


def normalized_words(text: str) -> list[str]:
    """Return the words without case, spacing or the punctuation of sentences. Each Chinese character is a word."""
    if _HAS_ASCII_FORM.search(text):
        text = text.translate(_TO_ASCII)
    return _WORD.findall(text.casefold())


def replace_surrogates(text: str) -> str:
    """Replace each half of a surrogate pair with `?`. JSON can hold one, but no tokenizer or server takes it."""
    return text.encode(errors="replace").decode()
