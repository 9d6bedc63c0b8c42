"""Writes a kept row's history: the steps that examined it, what they changed, and what it was made of."""

from dataclasses import replace
from typing import Any

from internvl_train.curate.changes import combined
from internvl_train.curate.item import Item
from internvl_train.curate.output.cards import row_id
from internvl_train.curate.runner.row_state import RowState
from internvl_train.curate.step import READ
from internvl_train.curate.verdicts import Verdict
from internvl_train.data.sources.rows.fields import name_of
from internvl_train.data.sources.rows.writing import to_json

_HISTORY_FIELD = "curation"
# These hold for a row's own text or video, and not for a sample that is made of it.
_NOT_INHERITED = ("answers", "answer_gt", "length", "duration")


def json_with_history(fields: dict[str, Any], item: Item, state: RowState) -> bytes:
    if state.origin:
        added = (state.changes or {}).get("fields", {})
        fields = {key: value for key, value in fields.items() if key in added or name_of(key) not in _NOT_INHERITED}
        if fields.get("id") is not None and "id" not in added:
            fields["id"] = f"{fields['id']}{state.origin.lineage}"
    return to_json(fields | {_HISTORY_FIELD: _history(item, state)})


def _history(item: Item, state: RowState) -> list[Any]:
    """Return the events of earlier curations, followed by one for each step that examined the row."""
    earlier = item.stored_row.fields.get(_HISTORY_FIELD) or []
    # A value that is not a list is the user's, and is preserved as a first event.
    events = list(earlier) if isinstance(earlier, list) else [{"step": READ, "before": earlier}]
    changes_so_far = None
    for step_name, verdict in state.history:
        if verdict.action == "skip":
            continue
        event: dict[str, Any] = {"step": step_name}
        if verdict.score is not None:
            event["score"] = verdict.score
        if verdict.reason:
            event["note"] = verdict.reason
        if changes := verdict.all_changes:
            event |= _account_of_changes(verdict, replace(item, changes=changes_so_far))
            changes_so_far = combined(changes_so_far, changes)
        events.append(event)
    return events


def _account_of_changes(verdict: Verdict, before: Item) -> dict[str, Any]:
    """Return what an event says of a rewrite, or of the making of a sample. `before` is the sample until then."""
    account: dict[str, Any] = dict(verdict.credit or {})
    changes = verdict.changes or {}
    if verdict.action != "rewrite" or "images" in changes:
        part = before.part
        account["origin"] = {"source": part.source_name, "file": part.file.url, "row": before.row, "id": row_id(before)}
    if verdict.texts:
        account["before"] = before.texts
    replaced_fields = {
        key: before.fields[key]
        for key, value in changes.get("fields", {}).items()
        if before.fields.get(key) not in (None, value)
    }
    if replaced_fields:
        account["fields_before"] = replaced_fields
    return account
