"""Takes off what a chat model puts around the text that it was asked for."""

import re

_OPENING = re.compile(
    r"\A(?:(?:sure|certainly|of course|okay)\b[!,.] *)?"
    r"(?:(?:[^\n:.]{0,60}, )?(?:here(?:'s| is| are)|below is)\b[^\n:]{0,100}:)?\s*\n",
    re.IGNORECASE,
)
_CLOSING = re.compile(
    r"\n\W*(?:note:|let me know|i hope (?:this|that|these)|hope (?:this|that)|anything else|feel free"
    r"|if you (?:need|want|have)|would you like|these questions)[^\n]*\Z",
    re.IGNORECASE,
)
_WRAPPINGS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"```\w*\n((?:(?!```).)+)\n```",
        r"\*\*([^*]+)\*\*",
        r"`([^`]+)`",
        r"[\"“„«「]([^\"“”„«»「」]+)[\"“”»」]",
    )
]


def without_chatter(text: str) -> str:
    """Remove an opening line like `Sure! Here it is:`, and closing ones like `Let me know if ...`."""
    return without_closing(_OPENING.sub("", text.strip()))


def without_closing(text: str) -> str:
    text = text.strip()
    while closing := _CLOSING.search(text):
        text = text[: closing.start()].strip()
    return text


def unwrapped(text: str) -> str:
    """Remove quotes, bold marks or a code fence that are around all of the text."""
    for wrapping in _WRAPPINGS:
        if match := wrapping.fullmatch(text):
            return unwrapped(match[1].strip())
    return text
