"""Writes a result into a draft folder: each part writes its pieces, and these are then joined into whole files."""

import json
import shutil
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from internvl_train.curate.item import Item
from internvl_train.curate.output.cards import Card, build_card, row_id
from internvl_train.curate.output.folder import KEPT_FOLDER, REJECTED_FILE, SUMMARY_FILE, UNDECIDED_FILE
from internvl_train.curate.output.kept_rows import add_to_tar, jsonl_line
from internvl_train.curate.output.layout import KeptFormat, KeptLayout
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.row_state import RowState, pair_with_rows
from internvl_train.curate.runner.verdict_log import VerdictLog
from internvl_train.data.sources.rows.writing import to_json
from internvl_train.errors import BadSample, UserError
from internvl_train.io.atomic import atomic_file, remove_drafts, remove_folder
from internvl_train.io.cache import KEY_PATTERN

# A part's pieces are these two, and its shares of the rejected and the undecided rows under those files' names.
_KEPT_PIECE = "kept"
_CARDS_PIECE = "cards"
_COPY_BUFFER_BYTES = 4 * 2**20


def start_draft(draft_dir: Path) -> bool:
    """Make the draft's folder, or take up one that a stopped run left. Return whether that one is already whole."""
    is_whole = (draft_dir / SUMMARY_FILE).exists()
    can_be_resumed = is_whole or (draft_dir / KEPT_FOLDER).exists()
    # The drafts of other settings are of no more use, and nor is what remains of a published one.
    for folder in list(draft_dir.parent.glob(KEY_PATTERN)):
        if folder != draft_dir or not can_be_resumed:
            remove_folder(folder)
    remove_drafts(draft_dir.parent)
    if not is_whole:
        (draft_dir / KEPT_FOLDER).mkdir(parents=True, exist_ok=True)
    return is_whole


@dataclass(frozen=True)
class Draft:
    """A result that is being written. It is sent to the workers, and what it has written outlives a stop."""

    folder: Path
    verdict_log: VerdictLog
    layout: KeptLayout
    # The review page shows these rows: their names, by the key of their part.
    rows_to_show: Mapping[str, set[str]]
    # Those of test sets are here too, since a card may show the row that its sample is a copy of.
    parts_by_key: Mapping[str, Part]

    def write_part(self, part: Part) -> None:
        """Write the part's kept, rejected and undecided rows, and its cards for the review page."""
        # The cards are written last, and mark the part as done.
        cards_path = self._piece(part, _CARDS_PIECE)
        if cards_path.exists():
            return
        cards = self._write_rows(part)
        if part.key in self.layout.tar_by_part_key:
            tar_path = self.folder / self.layout.tar_by_part_key[part.key]
            tar_path.parent.mkdir(exist_ok=True)
            self._piece(part, _KEPT_PIECE).replace(tar_path)
        with atomic_file(cards_path) as file:
            file.write(json.dumps(cards).encode())

    def join_kept_rows(self, parts: Sequence[Part], rank: int, world_size: int) -> None:
        """Join the pieces of each JSONL source that falls to this rank. Tars are whole already."""
        pieces_by_source: dict[str, list[Path]] = {name: [] for name in self.layout.jsonl_by_source}
        for part in parts:
            if part.source_name in pieces_by_source and part.key in self.layout.nonempty_part_keys:
                pieces_by_source[part.source_name].append(self._piece(part, _KEPT_PIECE))
        for name in list(pieces_by_source)[rank::world_size]:
            _concatenate(pieces_by_source[name], self.folder / self.layout.jsonl_by_source[name])

    def join_flagged_rows(self, parts: Sequence[Part]) -> None:
        """Join the pieces of `rejected.jsonl` and of `undecided.jsonl`."""
        for name in (REJECTED_FILE, UNDECIDED_FILE):
            _concatenate((self._piece(part, name) for part in parts), self.folder / name)

    def read_cards(self, parts: Sequence[Part]) -> list[Card]:
        cards = []
        for part in parts:
            if part.key in self.rows_to_show:
                cards += json.loads(self._piece(part, _CARDS_PIECE).read_bytes())
        return cards

    def _piece(self, part: Part, name: str) -> Path:
        return self.folder / "pieces" / part.key / name

    def _write_rows(self, part: Part) -> list[Card]:
        """Write each row to one of the part's three pieces, and return the cards of those that the page shows."""
        rows_to_show = self.rows_to_show.get(part.key, set())
        cards = []
        with (
            atomic_file(self._piece(part, REJECTED_FILE)) as rejected_file,
            atomic_file(self._piece(part, UNDECIDED_FILE)) as undecided_file,
            self._kept_row_writer(part) as write_kept_row,
        ):
            for state, row in pair_with_rows(part, self.verdict_log.row_states(part)):
                item = None if row is None else state.item(part, row)
                if rows_to_show and state.name in rows_to_show:
                    cards.append(build_card(part, state, item, self.parts_by_key))
                if state.stopped_by:
                    action = state.verdicts[state.stopped_by].action
                    if action != "replace":
                        file = rejected_file if action == "drop" else undecided_file
                        file.write(_flagged_line(part, state, state.stopped_by, item))
                elif item is not None:
                    try:
                        write_kept_row(item, state)
                    except BadSample as error:
                        raise UserError(
                            f"{part.describe_row(state.row_index)}: cannot be written: {error}. Mend or remove it."
                        ) from None
        return cards

    @contextmanager
    def _kept_row_writer(self, part: Part) -> Iterator[Callable[[Item, RowState], object]]:
        """Yield a function that appends a row to the part's piece of kept rows, which is JSONL or a tar."""
        if part.key not in self.layout.nonempty_part_keys:
            # The part keeps no row, so it needs no file, and the function is never called.
            yield lambda item, state: None
            return
        kept_format = self.layout.format_by_source[part.source_name]
        with atomic_file(self._piece(part, _KEPT_PIECE)) as file:
            if kept_format is KeptFormat.TARS:
                with tarfile.open(fileobj=file, mode="w") as archive:
                    yield partial(add_to_tar, archive)
            else:
                yield lambda item, state: file.write(jsonl_line(item, state, kept_format))


def _flagged_line(part: Part, state: RowState, step_name: str, item: Item | None) -> bytes:
    """Return a line of `rejected.jsonl` or of `undecided.jsonl`, for a row that this step stopped."""
    verdict = state.verdicts[step_name]
    fields: dict[str, Any] = {
        "source": part.source_name,
        "file": part.file.url,
        "row": part.row_number(state.row_index),
        "id": row_id(item),
        "step": step_name,
        "reason": verdict.reason,
        "score": verdict.score,
    }
    if state.origin and item:
        # No file has this sample, so its line says what it was.
        fields |= {"made_by": state.origin.step_name, "texts": item.texts}
    return to_json(fields) + b"\n"


def _concatenate(pieces: Iterable[Path], target: Path) -> None:
    """Join files into one, unless a stopped run already has."""
    if target.exists():
        return
    with atomic_file(target) as target_file:
        for piece in pieces:
            with piece.open("rb") as piece_file:
                shutil.copyfileobj(piece_file, target_file, _COPY_BUFFER_BYTES)
