"""Hides the parts of a text that a translation must not change behind numbered placeholders, and puts them back."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from internvl_train.curate.changes import MEDIA_TAG

# Of several patterns that match at one place, the first counts.
_NEVER_TRANSLATED = "|".join(
    [
        r"```.*?(?:```|\Z)",
        r"`[^`\n]+`",
        r"<(?P<tag>box|point|tool_call|tool_response|table|math|code|pre)\b[^<>]*>.*?</(?P=tag)>",
        r"<\|box_start\|>.*?<\|box_end\|>",
        r"</?[A-Za-z|][^<>\n]{0,80}>",
        r"\$\$.+?\$\$",
        # As in Pandoc, dollars hug their formula and no digit follows them, so `$5 and $6` are prices.
        r"\$(?=\S)[^$\n]+(?<=\S)\$(?!\d)",
        r"\\\(.+?\\\)|\\\[.+?\\\]",
        r"\\begin\{(?P<environment>[^{}]+)\}.*?\\end\{(?P=environment)\}",
        r"\\[A-Za-z]+(?:\{[^{}]*\})*",
        r"https?://[^\s<>\"]*[^\s<>\".,;:!?)]",
        r"\[[\[\s]{0,9}-?\.?\d[-\d.,\s\[\]]{0,2000}\]",
        # A text may have what looks like one of our placeholders.
        r"\{\d+\}",
    ]
)
_QUOTED = r"\"[^\"\n]+\"|[“„][^“”\n]+[“”]|«[^»\n]+»|‘[^’\n]+’|「[^」\n]+」|(?<!\w)'[^'\n]+'(?!\w)"
_PLACEHOLDER = re.compile(r"\{(\d+)\}")
# Placeholders that have lines to themselves, at the start or the end of a text, are not sent at all.
_FRAME = re.compile(r"(?P<start>\s*(?:\{\d+\}[ \t]*\n\s*)*)(?P<core>.*?)(?P<end>(?:\n\s*\{\d+\})*\s*)", re.DOTALL)
_TAG = re.compile(r"</?[a-z_]+>")
_WORD = re.compile(r"[^\W\d_]{2}|[^\x00-\u2e7f]")


@dataclass(frozen=True)
class ProtectedText:
    original: str
    # This is what a model is to translate. It has placeholders such as `{1}`, and the glossary's terms translated.
    core: str
    start: str
    end: str
    spans: tuple[str, ...]
    terms: tuple[str, ...]

    @property
    def has_words(self) -> bool:
        """Whether anything is left to translate, which a number or an option's letter is not."""
        text = self.core
        for term in self.terms:
            text = text.replace(term, "")
        return bool(_WORD.search(text))

    def restored(self, translation: str) -> str:
        return _PLACEHOLDER.sub(lambda match: self.spans[int(match[1]) - 1], self.start + translation + self.end)

    def damage(self, translation: str) -> str | None:
        """Return why the translation cannot stand in for the text, if it cannot."""
        if sorted(_PLACEHOLDER.findall(translation)) != sorted(_PLACEHOLDER.findall(self.core)):
            return "it has lost or repeated a part that must stay as it is"
        restored = self.restored(translation)
        if _TAG.findall(restored) != _TAG.findall(self.original) or MEDIA_TAG.search(translation):
            return "its tags are not the original's, in their order"
        return None


def protect(text: str, literals: Iterable[str], protects_quotes: bool, glossary: Mapping[str, str]) -> ProtectedText:
    """Hide tags, boxes, code, formulas and URLs, each of `literals`, and with `protects_quotes` whatever is quoted."""
    patterns = [_whole_words(literal) for literal in sorted(set(literals), key=len, reverse=True) if literal in text]
    patterns += [_NEVER_TRANSLATED, *([_QUOTED] if protects_quotes else [])]
    if _is_json(text):
        patterns = [".+"]
    spans: list[str] = []

    def hide(match: re.Match[str]) -> str:
        spans.append(match[0])
        return f"{{{len(spans)}}}"

    # Neighbours become one placeholder, so that a box stays with its name.
    hidden = re.sub(f"(?:{'|'.join(patterns)})+", hide, text, flags=re.DOTALL)
    frame = _FRAME.fullmatch(hidden)
    assert frame
    core, terms = _with_glossary(frame["core"], glossary)
    return ProtectedText(text, core, frame["start"], frame["end"], tuple(spans), terms)


def without_placeholders(text: str) -> str:
    return _PLACEHOLDER.sub("", text)


def _with_glossary(text: str, glossary: Mapping[str, str]) -> tuple[str, tuple[str, ...]]:
    """Return the text with the glossary's terms translated, whatever their case, and those translations."""
    lower_text = text.lower()
    present = {term.lower(): translation for term, translation in glossary.items() if term.lower() in lower_text}
    if not present:
        return text, ()
    used: dict[str, None] = {}

    def translate(match: re.Match[str]) -> str:
        translation = present.get(match[0].lower(), match[0])
        used[translation] = None
        return translation

    pattern = "|".join(_whole_words(term) for term in sorted(present, key=len, reverse=True))
    return re.sub(pattern, translate, text, flags=re.IGNORECASE), tuple(used)


def _whole_words(text: str) -> str:
    """Return a pattern for the text where it is not a piece of a longer word. Chinese has no spaces to tell that by."""
    letter = r"[^\W\u0e00-\u0e7f\u2e80-\u9fff]"
    before = f"(?<!{letter})" if re.match(letter, text) else ""
    after = f"(?!{letter})" if re.match(letter, text[-1]) else ""
    return f"{before}{re.escape(text)}{after}"


def _is_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(text), dict | list)
    return False
