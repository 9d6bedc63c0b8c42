"""Rules on an answer's characters."""

import re

import ftfy
from ftfy.badness import is_bad

from internvl_train.config.schema import Count, PositiveCount
from internvl_train.curate.item import Item
from internvl_train.curate.rules.code import without_code
from internvl_train.curate.step import Share, Step, Verdict, drop, keep

# A form feed ends a page of OCR text, and an escape colours a terminal. `\f` before `rac` was once `\frac`.
_CONTROL = re.compile("[\x00-\x08\x0b\x0e-\x1a\x1c-\x1f\x7f]")
_LOST = re.compile("[\ufffd\ud800-\udfff]|锟斤拷")
_NOT_ASCII = re.compile("[^\x00-\x7f]{6,}")
_CHINESE = re.compile("[\u4e00-\u9fff，。、]")
_SPECIAL = re.compile(r"[^\w\s]")
# Those of a register and of a hash.
_WIDTHS_OF_BITS = (64, 128, 256)


class Length(Step):
    min_characters: Count = 1
    # A pack of 16,384 tokens holds about 65,000 characters of English.
    max_characters: PositiveCount = 100_000

    def examine(self, item: Item) -> Verdict:
        lengths = list(map(len, item.answers))
        shortest, longest = min(lengths), max(lengths)
        if shortest < self.min_characters:
            return drop(f"an answer has only {shortest} characters" if shortest else "an answer is empty", shortest)
        if item.sample.is_document:  # Training splits a long one.
            return keep(longest)
        if longest > self.max_characters:
            return drop(f"an answer has {longest:,} characters", longest)
        if item.questions and not any(item.questions) and not item.has_media:
            return drop("the question is empty", longest)
        return keep(longest)


class Zeros(Step):
    run: PositiveCount = 40

    def examine(self, item: Item) -> Verdict:
        for answer in item.answers:
            for word in re.findall(r"[0-9a-fA-F]+", without_code(answer)) if "0" * self.run in answer else ():
                if "0" * self.run in word and len(word) not in _WIDTHS_OF_BITS:
                    zeros = max(map(len, re.findall("0+", word)))
                    return drop(f"an answer has {zeros:,} zeros in a row", zeros)
        return keep()


class SpecialCharacters(Step):
    """Off by default: tables, code and formulas are full of them."""

    at_most: Share = 0.3
    min_characters: PositiveCount = 20

    def examine(self, item: Item) -> Verdict:
        judged = [answer for answer in item.answers if len(answer) >= self.min_characters]
        share = max((len(_SPECIAL.findall(answer)) / len(answer) for answer in judged), default=0.0)
        return (
            drop(f"{share:.0%} of an answer is neither letters nor digits", share)
            if share > self.at_most
            else keep(share)
        )


class Encoding(Step):
    def examine(self, item: Item) -> Verdict:
        for answer in item.answers:
            if control := _CONTROL.search(answer):
                return drop(f"an answer has the control character {control[0]!r}")
            if "\frac" in answer:
                return drop("an answer has a form feed where \\frac lost its backslash")
        for text in (*item.questions, *item.answers):
            if not text.isascii() and (problem := _garbled(without_code(text))):
                return drop(problem)
        return keep()


def _garbled(text: str) -> str | None:
    if lost := _LOST.search(text):
        return f"characters were lost in decoding: {text[max(0, lost.start() - 20) : lost.end() + 20]!r}"
    # Only if all of it is garbled alike: a few letters of sound Latvian can pass for garbled.
    if is_bad(text) and (fixed := ftfy.fix_encoding(text, decode_inconsistent_utf8=False)) != text:
        return f"it was decoded with the wrong encoding, and should read {fixed!r:.60}"
    # ftfy does not know UTF-8 that was read as GBK. Real Chinese in GBK is next to never UTF-8 for Chinese too.
    for run in _NOT_ASCII.findall(text) if _CHINESE.search(text) else ():
        stored = b"\x80".join(piece.encode("gb18030", "ignore") for piece in run.split("€"))
        meant = "".join(_CHINESE.findall(stored.decode(errors="ignore")))
        if len(meant) >= 4 and len(meant.encode()) >= 0.7 * len(stored):
            return f"it was decoded with the wrong encoding, and should read {meant!r:.60}"
    return None
