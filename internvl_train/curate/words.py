"""Words, in scripts with and without spaces."""

import re

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_CHARACTER, _SPACED_WORD = re.compile(f"[{_UNSPACED}]"), re.compile(rf"[^\W{_UNSPACED}]+")
# Other symbols are words, or `2+3` would equal `2-3`, and `f'(0)` `f(0)`.
_WORD = re.compile(rf"[^\W{_UNSPACED}]+(?:(?<=\d)[.,:]\d+)*|[^\s.,!?;:\"。、“”]")
_NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {ord("’"): ord("'"), ord("‘"): ord("'")}
_WIDE = re.compile("[\uff01-\uff5e’‘]")


def word_count(text: str) -> float:
    """Two Chinese characters make a word, on average."""
    return len(_SPACED_WORD.findall(text)) + len(_CHARACTER.findall(text)) / 2


def words_of(text: str) -> list[str]:
    """Without case, spacing and the punctuation of sentences. Each Chinese character is one."""
    return _WORD.findall((text.translate(_NARROW) if _WIDE.search(text) else text).casefold())


def encodable(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer or server takes."""
    return text.encode(errors="replace").decode()
