"""Finds a table's header among its first rows, and makes a row of each line of cells below it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

from internvl_train.data.sources.containers.converted import ConvertedRow
from internvl_train.data.sources.rows.attachments import looks_like_media
from internvl_train.data.sources.rows.fields import name_of
from internvl_train.errors import DamagedFile
from internvl_train.wording import counted

# Titles and remarks may stand above the header, which must be within so many rows.
ROWS_TO_SEARCH = 50

# A cell is text, or in a workbook an object that says why it has none.
Cells = Sequence[Any]


class TableSettings(NamedTuple):
    """These are the settings of a source that decide how its tables are read."""

    # A header is recognised by these names: ours, and those in the source's `columns`.
    column_names: tuple[str, ...] = ()
    sheet: str | None = None
    encoding: str | None = None
    # Without this, a folder's images need neither captions nor classes.
    needs_answers: bool = True


class Header(NamedTuple):
    """A header is a row that names the columns. Of two candidates, the one that compares greater is likelier."""

    known_names: int
    filled_cells: int
    # This counts from 0.
    position: int


def is_blank(cell: Any) -> bool:
    return isinstance(cell, str) and not cell.strip()


def find_header(first_rows: Sequence[Cells], settings: TableSettings) -> Header:
    """Return the first row with the most names that we know. If none has any, return the first of the widest."""
    candidates = [Header(0, 0, 0)]
    for position, cells in enumerate(first_rows):
        texts = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
        known_names = {name_of(text) for text in texts}.intersection(settings.column_names)
        candidates.append(Header(len(known_names), len(texts), position))
    # A title such as "Labels" has one cell, and a header has at least a question or an image, and an answer.
    return max(
        candidates, key=lambda row: (row.filled_cells > 1, row.known_names, row.filled_cells * (not row.known_names))
    )


def table_rows(lines: Iterable[Cells], settings: TableSettings, notes: list[str]) -> Iterator[ConvertedRow]:
    """Yield an item for each line of cells, so that rows are numbered as a spreadsheet numbers them."""
    lines = iter(lines)
    first_rows = list(islice(lines, ROWS_TO_SEARCH))
    header = find_header(first_rows, settings)
    if not header.filled_cells:
        return
    titles = [cells for cells in first_rows[: header.position] if not all(map(is_blank, cells))]
    if titles:
        notes.append(f"its header is row {header.position + 1}, which leaves out {counted(len(titles), 'row')} above")
    header_cells = first_rows[header.position]
    keys = _column_keys(header_cells)
    yield from [None] * (header.position + 1)

    for cells in chain(first_rows[header.position + 1 :], lines):
        if cells == header_cells or all(map(is_blank, cells)):  # Files that were joined repeat their header.
            yield None
        elif len(cells) > len(keys) and not all(map(is_blank, cells[len(keys) :])):
            yield f"it has {len(cells)} cells for {len(keys)} columns; quote a text that holds the separator"
        else:
            pairs = zip_longest(keys, cells[: len(keys)], fillvalue="")
            yield {key: "" if is_blank(cell) else cell for key, cell in pairs}


def _column_keys(header_cells: Cells) -> list[str]:
    keys = [str(cell).strip() or f"column {number}" for number, cell in enumerate(header_cells, 1)]
    seen = set()
    for key in keys:
        if looks_like_media(key):
            raise DamagedFile("it has no header. Add a first row that names the columns, such as image,question,answer")
        if name_of(key) in seen:
            raise DamagedFile(f"two of its columns are called `{key:.60}`. Rename one")
        seen.add(name_of(key))
    return keys
