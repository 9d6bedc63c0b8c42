"""Finds braces, environments and delimiters that LaTeX opens and does not close."""

import re
from collections import Counter

# Without one of these, a backslash is that of a path or a pattern, and a dollar is money.
_SIGN_OF_LATEX = re.compile(
    # A command with its argument
    r"\\(?:[dt]?frac|sqrt|begin|end|text(?:bf|rm|it)?|math(?:bf|rm|bb|cal)|boxed|overline|vec|hat|binom)[{\[\d]"
    # An operator with its limits
    r"|\\(?:sum|int|prod|lim)[_^]"
    # A sized bracket
    r"|\\(?:left|right)(?:[(\[)\]|]|\\[{}])"
    # A symbol, but not a part of a path such as `C:\beta\times.txt`
    r"|\\(?:alpha|beta|theta|pi|times|cdot|leq|geq|infty)\b(?![\\.])"
    # The start of a formula, after `$$`, `\(` or `\[`
    r"|\$\$[^$]{0,200}[\^_=\\]|\\[(\[][ \w+-]{1,40}[\^_=]"
    # A power
    r"|[\^_] \{ |\^\{|\$[a-zA-Z]\^"
)
# A token is an environment's start or end, a command, an escaped character, one or two dollars, or a brace.
_TOKEN = re.compile(r"\\(?:begin|end)\{[^{}]*\}|\\[a-zA-Z]+|\\.|\$\$?|[{}]", re.DOTALL)
_FRACTION_OF_ONE_PART = re.compile(r"\\[dt]?frac\{[^{}]*\}\s*(?:\$|\\[)\]]|=|$)")
_CLOSING_TOKENS = {"{": "}", r"\left": r"\right", r"\(": r"\)", r"\[": r"\]"}
# These dollars are accounted for: `\$`, `$$...$$` and `$...$`.
_CLOSED_DOLLARS = re.compile(r"\\\$|\$\$[^$]+\$\$|\$(?!\s)[^$]+(?<!\s)\$(?!\d)")
_OPEN_FORMULA = re.compile(
    # A dollar that is not a price's,
    r"(?<!\w)\$(?![\d.,]+(?:[\s,.)]|$)|[\s)])"
    # and soon after it, before the line ends or another formula starts, a command, a power or a subscript.
    r"(?:(?!\\[(\[])[^$\n]){0,80}?(?:\\[a-zA-Z]{2}|\^|_\{)"
)


def latex_imbalance(text: str) -> str | None:
    """Say what is unbalanced. Return None if nothing is, or if the text is not LaTeX."""
    if not _SIGN_OF_LATEX.search(text):
        return None
    counts = Counter(_TOKEN.findall(text))
    for opening, closing in (_CLOSING_TOKENS | _environments(counts)).items():
        if counts[opening] != counts[closing]:
            return f"{counts[opening]} of {opening} and {counts[closing]} of {closing}"
    if _FRACTION_OF_ONE_PART.search(text):
        return "a \\frac has no denominator"
    # Beside single dollars, an odd `$$` may be where two formulas meet, as in `$a$$b$`.
    if counts["$$"] % 2 == 1 and counts["$"] == 0:
        return "a $$ is not closed"
    if counts["$"] % 2 == 1 and _OPEN_FORMULA.search(_CLOSED_DOLLARS.sub("", text)):
        return "a $ is not closed"
    return None


def _environments(tokens: Counter[str]) -> dict[str, str]:
    r"""Map `\begin{name}` to `\end{name}`, in sorted order, for each environment that the tokens start or end."""
    braced_names = {token[token.index("{") :] for token in tokens if token.startswith((r"\begin{", r"\end{"))}
    return {rf"\begin{name}": rf"\end{name}" for name in sorted(braced_names)}
