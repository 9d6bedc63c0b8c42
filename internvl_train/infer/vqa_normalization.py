"""Normalizes an answer as the VQA benchmarks do before they compare it."""

import re

_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS_BY_WORD = {word: str(number) for number, word in enumerate(_NUMBER_WORDS)} | {"none": "0"}
_ARTICLES = ("a", "an", "the")
_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
# Contractions that spell another word without their apostrophe, such as we'll and it's, are left out.
_WORDS_BY_ENDING = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it someone something there they where who you",
    "'ll": "how it somebody someone something they what who why you",
    "'s": "he how somebody someone that there what when where who why",
    "'re": "there they what why you",
}
_CONTRACTIONS = [word + ending for ending, words in _WORDS_BY_ENDING.items() for word in words.split()]
# This maps "dont" to "don't".
_WITH_APOSTROPHE = {word.replace("'", ""): word for word in (*_CONTRACTIONS, "ma'am", "o'clock", "y'all", "'twas")}


def normalize_vqa_answer(answer: str) -> str:
    """Return it in lower case, with digits for small numbers, apostrophes put back, and no articles or punctuation."""
    text = _without_punctuation(" ".join(answer.lower().split()))
    words = [_DIGITS_BY_WORD.get(word, word) for word in text.split() if word not in _ARTICLES]
    return " ".join(_WITH_APOSTROPHE.get(word, word) for word in words)


def normalize_textvqa_answer(answer: str) -> str:
    """Return the same, after deleting commas and question marks, and making a word of each `'s`."""
    return normalize_vqa_answer(re.sub("[,?]", "", answer.lower()).replace("'s", " 's"))


def _without_punctuation(text: str) -> str:
    """Delete each mark that is beside a space somewhere, or all if the text has a `1,000`. Others become spaces."""
    has_thousands = re.search(r"\d,\d", text)
    stripped = text
    for mark in _PUNCTUATION:
        is_beside_space = f"{mark} " in text or f" {mark}" in text
        stripped = stripped.replace(mark, "" if has_thousands or is_beside_space else " ")
    return re.sub(r"\.(?!\d)", "", stripped)  # A decimal point stays.
