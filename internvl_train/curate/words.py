"""Words, in scripts with and without spaces."""

import re
import unicodedata

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_CHARACTER, _SPACED_WORD = re.compile(f"[{_UNSPACED}]"), re.compile(rf"[^\W{_UNSPACED}]+")
# Other symbols are words, or `2+3` would equal `2-3`.
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|[^\s.,!?;:'\"。、‘’“”]")


def word_count(text: str) -> float:
    """Two Chinese characters make a word, on average."""
    return len(_SPACED_WORD.findall(text)) + len(_CHARACTER.findall(text)) / 2


def words_of(text: str) -> list[str]:
    """Without case, spacing and the punctuation of sentences. Each Chinese character is one."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
