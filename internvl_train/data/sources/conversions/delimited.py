"""Reads CSV and TSV. Every cell stays the text that it is: `007`, `1.50` and `NA` are not converted."""

import csv
import json
from collections.abc import Iterator
from io import StringIO, TextIOWrapper
from itertools import islice
from typing import TextIO

from internvl_train.data.sources.containers.converted import ConvertedRow
from internvl_train.data.sources.containers.record import MAX_JSON_BYTES
from internvl_train.data.sources.conversions.tables import ROWS_TO_SEARCH, TableSettings, find_header, table_rows
from internvl_train.errors import DamagedFile
from internvl_train.io.storage import open_file

# Where the decimal mark is a comma, spreadsheets write semicolons.
_DELIMITERS = ",\t;|"
_CHARACTERS_TO_SEARCH = 2**16

# A cell may hold an image in base64. The limit can only be set for the whole process.
csv.field_size_limit(MAX_JSON_BYTES)


def convert(url: str, settings: TableSettings, notes: list[str]) -> Iterator[ConvertedRow]:
    with open_file(url) as binary_file:
        # This tells UTF-8, UTF-16 and UTF-32 apart. Between code pages, one could only guess.
        encoding = settings.encoding or json.detect_encoding(binary_file.read(4))
        file = TextIOWrapper(binary_file, encoding)
        try:
            yield from table_rows(_lines_of_cells(file, settings), settings, notes)
        except UnicodeError as error:
            raise DamagedFile(
                f"it is not in {encoding.removesuffix('-sig').upper()} ({getattr(error, 'reason', error)}). Save it as "
                '"CSV UTF-8", or set the source\'s `encoding`, such as cp1252 or gb18030'
            ) from None


def _lines_of_cells(file: TextIO, settings: TableSettings) -> Iterator[list[str]]:
    file.seek(0)
    start = file.read(_CHARACTERS_TO_SEARCH)
    first_rows = {
        delimiter: list(islice(csv.reader(StringIO(start), delimiter=delimiter), ROWS_TO_SEARCH))
        for delimiter in _DELIMITERS
    }
    headers = {delimiter: find_header(rows, settings) for delimiter, rows in first_rows.items()}
    delimiter = max(_DELIMITERS, key=lambda choice: (headers[choice].known_names, headers[choice].filled_cells))
    header_cells = first_rows[delimiter][headers[delimiter].position] if start else []
    # Someone who types `image, question` means no space in the cells either.
    has_spaces = all(cell.startswith(" ") for cell in header_cells[1:])
    quoting = csv.QUOTE_NONE if delimiter == "\t" and _has_bare_quotes(file, len(header_cells)) else csv.QUOTE_MINIMAL

    file.seek(0)
    reader = csv.reader(file, delimiter=delimiter, quoting=quoting, skipinitialspace=has_spaces, strict=True)  # type: ignore[arg-type]
    rows_read = 0
    try:
        for cells in reader:
            rows_read += 1
            yield cells
    except csv.Error as error:
        raise DamagedFile(
            f"row {rows_read + 1:,} has a quote that is not closed where its cell ends ({error}). Put such a cell in "
            'quotes, and write each quote within it as ""'
        ) from None


def _has_bare_quotes(file: TextIO, columns: int) -> bool:
    """Tell a TSV file that was written by joining texts with tabs, and in which a quote is only a character."""
    file.seek(0)
    try:
        for _ in csv.reader(file, delimiter="\t", strict=True):
            pass
    except csv.Error:
        file.seek(0)
        return all(line.count("\t") == columns - 1 for line in file if line.strip())
    return False
