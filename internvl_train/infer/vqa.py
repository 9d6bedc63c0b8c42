"""How the VQA benchmarks even out answers before they compare them."""

import re

_NUMBERS = {
    word: str(number)
    for number, word in enumerate(
        ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
    )
}
_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
# By ending, the words that take it. Those that would spell another word, such as we'll and it's, are left out.
_CONTRACTED = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it someone something there they where who you",
    "'ll": "how it somebody someone something they what who why you",
    "'s": "he how somebody someone that there what when where who why",
    "'re": "there they what why you",
}
_CONTRACTIONS = [word + ending for ending, words in _CONTRACTED.items() for word in words.split()]
_SPELLINGS = {word.replace("'", ""): word for word in (*_CONTRACTIONS, "ma'am", "o'clock", "y'all", "'twas")}


def normalised(answer: str) -> str:
    """In lower case, with digits for small numbers and apostrophes put back, and without articles or punctuation."""
    text = given = " ".join(answer.lower().split())
    has_thousands = re.search(r"\d,\d", given)
    for mark in _PUNCTUATION:
        text = text.replace(mark, "" if has_thousands or f"{mark} " in given or f" {mark}" in given else " ")
    words = ((_NUMBERS | {"none": "0"}).get(word, word) for word in re.sub(r"\.(?!\d)", "", text).split())
    return " ".join(_SPELLINGS.get(word, word) for word in words if word not in ("a", "an", "the"))
