"""Tells code from the prose around it."""

import re

_FENCED = re.compile(r"```.*?```", re.DOTALL)
_INLINE = re.compile(r"`[^`\n]+`")


def fenced_spans(text: str) -> list[tuple[int, int]]:
    """A fence that is never closed does not count: that is how an answer ends when it loops."""
    return [match.span() for match in _FENCED.finditer(text)]


def without_code(text: str) -> str:
    return _INLINE.sub("\ufffc", _FENCED.sub("\ufffc", text)) if "`" in text else text
