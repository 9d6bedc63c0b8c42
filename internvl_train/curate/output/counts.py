"""Counts what each step did, and picks the flagged rows that the review page shows."""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from internvl_train.curate.runner.decisions import Decision
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.verdict_log import VerdictLog
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.curate.words import replace_surrogates


class ActionKey(NamedTuple):
    source: str
    step: str
    action: str


class ScoreKey(NamedTuple):
    step: str
    # The step dropped the sample, or held it for review.
    is_stopped: bool
    # This is rounded to three digits, which keeps the distinct scores few.
    score: float


class FlaggedRow(NamedTuple):
    """A row that a step dropped or held for review. The review page shows those that sort first.

    So the undecided come before the dropped. Digests are as good as random, so the lowest are a fair choice, whoever
    read which part.
    """

    is_dropped: bool
    digest: int
    part_key: str
    row_index: int


@dataclass
class VerdictCounts:
    """Totals over the rows of one part, or of many."""

    actions: Counter[ActionKey] = field(default_factory=Counter)
    scores: Counter[ScoreKey] = field(default_factory=Counter)
    rows_by_source: Counter[str] = field(default_factory=Counter)
    kept_by_part_key: Counter[str] = field(default_factory=Counter)
    flagged_by_step: dict[str, list[FlaggedRow]] = field(default_factory=dict)
    # This covers the reasons of all flagged rows, which a retry can change while the counts stay.
    reasons_checksum: int = 0
    applied_decisions: set[Decision] = field(default_factory=set)


def count_verdicts(
    verdict_log: VerdictLog, parts: Sequence[Part], max_flagged: int, workers: PartWorkers
) -> VerdictCounts:
    """Return the totals over all parts, on every rank, with at most `max_flagged` flagged rows of each step."""
    count_part = partial(_count_part, verdict_log, max_flagged)

    def count_on_rank(rank: int, world_size: int) -> VerdictCounts:
        return _add_up(workers.map_on_rank("Counting", count_part, parts, rank, world_size), max_flagged)

    return _add_up(workers.distributed.on_each(count_on_rank), max_flagged)


def _count_part(verdict_log: VerdictLog, max_flagged: int, part: Part) -> VerdictCounts:
    states = verdict_log.row_states(part)
    counts = VerdictCounts()
    counts.rows_by_source[part.source_name] = len(states)

    # Most verdicts are alike, so each distinct one is rounded and filed only once.
    distinct_verdicts = Counter(
        (step, verdict.action, verdict.score) for state in states for step, verdict in state.verdicts.items()
    )
    for (step, action, score), count in distinct_verdicts.items():
        counts.actions[ActionKey(part.source_name, step, action)] += count
        if score is not None:
            is_stopped = action in ("drop", "review")
            counts.scores[ScoreKey(step, is_stopped, float(f"{score:.3g}"))] += count

    kept = 0
    for state in states:
        counts.applied_decisions.update(state.decisions)
        if not state.stopped_by:
            kept += 1
            continue
        verdict = state.verdicts[state.stopped_by]
        counts.reasons_checksum += zlib.crc32(replace_surrogates(f"{state.digest} {verdict.reason}").encode())
        flagged_row = FlaggedRow(verdict.action == "drop", state.digest, part.key, state.row_index)
        counts.flagged_by_step.setdefault(state.stopped_by, []).append(flagged_row)
    counts.kept_by_part_key[part.key] = kept
    # Adding up trims the lists of flagged rows, before they are sent to another process.
    return _add_up([counts], max_flagged)


def _add_up(all_counts: Iterable[VerdictCounts], max_flagged: int) -> VerdictCounts:
    total = VerdictCounts()
    for counts in all_counts:
        total.actions.update(counts.actions)
        total.scores.update(counts.scores)
        total.rows_by_source.update(counts.rows_by_source)
        total.kept_by_part_key.update(counts.kept_by_part_key)
        total.reasons_checksum += counts.reasons_checksum
        total.applied_decisions |= counts.applied_decisions
        for step, flagged_rows in counts.flagged_by_step.items():
            candidates = total.flagged_by_step.get(step, []) + flagged_rows
            total.flagged_by_step[step] = sorted(candidates)[:max_flagged]
    return total
