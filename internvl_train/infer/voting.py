"""Picks one of several sampled answers by majority vote."""

from collections import Counter
from collections.abc import Callable, Sequence


def majority_answer(answers: Sequence[str], vote_key: Callable[[str], str | None]) -> str:
    """Return the first answer with the commonest key. An answer whose key is empty or None has no vote."""
    keys = [vote_key(answer) for answer in answers]
    votes = Counter(key for key in keys if key)
    if not votes:
        return answers[0]
    ((winner, _),) = votes.most_common(1)
    return answers[keys.index(winner)]
