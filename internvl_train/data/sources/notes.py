"""Tells the user what was not used of a source, and refuses settings that no row bears out."""

from collections.abc import Iterable

from internvl_train.config import Source
from internvl_train.data.sources.files import SourceFile
from internvl_train.data.sources.rows.tally import FieldTally
from internvl_train.errors import UserError
from internvl_train.safe_text import escaped_line
from internvl_train.wording import some_of

_FIELDS_TO_NAME = 30
_FILE_NOTES_TO_SHOW = 10


def file_notes(files: Iterable[SourceFile]) -> list[str]:
    """Return what was left out in finding these files, and in converting them."""
    notes: dict[str, None] = {}
    for file in files:
        notes |= dict.fromkeys(file.folder_notes)
        notes |= dict.fromkeys(f"{file.url}: {note}" for note in file.layout().notes)
    shown = list(notes)[:_FILE_NOTES_TO_SHOW]
    return shown + ([f"there are {len(notes) - len(shown):,} more such notes"] if len(notes) > len(shown) else [])


def field_notes(source: Source, tally: FieldTally) -> list[str]:
    """Return what the rows have shown that their author may not expect."""
    notes = []
    if tally.unknown:
        notes.append(f"these fields are not used: {some_of(sorted(tally.unknown), _FIELDS_TO_NAME)}")
    if source.prompt is not None and FieldTally.NEEDED_PROMPT not in tally.findings:
        notes.append(
            "`prompt` is not used, as every row has a question; to replace those, put their key in `ignore_fields`"
        )
    return notes + sorted(tally.notes)


def for_source(name: str, notes: Iterable[str]) -> list[str]:
    """Return the notes as sentences that name their source."""
    return [escaped_line(f"Source `{name}`: {note}.") for note in notes]


def refuse_missing_columns(name: str, source: Source, tally: FieldTally) -> None:
    """Refuse a key in `columns` that no row has. A misspelt one would lose a part of every row."""
    for field, keys in source.columns.items():
        for key in keys:
            if FieldTally.column_found(key) not in tally.findings:
                others = f" They have {some_of(sorted(tally.unknown), _FIELDS_TO_NAME)}." if tally.unknown else ""
                raise UserError(f"source `{name}`: no row has `{key}`. Correct `columns.{field}`.{others}")
