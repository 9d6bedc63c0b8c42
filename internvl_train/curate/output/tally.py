"""Counts what each step did, and picks the flagged samples that the review page shows."""

import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from internvl_train.curate.runner.decisions import Decision
from internvl_train.curate.runner.ledger import Ledger
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.words import encodable

# Whether it is already out (as opposed to waiting for review), its digest, its part's key, its place.
Flagged = tuple[bool, int, str, int]


@dataclass
class Tally:
    # By source, step and action.
    counts: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    rows: Counter[str] = field(default_factory=Counter)
    # By the part's key.
    kept: Counter[str] = field(default_factory=Counter)
    # By step, whether the step stopped the sample, and the score to three digits.
    scores: Counter[tuple[str, bool, float]] = field(default_factory=Counter)
    # By step. Digests are as good as random, so the lowest are a fair sample, whoever read which part.
    flagged: dict[str, list[Flagged]] = field(default_factory=dict)
    # Of all reasons, which a retry can change while the counts stay.
    checksum: int = 0
    applied: set[Decision] = field(default_factory=set)

    @classmethod
    def sum(cls, tallies: Iterable["Tally"], shown: int) -> "Tally":
        total = cls()
        for one in tallies:
            total.counts.update(one.counts)
            total.rows.update(one.rows)
            total.kept.update(one.kept)
            total.scores.update(one.scores)
            total.checksum += one.checksum
            total.applied |= one.applied
            for step, flagged in one.flagged.items():
                total.flagged[step] = sorted(total.flagged.get(step, []) + flagged)[:shown]
        return total


def tally_part(ledger: Ledger, shown: int, part: Part) -> Tally:
    tally, entries = Tally(), ledger.entries(part)
    said = Counter(
        (step, verdict.action, verdict.score) for entry in entries for step, verdict in entry.verdicts.items()
    )
    for (step, action, score), count in said.items():
        tally.counts[part.source_name, step, action] += count
        if score is not None:
            tally.scores[step, action in ("drop", "review"), float(f"{score:.3g}")] += count
    for entry in entries:
        tally.applied.update(entry.decisions)
        if step := entry.stopped_by or "":
            tally.checksum += zlib.crc32(encodable(f"{entry.digest} {entry.verdicts[step].reason}").encode())
            flagged = (entry.verdicts[step].action == "drop", entry.digest, part.key, entry.place)
            tally.flagged.setdefault(step, []).append(flagged)
    tally.rows[part.source_name], tally.kept[part.key] = len(entries), sum(not entry.stopped_by for entry in entries)
    return Tally.sum([tally], shown)
