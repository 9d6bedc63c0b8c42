"""Runs one pass over one part, on the samples that have no stored verdict yet."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from internvl_train.curate.item import Item
from internvl_train.curate.runner.ledger import Check, Entry, Findings, Ledger, Pass, with_rows
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.step import KEEP, Verdict
from internvl_train.errors import BadSample, UserError
from internvl_train.io.progress import progress

# A model may take hours over one part.
SECONDS_BETWEEN_SAVES = 60


def examine_part(ledger: Ledger, checks: Pass, part: Part) -> None:
    findings = Findings(part, checks)
    if not findings.checks:
        return
    entries = [entry for entry in ledger.entries(part) if not entry.stopped_by and _is_open(findings.of(entry))]
    if not entries:
        return
    pairs = (
        (entry, Item(part, entry.place, row, entry.texts, findings.given and findings.given[entry.place]))
        for entry, row in with_rows(part, entries)
        if row
    )
    try:
        if checks[0].batch:
            _in_batches(findings, pairs, len(entries), part)
        else:
            for entry, item in pairs:
                findings.add(entry, _through_rules(findings.checks, entry, item))
    finally:
        findings.save()


def _is_open(verdicts: list[Verdict] | None) -> bool:
    """A sample that waits for review is tried again: a server that refused it may have been set right since."""
    return verdicts is None or verdicts[-1].action == "review"


def _through_rules(checks: list[Check], before: Entry, item: Item) -> list[Verdict]:
    entry, verdicts = Entry(before.place, before.digest, before.decisions), []
    for check in checks:
        verdicts += _verdicts(check, [item])
        entry.record(check, verdicts[-1])
        if entry.stopped_by:
            break
        if verdicts[-1].texts:
            item = replace(item, new_texts=entry.texts)
    return verdicts


def _in_batches(findings: Findings, pairs: Iterator[tuple[Entry, Item]], count: int, part: Part) -> None:
    (check,), saved, done = findings.checks, time.monotonic(), 0
    with progress(f"{check.name}: samples of a part of {part.source_name}", count, plain=True) as report:
        while batch := list(islice(pairs, check.batch)):
            for (entry, _), verdict in zip(batch, _verdicts(check, [item for _, item in batch]), strict=True):
                findings.add(entry, [verdict])
            report(done := done + len(batch))
            if time.monotonic() - saved > SECONDS_BETWEEN_SAVES:
                findings.save()
                saved = time.monotonic()


def _verdicts(check: Check, items: list[Item]) -> list[Verdict]:
    try:
        verdicts = check.examine(items)
    except BadSample as error:  # A picture whose header is fine, and whose pixels are not.
        if len(items) == 1:
            return [Verdict("unreadable", str(error))]
        return [verdict for item in items for verdict in _verdicts(check, [item])]
    except Exception as error:
        error.add_note(f"In step `{check.name}`, at {items[0].part.named(items[0].place)}")
        raise
    if verdicts == [KEEP] and len(items) == 1:
        return [KEEP]
    if not isinstance(verdicts, list) or len(verdicts) != len(items):
        raise UserError(f"step `{check.name}`: `examine_all` must return a list with one verdict for each item.")
    return [_checked(check, item, verdict) for item, verdict in zip(items, verdicts, strict=True)]


def _checked(check: Check, item: Item, verdict: Verdict) -> Verdict:
    if not isinstance(verdict, Verdict) or not isinstance(verdict.reason, str):
        problem = f"got {verdict!r:.80}. Return keep(), drop(REASON), review(REASON), rewrite(TEXTS) or SKIP"
    elif verdict.score is not None and not math.isfinite(verdict.score):
        return Verdict("review", f"the score is {verdict.score}")
    elif verdict.texts is None:
        return verdict
    elif verdict.texts == item.texts:
        return Verdict("keep", "", verdict.score)
    else:
        try:
            return verdict._replace(texts=replace(item, new_texts=verdict.texts).texts)
        except BadSample as error:
            problem = f"{error}. Correct the step"
    raise UserError(f"step `{check.name}`, at {item.part.named(item.place)}: {problem}.")
