"""Chain of thought, majority voting, and telling an answer that loops."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

INSTRUCTION = "\nThink step by step. Then end with a line of the form `Final answer: ANSWER`."

_LOOP_REPEATS, _LOOP_CHARACTERS = 4, 24


def final_answer(text: str) -> str:
    """What follows the last mark of a final answer, or else the last line."""
    marked = re.findall(r"(?:answer(?:\s+is\b[\s:：]*|[\s*]*[:：])|答案[是为：:]+)[\s*]*([^\n]+)", text, re.IGNORECASE)
    answer = (marked or text.strip().splitlines() or [""])[-1]
    boxed = re.findall(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}", answer if marked else text)
    return str(boxed[-1] if boxed else answer.strip(" *`").rstrip(".。").strip(" *`")).strip()


def majority(answers: Sequence[str], meaning: Callable[[str], str | None]) -> str:
    """The first answer with the commonest meaning. One that means nothing has no vote."""
    meanings = list(map(meaning, answers))
    votes = Counter(filter(None, meanings))
    return answers[meanings.index(votes.most_common(1)[0][0]) if votes else 0]


def loops(text: str) -> bool:
    """Whether it ends in one stretch repeated four times or more, over at least 24 characters."""
    text = text.rstrip("\ufffd")  # It may have been cut off inside a character.
    for period in range(1, len(text) // _LOOP_REPEATS + 1):
        end = text[-max(_LOOP_CHARACTERS, _LOOP_REPEATS * period) :]
        if len(end) >= _LOOP_CHARACTERS and end[period:] == end[:-period]:
            return True
    return False
