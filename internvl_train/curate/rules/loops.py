"""The rule on answers that loop: they repeat a character, a word, a sentence or a line too often.

Receipts, tables and songs repeat too. What tells them from a runaway model is that they come to an end by themselves.
"""

import re
from bisect import bisect
from collections.abc import Iterator
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from internvl_train.config.field_types import Positive
from internvl_train.curate.item import Item
from internvl_train.curate.rules.code_spans import fence_edges
from internvl_train.curate.rules.intents import asks_to_read, asks_to_repeat
from internvl_train.curate.rules.repeat_limits import is_record, repeat_limit
from internvl_train.curate.rules.repeated_sentences import find_repeated_sentences
from internvl_train.curate.step import Step
from internvl_train.curate.verdicts import Verdict, drop, keep, review
from internvl_train.data.repetitions import Repetition, find_repetitions
from internvl_train.safe_text import quoted

# An answer loops if this much of it is repeated sentences, even where they do not follow one another.
_LOOPING_SHARE_OF_SENTENCES = 0.5
# No page has more equal lines than this.
_MOST_LINES_OF_A_PAGE = 100
# A runaway model goes on to its token limit, which is further than this.
_FEW_REPEATS = 25
_FEW_CHARACTERS = 800
_COUNT = re.compile(r"\d{1,5}")


class Ending(Enum):
    """How a text goes on after its repeats."""

    OTHER_TEXT = auto()
    WHOLE_REPEAT = auto()
    CUT_OFF = auto()


class Repeat(NamedTuple):
    """A stretch of a text that comes several times."""

    unit: str
    times: int
    # The share of the text that it takes.
    share: float
    ending: Ending
    # Why it comes too often for ordinary text. It is empty if it does not.
    reason: str = ""


class Loops(Step):
    """Drops a sample with an answer that loops. The score is the share of the answer that repeats."""

    # This multiplies the number of repeats that each kind of text is allowed.
    tolerance: Positive = 1

    VERSION: ClassVar[int] = 2

    def examine(self, item: Item) -> Verdict:
        largest_share = 0.0
        doubt = None
        for answer in item.answers:
            for repeat in find_repeats(answer, self.tolerance):
                largest_share = max(largest_share, repeat.share)
                if not repeat.reason or _is_asked_for(repeat, item):
                    continue
                is_brief = repeat.times <= _FEW_REPEATS and repeat.times * len(repeat.unit) <= _FEW_CHARACTERS
                is_transcript = asks_to_read(item)
                if is_brief and is_transcript:
                    continue
                may_be_on_the_page = is_transcript or is_record(repeat.unit)
                if not may_be_on_the_page or repeat.ending is Ending.CUT_OFF:
                    return drop(repeat.reason, repeat.share)
                if repeat.ending is Ending.WHOLE_REPEAT or repeat.times > _MOST_LINES_OF_A_PAGE * self.tolerance:
                    doubt = review(f"{repeat.reason}, which may be what the source has", repeat.share)
        return doubt or keep(largest_share)


def _is_asked_for(repeat: Repeat, item: Item) -> bool:
    """Return whether a question asks for about so many repeats, or has them itself."""
    if repeat.ending is Ending.CUT_OFF:
        return False
    questions = "\n".join(item.questions)
    if any(repetition.repeats >= repeat.times - 1 for repetition in find_repetitions(questions)):
        return True
    counts = [int(count) for count in _COUNT.findall(questions)]
    most = max(counts) if max(counts, default=0) > 1 else _MOST_LINES_OF_A_PAGE
    return asks_to_repeat(item) and repeat.times <= most + 1


def has_loop(text: str) -> bool:
    """Return whether the text repeats too often for prose."""
    return any(repeat.reason for repeat in find_repeats(text))


def find_repeats(text: str, tolerance: float = 1) -> Iterator[Repeat]:
    """Yield the stretches that repeat back to back, and then any sentence that keeps coming back."""
    code_edges = fence_edges(text)
    has_reason = False
    for repetition in find_repetitions(text):
        unit = text[repetition.start : repetition.start + repetition.period]
        share = repetition.length / len(text)
        middle = (repetition.start + repetition.stop) // 2
        is_code = bisect(code_edges, middle) % 2 == 1
        ending = _ending_of(text, repetition)
        limit = repeat_limit(unit, share=share, is_code=is_code, is_at_end=ending is not Ending.OTHER_TEXT)
        reason = ""
        if repetition.repeats >= tolerance * limit:
            reason = f"{quoted(unit.strip() or unit, 60)} is repeated {repetition.repeats} times in a row"
            has_reason = True
        yield Repeat(unit, repetition.repeats, share, ending, reason)

    # Sentences that repeat back to back have been reported already.
    if not has_reason and (repeated := find_repeated_sentences(text, tolerance)):
        reason = ""
        if repeated.share >= _LOOPING_SHARE_OF_SENTENCES:
            reason = (
                f"{quoted(repeated.commonest, 60)} comes {repeated.occurrences} times, "
                f"and {repeated.share:.0%} of the answer is repeated sentences"
            )
        ending = Ending.OTHER_TEXT if repeated.has_other_ending else Ending.WHOLE_REPEAT
        yield Repeat(repeated.commonest, repeated.occurrences, repeated.share, ending, reason)


def _ending_of(text: str, repetition: Repetition) -> Ending:
    if repetition.stop < len(text.rstrip(" \n.。")):
        return Ending.OTHER_TEXT
    # The last repeat is whole if it ends where the others have a break.
    last_and_next = text[repetition.stop - 1] + text[repetition.stop - repetition.period]
    if "\n" in text[repetition.start : repetition.start + repetition.period]:
        return Ending.WHOLE_REPEAT if "\n" in last_and_next else Ending.CUT_OFF
    first_and_next = text[repetition.start] + last_and_next[1]
    is_in_a_word = last_and_next.isalnum() and len(set(first_and_next)) > 1
    return Ending.CUT_OFF if is_in_a_word else Ending.WHOLE_REPEAT
