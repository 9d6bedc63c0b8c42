"""Reads which option an answer to a multiple-choice question names."""

import re

# A line such as `B. cat`, `B) cat`, `B: cat` or `(B) cat`.
_OPTION_LINE = re.compile(r"^\s*\(?([A-Z])[.):]\s*(.+)$", re.MULTILINE)


def chosen_letter(answer: str, question: str) -> str | None:
    """Return the capital letter of the option that the answer names, by its letter or by its text, or else None."""
    options: list[tuple[str, str]] = _OPTION_LINE.findall(question)
    letter_by_text = {_comparable(text): letter for letter, text in options}
    # A line `Q: ...` is the question itself.
    letters = "".join(letter for letter, _ in options).lstrip("Q")
    # Unless the options have a line each, nothing is known of them, and any letter counts.
    any_letter = f"[{letters}]" if letters.startswith("AB") else "[A-Z]"
    answer = answer.strip(" \n*")

    letter_alone = re.fullmatch(rf"\(?({any_letter})[.):]*", answer, re.IGNORECASE)
    if letter_alone:
        return letter_alone[1].upper()
    if _comparable(answer) in letter_by_text:
        return letter_by_text[_comparable(answer)]
    letter_and_text = re.fullmatch(r"(?P<letter>[A-Z]) (?P<text>.+)", answer)
    if letter_and_text and letter_by_text.get(_comparable(letter_and_text["text"])) == letter_and_text["letter"]:
        return letter_and_text["letter"]
    return _letter_in_sentence(answer, any_letter)


def _letter_in_sentence(answer: str, any_letter: str) -> str | None:
    """Return the one letter that the sentence marks as an option. A bare "A" or "I" in it is a word."""
    patterns = (
        rf"^\(?({any_letter})(?:[.):,]|\n)",  # B, the dog
        rf"(?i:answer|option|choice)(?: is)?[\s:*(]+({any_letter})\b",  # The answer is B
        rf"\(({any_letter})\)",  # A dog, so (B)
    )
    for pattern in patterns:
        letters: set[str] = set(re.findall(pattern, answer))
        if len(letters) == 1:
            return letters.pop()
    return None


def _comparable(text: str) -> str:
    """Return an option's text in lower case, with single spaces and without a full stop."""
    return " ".join(text.lower().split()).rstrip(".")
