"""Reads one sheet of an xlsx workbook. Each cell becomes the text that the spreadsheet shows."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

from openpyxl import load_workbook
from openpyxl.styles.numbers import BUILTIN_FORMATS_MAX_SIZE
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.datetime import from_excel
from openpyxl.utils.escape import unescape

from internvl_train.data.sources.containers.converted import ConvertedRow
from internvl_train.data.sources.containers.record import MIB
from internvl_train.data.sources.conversions.cell_formats import shown_text
from internvl_train.data.sources.conversions.tables import ROWS_TO_SEARCH, TableSettings, find_header, table_rows
from internvl_train.data.sources.rows.attachments import looks_like_media
from internvl_train.data.sources.rows.values import UNREADABLE_CELL
from internvl_train.errors import DamagedFile
from internvl_train.io.storage import open_file

MAX_UNPACKED_BYTES = 4096 * MIB
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell ref=["']([A-Z]+\d+:[A-Z]+\d+)["']""")
_LONGEST_MERGE_TAG = 64
# A workbook gives only the number of a built-in format. These dates are shown in each computer's own way.
_LOCAL_DATE_FORMATS = (14, 27, 28, 29, 30, 31, 36, 50, 51, 54, 57, 58)
_FORMATS_BY_NUMBER = dict.fromkeys(_LOCAL_DATE_FORMATS, "yyyy-mm-dd") | {
    22: "yyyy-mm-dd hh:mm",
    # openpyxl's text for the accounting format lacks its semicolons.
    44: '"$"#,##0.00;"$"(#,##0.00);"$"-',
}


def convert(url: str, settings: TableSettings, notes: list[str]) -> Iterator[ConvertedRow]:
    with open_file(url) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # It warns of what it would lose in saving the file.
        try:
            members = ZipFile(file).infolist()
            if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
                raise DamagedFile(f"it unpacks to over {MAX_UNPACKED_BYTES // MIB:,} MiB. Save it as CSV")
            with closing(load_workbook(file, read_only=True, data_only=True, keep_links=False)) as workbook:
                sheet = _choose_sheet(workbook, settings, notes)
                if any(member.filename.startswith("xl/media/") for member in members):
                    _refuse_pasted_pictures(sheet, notes)
                yield from table_rows(_with_merged_cells_filled(sheet), settings, notes)
        except (BadZipFile, KeyError, ParseError, ValueError, IndexError, EOFError) as error:
            raise DamagedFile(
                f"it is damaged, has a password or is no xlsx workbook ({error}). Save it again, as xlsx or CSV"
            ) from None


def _choose_sheet(workbook: Any, settings: TableSettings, notes: list[str]) -> Any:
    """Return the sheet that the source names, or else the first visible one whose header we know best."""
    if settings.sheet is not None:
        if settings.sheet not in workbook.sheetnames:
            raise DamagedFile(f"it has no sheet `{settings.sheet}`. Set `sheet` to one of {workbook.sheetnames}")
        return workbook[settings.sheet]
    headers = {sheet: find_header(_first_rows(sheet), settings) for sheet in workbook.worksheets}

    def rank(sheet: Any) -> tuple[bool, int, bool]:
        return sheet.sheet_state == "visible", min(2, headers[sheet].known_names), headers[sheet].filled_cells > 1

    chosen = max(headers, key=rank)
    others = [sheet.title for sheet, header in headers.items() if header.filled_cells and sheet is not chosen]
    if others:
        notes.append(f"the sheet `{chosen.title}` is read, and not {', '.join(others)}; `sheet` names another")
    return chosen


def _refuse_pasted_pictures(sheet: Any, notes: list[str]) -> None:
    """Refuse a workbook with pictures in it, unless its cells name files. Its rows would train as plain text."""
    if not any(looks_like_media(cell) for cells in _first_rows(sheet) for cell in cells):
        raise DamagedFile("pictures in a workbook are not read. Save them as files and name those, or remove them")
    notes.append("the pictures in the workbook itself are not read")


def _first_rows(sheet: Any) -> list[list[Any]]:
    with closing(_lines_of_cells(sheet)) as lines:
        return list(islice(lines, ROWS_TO_SEARCH))


def _lines_of_cells(sheet: Any) -> Any:
    sheet.reset_dimensions()  # Some programs state too small a size, and the rest would be left out.
    return ([_text_of(cell) for cell in cells] for cells in sheet.iter_rows())


def _text_of(cell: Any) -> str | dict[str, str]:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return {UNREADABLE_CELL: value}
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    format_number = cell.style_array.numFmtId
    number_format = _FORMATS_BY_NUMBER.get(format_number, cell.number_format)
    if format_number in _LOCAL_DATE_FORMATS and isinstance(value, int | float):
        value = from_excel(value, cell.parent.parent.epoch)
    # openpyxl calls a built-in format that it does not know "General".
    is_known = number_format != "General" or format_number == 0 or format_number >= BUILTIN_FORMATS_MAX_SIZE
    text = shown_text(value, number_format) if is_known else None
    return {UNREADABLE_CELL: f"{value}, in a format that is not read"} if text is None else text


def _with_merged_cells_filled(sheet: Any) -> Iterator[list[Any]]:
    """Yield the lines of cells. A cell that is merged with those below it, as a scan's name may be, counts in each."""
    merges_by_first_row = _merged_ranges(sheet)
    # This has the text of each merged cell that is still open, and its last row, by its column.
    open_merges: dict[int, tuple[Any, int]] = {}
    for row, cells in enumerate(_lines_of_cells(sheet), 1):
        for column, (text, last_row) in open_merges.items():
            if row <= last_row:
                cells += [""] * (column + 1 - len(cells))
                cells[column] = text
        for column, last_row in merges_by_first_row.get(row, []):
            open_merges[column] = (cells[column] if column < len(cells) else "", last_row)
        yield cells


def _merged_ranges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Return each merged cell's column, from 0, and its last row, by its first row.

    openpyxl lists them only if it holds the whole sheet in memory, so they are sought in the sheet's XML.
    """
    ranges: set[bytes] = set()
    with sheet._get_source() as xml:
        text = b""
        while block := xml.read(MIB):
            text = text[-_LONGEST_MERGE_TAG:] + block
            if b"mergeCell" in text:
                ranges.update(_MERGED_RANGE.findall(text))
    merges_by_first_row: dict[int, list[tuple[int, int]]] = {}
    for cell_range in ranges:
        column, first_row, _, last_row = range_boundaries(cell_range.decode())
        merges_by_first_row.setdefault(first_row, []).append((column - 1, last_row))
    return merges_by_first_row
