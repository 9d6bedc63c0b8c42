"""Builds the cards of the review page. A card shows one flagged row, and holds the decision that it offers."""

import base64
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from itertools import islice
from typing import Any, TypedDict

from PIL import Image

from internvl_train.curate.item import Item
from internvl_train.curate.output.counts import section_of
from internvl_train.curate.runner.decisions import Decision
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.row_state import RowState
from internvl_train.curate.step import REVIEW
from internvl_train.data.sources.rows.fields import Fields, name_of
from internvl_train.data.sources.rows.writing import to_json
from internvl_train.errors import BadSample
from internvl_train.io.location import shown_id
from internvl_train.safe_text import without_secrets
from internvl_train.wording import shortened

_MAX_PICTURES = 4
# A scanned page can be read at this size.
_PICTURE_SIDE = 1600
_FRAMES_PER_VIDEO = 2
_FRAME_SIDE = 640
_WEBP_QUALITY = 60
_MAX_TURNS = 12
_MAX_TURN_CHARACTERS = 3000
_MAX_UNPARSED_ROW_CHARACTERS = 750
_MAX_ID_CHARACTERS = 200


class SampleView(TypedDict):
    """As much of one sample as a card shows."""

    caption: str
    # Each is the picture's full size as text, and its WebP file in base64.
    pictures: list[tuple[str, str]]
    # Each is a role and its text.
    turns: list[tuple[str, str]]


class Card(TypedDict):
    """One sample. A draft stores its cards as JSON, and review.html renders them."""

    step: str
    # These are the fields of a `Decision`. The page sets `decision` to the person's choice, and saves them.
    decision: dict[str, Any]
    file: str
    score: float | None
    is_undecided: bool
    # The step has made or changed the sample, which is kept.
    is_kept: bool
    # Nothing can be decided about a sample that could not be made.
    can_decide: bool
    # The sample comes first. The one that it is a near copy or a leak of, or that it was made of, may follow.
    views: list[SampleView]


def build_card(part: Part, state: RowState, item: Item | None, parts_by_key: Mapping[str, Part]) -> Card:
    """Return the card of a sample that a step has stopped, made or changed. `item` is None if the row is not even JSON.

    The verdict's note may be a dict with two keys. `other` is [part key, row index, changes] of a sample to
    show beside this one, and `is_copy` ties the decision to this one copy of the row.
    """
    section = section_of(state)
    assert section
    step_name = section.step
    verdict = dict(state.history)[step_name]
    note = verdict.note if isinstance(verdict.note, dict) else {}
    views = [_view(item, caption="")]
    if "other" in note:
        other_part_key, other_row_index, other_changes = note["other"]
        other_part = parts_by_key[other_part_key]
        views.append(
            _view(Item(other_part, other_row_index, other_part.fetch(other_row_index), other_changes), "The other one")
        )
    elif item and state.changes:
        earlier = replace(item, changes=state.origin.changes if state.origin else None)
        # Its pictures are left out, as they may have the faces that a step has blurred.
        if earlier.has_text and earlier.texts != item.texts:
            views.append(SampleView(caption="Before", pictures=[], turns=_turns_of(earlier)))

    if step_name == REVIEW:
        # The card carries the decision that dropped the row, so that a change of mind replaces that decision.
        decision = next(earlier for earlier in state.decisions if earlier.decision == "drop")
    else:
        identifier = row_id(item)
        decision = Decision(
            source=part.source_name,
            digest=f"{state.digest:016x}",
            position=part.position_in_source(state.row_index) if note.get("is_copy") else None,
            step=step_name,
            decision="drop",
            row=part.row_number(state.row_index),
            id=None if identifier is None else _escape_surrogates(shortened(str(identifier), _MAX_ID_CHARACTERS)),
            reason=_escape_surrogates(verdict.reason),
        )
    return Card(
        step=step_name,
        decision=decision.model_dump(),
        file=part.file_name,
        score=verdict.score,
        is_undecided=verdict.action == "review",
        is_kept=section.is_kept,
        can_decide=not state.origin or state.changes != (state.origin.changes or {}),
        views=views,
    )


def row_id(item: Item | None) -> Any:
    """Return the row's `id` field, or None. A row that was dropped as unreadable may be any JSON, or none."""
    if item is None or not isinstance(item.fields, dict):
        return None
    id_keys = item.part.source.columns.get("id", ["id"])
    return shown_id(Fields(item.fields).take(*map(name_of, id_keys)))


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _view(item: Item | None, caption: str) -> SampleView:
    """Return as much of the sample as can be read. A row that cannot be parsed is shown as its JSON."""
    view = SampleView(caption=caption, pictures=[], turns=[])
    if item is None:
        return view
    with suppress(BadSample):
        view["turns"] = _turns_of(item)
        side = _FRAME_SIDE if item.sample.videos else _PICTURE_SIDE
        for picture in islice(item.pictures(_FRAMES_PER_VIDEO, is_draft=True), _MAX_PICTURES):
            full_size = f"{picture.width} x {picture.height}"
            view["pictures"].append((full_size, _as_base64(picture, side)))
    if not view["turns"]:
        row_json = without_secrets(to_json(item.fields).decode())
        view["turns"] = [("row", shortened(row_json, _MAX_UNPARSED_ROW_CHARACTERS))]
    return view


def _turns_of(item: Item) -> list[tuple[str, str]]:
    turns = item.sample.turns
    shown: list[tuple[str, str]] = [
        (turn.role, shortened(turn.text, _MAX_TURN_CHARACTERS)) for turn in turns[:_MAX_TURNS]
    ]
    if len(turns) > _MAX_TURNS:
        shown.append(("", f"and {len(turns) - _MAX_TURNS:,} more turns"))
    if item.sample.rejected:
        shown.append(("rejected", shortened(item.sample.rejected.text, _MAX_TURN_CHARACTERS)))
    shown += [("clip", "{:g} to {:g} s".format(*video.clip)) for video in item.sample.videos if video.clip]
    return shown


def _as_base64(picture: Image.Image, side: int) -> str:
    """Shrink the picture in place, and return it as a WebP file in base64."""
    picture.thumbnail((side, side))
    file = BytesIO()
    picture.save(file, "WEBP", quality=_WEBP_QUALITY, method=1)
    return base64.b64encode(file.getvalue()).decode()
