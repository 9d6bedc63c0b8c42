"""Finds what a short answer claims, so that two answers to one question can be seen to contradict each other.

Only answers from a closed set can: `sofa` and `couch` may both be right, and so may two captions.
"""

import re
from typing import NamedTuple

from internvl_train.curate.item import Item
from internvl_train.curate.words import normalized_words

_MAX_ANSWER_CHARACTERS = 80
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
NUMBERS_BY_WORD = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
NUMBERS_BY_WORD |= {character: str(number) for number, character in enumerate("零一二三四五六七八九十")} | {"两": "2"}
_NUMBER = "|".join([r"-?\d[\d,]*(?:\.\d+)?", *NUMBERS_BY_WORD])
_YES = r"yes|true|correct|是的?|对的?|有"
_NO = r"no|false|incorrect|不是的?|否|不对|没有|不"
# Each pattern's group is the claim. What may follow it is a unit, or the rest of a sentence that only spells it out.
_PATTERNS_BY_KIND = {
    kind: re.compile(pattern, re.IGNORECASE)
    for kind, pattern in {
        "truth": rf"({_YES}|{_NO})(?:[,.!，。！].*)?",
        "number": rf"(?:there (?:are|is) )?[$€£]?({_NUMBER}) ?([%个只辆人]|[a-z]+)?\.?。?",
        "option": r"(?:(?:the )?answer(?: is|:) )?\(?((?-i:[A-H]))(?:\)|\.|[.)] .*)?",
        "side": r"(?:(?:on|to) the )?(left|right)\.?",
        "colour": r"(black|white|red|green|blue|yellow)\.?",
    }.items()
}
_HAS_MANY_ANSWERS = re.compile(
    r"\b(?:random\w*|pick|any (?:number|colou?r)|example|guess|favou?rite|(?:name|give|choose)(?: me)? (?:an?|one)"
    r"|roll|flip|do you (?:like|prefer))\b|随机|随便|举例",
    re.IGNORECASE,
)


class Claim(NamedTuple):
    """Two answers contradict each other if their claims have one kind, and different values."""

    kind: str
    value: str


def claim_of(item: Item) -> Claim | None:
    """Return what the sample's last answer claims, if it is short and comes from a closed set."""
    answer = item.answers[-1] if item.has_text else ""
    if len(answer) > _MAX_ANSWER_CHARACTERS or not item.questions:
        return None
    for kind, pattern in _PATTERNS_BY_KIND.items():
        if (match := pattern.fullmatch(answer)) and not _HAS_MANY_ANSWERS.search(item.questions[-1]):
            value = match[1].lower()
            if kind == "truth":
                return Claim(kind, "yes" if re.fullmatch(_YES, value) else "no")
            if kind == "number":
                return _claim_of_number(value, unit=match[2] or "", question=item.questions[-1])
            return Claim(kind, value)
    return None


def _claim_of_number(number: str, unit: str, question: str) -> Claim:
    """`2 m` and `200 cm` do not contradict each other, so a unit is a kind of its own. What is counted is no unit."""
    is_counted = not unit or not unit.isascii() or unit.lower() in normalized_words(question)
    kind = "number" if is_counted else f"number of {unit.lower()}"
    return Claim(kind, str(float(NUMBERS_BY_WORD.get(number, number).replace(",", ""))))
