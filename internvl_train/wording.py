"""Small pieces of the text that users read."""


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as `1 row` or `2,000 rows`."""
    plural = "" if number == 1 else "s"
    return f"{number:,} {noun}{plural}"


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of a long text. The end stays, since it holds a path's file name or what is wrong."""
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def first_line(error: Exception) -> str:
    """Return the first line of a library's message, to quote in one of ours."""
    return str(error).strip().splitlines()[0]


def some_of(names: list[str], limit: int = 5) -> str:
    """Return the first few names, such as `a, b and 7 more`."""
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"
