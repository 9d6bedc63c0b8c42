"""Chain of thought, majority voting, and telling an answer that loops."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from internvl_train.data.repeats import repetition_around

INSTRUCTION = "\nThink step by step. Then end with a line of the form `Final answer: ANSWER`."

_MARKS = (r"final answer(?:\s+is\b)?[\s*:：]*", r"answer(?:\s+is\b[\s:：]*|[\s*]*[:：])|答案[是为：:]+")
_LOOP_REPEATS, _LOOP_CHARACTERS = 4, 24


def final_answer(text: str) -> str:
    """What follows the last mark of a final answer, or else a box, or else the last line."""
    is_marked = False
    for mark in _MARKS:
        # After a final answer, only its own line can hold a weaker mark.
        if marks := list(re.finditer(mark, text.strip().partition("\n")[0] if is_marked else text, re.IGNORECASE)):
            text, is_marked = (text.strip() if is_marked else text)[marks[-1].end() :], True
    if boxed := re.findall(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}", text):
        return str(boxed[0 if is_marked else -1]).strip()
    lines = [line for line in text.splitlines() if line.strip(" *`$\\[]:")] or [""]
    answer = lines[0 if is_marked else -1].strip(" *`").rstrip(".。").strip(" *`")
    return re.sub(r"^\$+(.+?)\$+$|^\\[(\[](.+)\\[)\]]$", r"\1\2", answer).strip()


def majority(answers: Sequence[str], meaning: Callable[[str], str | None]) -> str:
    """The first answer with the commonest meaning. One that means nothing has no vote."""
    meanings = list(map(meaning, answers))
    votes = Counter(filter(None, meanings))
    return answers[meanings.index(votes.most_common(1)[0][0]) if votes else 0]


def loops(text: str) -> bool:
    """Whether it ends in one stretch repeated four times or more, over at least 24 characters."""
    text = text.rstrip("\ufffd")  # It may have been cut off inside a character.
    for period in range(1, len(text) // _LOOP_REPEATS + 1):
        repetition = repetition_around(text, len(text) - period, period)
        if repetition.length >= max(_LOOP_CHARACTERS, _LOOP_REPEATS * period):
            return True
    return False
