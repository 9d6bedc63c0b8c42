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
_UNDECODED = re.compile(r"(?:\\u[0-9a-f]{4}){4}|^b['\"](?:\\x[89a-f][0-9a-f]){3}|(?:\(cid:\d+\) ?){3}|^\?{8}")
# A character that is read as several leaves neighbours from the one-byte code pages. This spares ftfy most texts.
_MAY_BE_GARBLED = re.compile("[\x80-\u2e7f](?:[\x80-\u2e7f]|(?<=[\x80-\x9fÂÃ]))")
_NOT_ASCII = re.compile("[^\x00-\x7f]{6,}")
_EAST_ASIAN = re.compile("[\u3001\u3002\u3041-\u30ff\u4e00-\u9fff，]")
_SPECIAL = re.compile(r"[^\w\s]")
_UNSEEN = " \u200b\u200c\u200d\ufeff"
_ZEROS_ARE_MEANT = re.compile(r"hash|sha-?\d|commit|address|\bbits?\b|binary|googol|0x0|哈希|二进制", re.IGNORECASE)
_MOST_ZEROS_THAT_ARE_MEANT = 256


class Length(Step):
    min_characters: Count = 1
    # A pack of 16,384 tokens holds about 65,000 characters of English.
    max_characters: PositiveCount = 100_000

    def examine(self, item: Item) -> Verdict:
        lengths = [len(answer.strip(_UNSEEN)) for answer in item.answers]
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
            if "000" not in answer and "０" not in answer:
                continue
            digits = without_code(answer).replace(",000", "000").replace("０", "0")
            zeros = max(map(len, re.findall("0+", digits))) if "0" * self.run in digits else 0
            is_meant = zeros <= _MOST_ZEROS_THAT_ARE_MEANT and any(
                map(_ZEROS_ARE_MEANT.search, item.texts if zeros else ())
            )
            if zeros and not is_meant:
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
            if ("\\" in answer or "(cid" in answer or "??" in answer) and (
                raw := _UNDECODED.search(without_code(answer))
            ):
                return drop(f"an answer was never decoded: {raw[0]!r}")
            if "\frac" in answer:
                return drop("an answer has a form feed where \\frac lost its backslash")
        for text in (*item.questions, *item.answers):
            if not text.isascii() and (problem := _garbled(without_code(text))):
                return drop(problem)
        return keep()


def _garbled(text: str) -> str | None:
    if lost := _LOST.search(text):
        return f"characters were lost in decoding: {text[max(0, lost.start() - 20) : lost.end() + 20]!r}"
    if _MAY_BE_GARBLED.search(text) and is_bad(text) and (fixed := ftfy.fix_encoding(text)) != text:
        return f"it was decoded with the wrong encoding, and should read {fixed!r:.60}"
    for run in _NOT_ASCII.findall(text):
        if meant := _east_asian_meaning(run):
            return f"it was decoded with the wrong encoding, and should read {meant!r:.60}"
    return None


def _east_asian_meaning(run: str) -> str | None:
    """ftfy knows none of these mix-ups. Sound text is next to never also East Asian text in another encoding."""
    if max(run) <= "\xff":
        is_varied = len(set(run)) >= 5 and list(run) != sorted(run) and not run.islower() and not run.isupper()
        readings = [(run.encode("latin-1"), "gb2312")] if is_varied else []
    else:
        in_gbk = b"\x80".join(piece.encode("gb18030", "ignore") for piece in run.split("€"))
        readings = [(in_gbk, "utf-8"), (run.encode("cp932", "ignore"), "utf-8")]
    for stored, codec in readings:
        meant = "".join(_EAST_ASIAN.findall(stored.decode(codec, "ignore")))
        if len(meant) >= 3 and len(meant.encode(codec)) >= 0.8 * max(len(stored), len(run)):
            return meant
    return None
