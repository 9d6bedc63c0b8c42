"""Runs one phase group over one part, on the samples that have no stored verdict yet."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from internvl_train.curate.item import Item
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.phase import PhaseGroup, StepPhase
from internvl_train.curate.runner.row_state import RowState, pair_with_rows
from internvl_train.curate.runner.validation import has_its_images, validated
from internvl_train.curate.runner.verdict_log import VerdictLog
from internvl_train.curate.runner.verdict_store import VerdictStore
from internvl_train.curate.step import examine_where
from internvl_train.curate.verdicts import KEEP, Verdict
from internvl_train.errors import BadSample, UserError
from internvl_train.io.progress import progress

# A model may take hours over one part.
SECONDS_BETWEEN_SAVES = 60


def examine_part(verdict_log: VerdictLog, group: PhaseGroup, part: Part) -> None:
    """Store the group's verdicts on every row of the part that no earlier step has stopped."""
    store = VerdictStore(part, group)
    states = unexamined_states(verdict_log, store, part)
    if not states:
        return
    try:
        if group[0].batch:
            _examine_in_batches(store, part, states)
        else:
            for state, item in _pair_with_items(store, part, states):
                store.put(state, _examine_with_rules(store.phases, state, item))
    finally:
        store.save()


def unexamined_states(verdict_log: VerdictLog, store: VerdictStore, part: Part) -> list[RowState]:
    """Return the states of the samples that the store's group has still to examine."""
    if not store.phases:
        return []
    states = verdict_log.row_states(part)
    return [state for state in states if not state.stopped_by and _needs_examining(store.get(state), part)]


def _needs_examining(stored_verdicts: list[Verdict] | None, part: Part) -> bool:
    # Failures are tried again: a server that failed on the sample or on its picture may have been set right since.
    if stored_verdicts is None or stored_verdicts[-1].action in ("review", "unreadable"):
        return True
    made_samples = stored_verdicts[-1].samples or ()
    if any(made.action == "review" or not made.all_changes for made in made_samples):
        return True
    return not all(has_its_images(verdict, part) for verdict in (*stored_verdicts, *made_samples) if verdict.changes)


def _pair_with_items(store: VerdictStore, part: Part, states: Sequence[RowState]) -> Iterator[tuple[RowState, Item]]:
    for state, row in pair_with_rows(part, states):
        if row is not None:
            yield state, state.item(part, row, store.given_to(state))


def _examine_with_rules(phases: Sequence[StepPhase], state: RowState, item: Item) -> list[Verdict]:
    """Return the verdict of each phase on one sample, up to the phase that stops it."""
    # `state` must stay as it was before the group, because the verdicts are stored under it.
    scratch_state = RowState(state.row_index, state.digest, state.decisions, changes=state.changes)
    verdicts = []
    for phase in phases:
        (verdict,) = _examine(phase, [item])
        verdicts.append(verdict)
        scratch_state.record(phase, verdict)
        if scratch_state.stopped_by:
            break
        if verdict.action == "rewrite":
            item = replace(item, changes=scratch_state.changes)
    return verdicts


def _examine_in_batches(store: VerdictStore, part: Part, states: Sequence[RowState]) -> None:
    """Run the group's only phase on batches of samples, saving now and then."""
    (phase,) = store.phases
    pairs = _pair_with_items(store, part, states)
    last_save = time.monotonic()
    samples_done = 0
    with progress(f"{phase.name}: samples of a part of {part.source_name}", len(states), plain=True) as report:
        while batch := list(islice(pairs, phase.batch)):
            verdicts = _examine(phase, [item for _, item in batch])
            for (state, _), verdict in zip(batch, verdicts, strict=True):
                store.put(state, [verdict])
            samples_done += len(batch)
            report(samples_done)
            if time.monotonic() - last_save > SECONDS_BETWEEN_SAVES:
                store.save()
                last_save = time.monotonic()


def _examine(phase: StepPhase, items: list[Item]) -> list[Verdict]:
    """Call the phase, which may be a user's code, and return one validated verdict for each item."""
    if phase.needs_text and items[0].part.text_is_optional and not all(item.has_text for item in items):
        return examine_where(items, lambda item: item.has_text, partial(_examine, phase))
    try:
        verdicts = phase.examine(items)
    except BadSample as error:
        # A picture's header was fine, and its pixels are not. Examining the items singly finds whose it is.
        if len(items) == 1:
            return [Verdict("unreadable", str(error))]
        return [verdict for item in items for verdict in _examine(phase, [item])]
    except Exception as error:
        first_item = items[0]
        error.add_note(f"In step `{phase.name}`, at {first_item.part.describe_row(first_item.row_index)}")
        raise
    # By far the commonest result needs no validation.
    if verdicts == [KEEP] and len(items) == 1:
        return [KEEP]
    if not isinstance(verdicts, list) or len(verdicts) != len(items):
        raise UserError(f"step `{phase.name}`: `examine_all` must return a list with one verdict for each item.")
    return [validated(phase, item, verdict) for item, verdict in zip(items, verdicts, strict=True)]
