"""The rule on answers that loop: they repeat a character, a word, a sentence or a line too often."""

from bisect import bisect
from typing import NamedTuple

from internvl_train.config.field_types import Positive
from internvl_train.curate.item import Item
from internvl_train.curate.rules.code_spans import fence_edges
from internvl_train.curate.rules.repeat_limits import repeat_limit
from internvl_train.curate.rules.repeated_sentences import find_repeated_sentences
from internvl_train.curate.step import Step, Verdict, drop, keep
from internvl_train.data.repetitions import find_repetitions
from internvl_train.safe_text import quoted

# An answer loops if this much of it is repeated sentences, even where they do not follow one another.
_LOOPING_SHARE_OF_SENTENCES = 0.5


class Loops(Step):
    """Drops a sample with an answer that loops. The score is the share of the answer that repeats."""

    # This multiplies the number of repeats that each kind of text is allowed.
    tolerance: Positive = 1

    def examine(self, item: Item) -> Verdict:
        largest_share = 0.0
        for answer in item.answers:
            report = check_for_loop(answer, self.tolerance)
            if report.reason:
                return drop(report.reason, report.share)
            largest_share = max(largest_share, report.share)
        return keep(largest_share)


class LoopReport(NamedTuple):
    """How repetitive a text is."""

    # The share of the text that its loop takes or, without a loop, its longest repetition.
    share: float
    # What loops, in words. It is empty if nothing does.
    reason: str = ""


def check_for_loop(text: str, tolerance: float = 1) -> LoopReport:
    """Look for a stretch that repeats back to back too often, and then for sentences that keep coming back."""
    code_edges = fence_edges(text)
    text_end = len(text.rstrip(" \n.。"))
    largest_share = 0.0
    for repetition in find_repetitions(text):
        unit = text[repetition.start : repetition.start + repetition.period]
        share = repetition.length / len(text)
        middle = (repetition.start + repetition.stop) // 2
        is_code = bisect(code_edges, middle) % 2 == 1
        limit = repeat_limit(unit, share=share, is_code=is_code, is_at_end=repetition.stop >= text_end)
        if repetition.repeats >= tolerance * limit:
            shown = unit.strip() or unit
            return LoopReport(share, f"{quoted(shown, 60)} is repeated {repetition.repeats} times in a row")
        largest_share = max(largest_share, share)

    repeated = find_repeated_sentences(text, tolerance)
    if repeated is None:
        return LoopReport(largest_share)
    if repeated.share >= _LOOPING_SHARE_OF_SENTENCES:
        reason = (
            f"{quoted(repeated.commonest, 60)} comes {repeated.occurrences} times, "
            f"and {repeated.share:.0%} of the answer is repeated sentences"
        )
        return LoopReport(repeated.share, reason)
    return LoopReport(max(largest_share, repeated.share))
