"""Counts what each step did, and picks the rows that the review page shows."""

import json
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from internvl_train.curate.runner.decisions import Decision
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.row_state import RowState
from internvl_train.curate.runner.verdict_log import VerdictLog
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.curate.verdicts import KEEP

# A few of the kept samples are enough to show what a step makes.
_MAX_EXAMPLES = 20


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


class Section(NamedTuple):
    """A section of the review page has the samples that a step has stopped, or kept ones that it made or changed."""

    step: str
    is_kept: bool


class ShownRow(NamedTuple):
    """A sample that the review page could show. It shows those of each section that sort first.

    So the undecided come before the dropped. Digests are as good as random, so the lowest are a fair choice, whoever
    read which part.
    """

    is_dropped: bool
    digest: int
    part_key: str
    name: str


@dataclass
class VerdictCounts:
    """Totals over the rows of one part, or of many."""

    # Beside the verdicts' actions, this counts the samples that a step has `examined`, and those that it has `made`.
    actions: Counter[ActionKey] = field(default_factory=Counter)
    scores: Counter[ScoreKey] = field(default_factory=Counter)
    rows_by_source: Counter[str] = field(default_factory=Counter)
    kept_by_part_key: Counter[str] = field(default_factory=Counter)
    kept_without_text: int = 0
    sources_with_new_images: set[str] = field(default_factory=set)
    shown_by_section: dict[Section, list[ShownRow]] = field(default_factory=dict)
    # This covers all reasons and changes, which a retry can alter while the counts stay.
    checksum: int = 0
    applied_decisions: set[Decision] = field(default_factory=set)


def section_of(state: RowState) -> Section | None:
    """Return the section of the review page that the sample belongs in, if any."""
    if state.stopped_by:
        is_replaced = state.verdicts[state.stopped_by].action == "replace"
        return None if is_replaced else Section(state.stopped_by, is_kept=False)
    if not state.changes:
        return None
    last_to_change_it = next(step for step, verdict in reversed(state.history) if verdict.all_changes)
    return Section(last_to_change_it, is_kept=True)


def count_verdicts(
    verdict_log: VerdictLog, parts: Sequence[Part], max_shown: int, workers: PartWorkers
) -> VerdictCounts:
    """Return the totals over all parts, on every rank, with at most `max_shown` rows to show in each section."""
    count_part = partial(_count_part, verdict_log, max_shown)

    def count_on_rank(rank: int, world_size: int) -> VerdictCounts:
        return _add_up(workers.map_on_rank("Counting", count_part, parts, rank, world_size), max_shown)

    return _add_up(workers.distributed.on_each(count_on_rank), max_shown)


def _count_part(verdict_log: VerdictLog, max_shown: int, part: Part) -> VerdictCounts:
    states = verdict_log.row_states(part)
    counts = VerdictCounts()
    source = part.source_name
    made_by_step = Counter(state.origin.step_name for state in states if state.origin)
    counts.rows_by_source[source] = len(states) - made_by_step.total()

    # Most verdicts are alike, so each distinct one is rounded and filed only once.
    distinct_verdicts = Counter(
        (step, verdict.action, verdict.score) for state in states for step, verdict in state.verdicts.items()
    )
    for (step, action, score), count in distinct_verdicts.items():
        counts.actions[ActionKey(source, step, action)] += count
        if action != "skip":
            counts.actions[ActionKey(source, step, "examined")] += count
        if score is not None:
            is_stopped = action in ("drop", "review")
            counts.scores[ScoreKey(step, is_stopped, float(f"{score:.3g}"))] += count
    for step, count in made_by_step.items():
        counts.actions[ActionKey(source, step, "made")] += count
        counts.actions[ActionKey(source, step, "examined")] -= count

    counts.kept_by_part_key[part.key] = sum(not state.stopped_by for state in states)
    rows_without_text = part.rows_without_text()
    for state in states:
        if not state.stopped_by:
            exchanges = state.changes.get("exchanges") if state.changes else None
            counts.kept_without_text += state.row_index in rows_without_text if exchanges is None else not exchanges
        counts.applied_decisions.update(state.decisions)
        section = section_of(state)
        if section is None:
            continue
        verdict = state.verdicts[state.stopped_by] if state.stopped_by else KEEP
        counts.checksum += zlib.crc32(json.dumps([state.digest, verdict.reason, state.changes]).encode())
        shown_row = ShownRow(verdict.action == "drop", state.digest, part.key, state.name)
        counts.shown_by_section.setdefault(section, []).append(shown_row)
        if section.is_kept and "images" in (state.changes or {}):
            counts.sources_with_new_images.add(source)
    # Adding up trims the lists of rows to show, before they are sent to another process.
    return _add_up([counts], max_shown)


def _add_up(all_counts: Iterable[VerdictCounts], max_shown: int) -> VerdictCounts:
    total = VerdictCounts()
    for counts in all_counts:
        total.actions.update(counts.actions)
        total.scores.update(counts.scores)
        total.rows_by_source.update(counts.rows_by_source)
        total.kept_by_part_key.update(counts.kept_by_part_key)
        total.kept_without_text += counts.kept_without_text
        total.checksum += counts.checksum
        total.sources_with_new_images |= counts.sources_with_new_images
        total.applied_decisions |= counts.applied_decisions
        for section, shown_rows in counts.shown_by_section.items():
            candidates = total.shown_by_section.get(section, []) + shown_rows
            total.shown_by_section[section] = sorted(candidates)[
                : min(max_shown, _MAX_EXAMPLES) if section.is_kept else max_shown
            ]
    return total
