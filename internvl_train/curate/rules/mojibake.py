"""Finds text that lost characters in decoding, or that was decoded with the wrong codec (mojibake)."""

import re

import ftfy
from ftfy.badness import is_bad

from internvl_train.safe_text import quoted

# These are the replacement character, half of a surrogate pair, and two replacement characters read as GBK.
_LOST_CHARACTER = re.compile("[\ufffd\ud800-\udfff]|锟斤拷")
_CONTEXT_CHARACTERS = 20
# A character that is read as several leaves neighbours from the one-byte code pages. This spares ftfy most texts.
_MAY_BE_MOJIBAKE = re.compile("[\x80-\u2e7f](?:[\x80-\u2e7f]|(?<=[\x80-\x9fÂÃ]))")
# These are sound, though their bytes also spell another letter: a unit such as `Å²`, `Ø½`, or the end of `«CAFÉ»`.
_CAPITAL_AND_SIGN = re.compile(r"(?<![a-z\x80-\u2e7f])[Ä-ß][²³¹¼½¾°»…“”’™®©\xa0](?![^\W\d_])|(?<=[a-z])ß[»…“”’™®]")
# No language has three words in a row of accented letters alone. Windows' Cyrillic looks so in Latin-1.
_CYRILLIC_AS_LATIN = re.compile("[À-ÿ]{3,}(?:[ ,]+[À-ÿ]+){2}[À-ÿ]{2}")

_NON_ASCII_RUN = re.compile("[^\x00-\x7f]{6,}")
# These are kana, Chinese characters and their commas and full stop.
_EAST_ASIAN_CHARACTER = re.compile("[\u3001\u3002\u3041-\u30ff\u4e00-\u9fff，]")
_PLAIN_WORDS = re.compile(r"(?:[A-Za-z][a-z]*[.,]? ){4,}[a-z]*\.?")
_LAST_OF_LATIN_1 = "\xff"
_MIN_DISTINCT_CHARACTERS = 5
# A repair is believed if it gives this many East Asian characters, and they account for this share of the bytes.
_MIN_REPAIRED_CHARACTERS = 3
_MIN_REPAIRED_SHARE = 0.8


def decoding_problem(text: str) -> str | None:
    """Say how the text was damaged in decoding, or return None if it was not."""
    if lost := _LOST_CHARACTER.search(text):
        start = max(0, lost.start() - _CONTEXT_CHARACTERS)
        return f"characters were lost in decoding: {text[start : lost.end() + _CONTEXT_CHARACTERS]!r}"
    repaired = _repair(text)
    if repaired is None:
        return None
    return f"it was decoded with the wrong encoding, and should read {quoted(repaired, 60)}"


def _repair(text: str) -> str | None:
    """Return what the text, or its first garbled run, should read. Return None if it is not mojibake."""
    if _MAY_BE_MOJIBAKE.search(text):
        suspect = _CAPITAL_AND_SIGN.sub("", text)
        if is_bad(suspect) and ftfy.fix_encoding(suspect) != suspect:
            return ftfy.fix_encoding(text)
    if _CYRILLIC_AS_LATIN.search(text):
        return text.encode("latin-1", "replace").decode("cp1251", "replace")
    for run in _NON_ASCII_RUN.findall(text):
        if repaired_run := _repair_east_asian(run) or _repair_read_as_utf_16(run):
            return repaired_run
    return None


def _repair_east_asian(run: str) -> str | None:
    """Return the Chinese or Japanese that the run's bytes spell in another codec, if they do.

    ftfy knows none of these mix-ups. Sound text is next to never also East Asian text in another encoding.
    """
    for original_bytes, codec in _possible_origins(run):
        repaired = "".join(_EAST_ASIAN_CHARACTER.findall(original_bytes.decode(codec, "ignore")))
        min_bytes = _MIN_REPAIRED_SHARE * max(len(original_bytes), len(run))
        if len(repaired) >= _MIN_REPAIRED_CHARACTERS and len(repaired.encode(codec)) >= min_bytes:
            return repaired
    return None


def _repair_read_as_utf_16(run: str) -> str | None:
    """Return the English that the run spells if each character is two of its letters."""
    original = run.encode("utf-16-le", "ignore").decode("latin-1")
    return original if _PLAIN_WORDS.fullmatch(original) else None


def _possible_origins(run: str) -> list[tuple[bytes, str]]:
    """Return the bytes that the run may have been decoded from, each with the codec that they would really be in."""
    if max(run) > _LAST_OF_LATIN_1:
        # Windows' GBK reads the byte 0x80 as the euro sign, which Python's codec does not turn back into it.
        read_as_gbk = b"\x80".join(piece.encode("gb18030", "ignore") for piece in run.split("€"))
        read_as_shift_jis = run.encode("cp932", "ignore")
        return [(read_as_gbk, "utf-8"), (read_as_shift_jis, "utf-8")]
    # Nearly any accented letters are also GB2312, so a list of them, in order or in one case, does not count.
    is_letter_list = list(run) == sorted(run) or run.islower() or run.isupper()
    if is_letter_list or len(set(run)) < _MIN_DISTINCT_CHARACTERS:
        return []
    return [(run.encode("latin-1"), "gb2312")]
