"""Detects a generation that is stuck repeating itself."""

from internvl_train.data.repetitions import repetition_around

_MIN_REPEATS = 4
_MIN_CHARACTERS = 24


def ends_in_loop(text: str) -> bool:
    """Return whether the text ends in one string repeated four times or more, over at least 24 characters."""
    text = text.rstrip("\ufffd")  # The token limit may have cut it off inside a character.
    for period in range(1, len(text) // _MIN_REPEATS + 1):
        repetition = repetition_around(text, len(text) - period, period)
        if repetition.length >= max(_MIN_CHARACTERS, _MIN_REPEATS * period):
            return True
    return False
