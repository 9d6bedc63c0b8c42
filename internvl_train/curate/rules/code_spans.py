"""Finds Markdown's code blocks and inline code, in which most rules allow what they would not allow in prose."""

import re

# A fence that is never closed does not count: that is how an answer ends when it loops.
_FENCED_CODE = re.compile(r"```.*?```", re.DOTALL)
_INLINE_CODE = re.compile(r"`[^`\n]+`")
_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"


def fence_edges(text: str) -> list[int]:
    """Return where each fenced block starts and stops, in order. Inside a block, an odd number of edges lie behind."""
    if "```" not in text:
        return []
    return [edge for block in _FENCED_CODE.finditer(text) for edge in block.span()]


def without_code(text: str) -> str:
    """Replace each piece of code with one placeholder character, which keeps the text on its two sides apart."""
    if "`" not in text:
        return text
    return _INLINE_CODE.sub(_PLACEHOLDER, _FENCED_CODE.sub(_PLACEHOLDER, text))
