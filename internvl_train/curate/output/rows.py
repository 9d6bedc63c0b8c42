"""Kept samples as rows again: as they came wherever that can be, and with their history."""

import codecs
import json
import tarfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any

from internvl_train.curate.item import Item
from internvl_train.curate.runner.ledger import Entry
from internvl_train.curate.runner.parts import Part
from internvl_train.data.sources.containers import Row
from internvl_train.data.sources.rows import parse_row
from internvl_train.data.sources.rows.attachments import IMAGE_KEYS, VIDEO_KEYS, Attachments
from internvl_train.data.sources.rows.writing import as_text, to_json, to_row
from internvl_train.data.sources.sample import File, Sample, Video
from internvl_train.data.sources.scanning import ParsedRow
from internvl_train.data.webdataset_writer import add_members, members_of
from internvl_train.errors import BadSample
from internvl_train.io.urls import is_remote, relative

HISTORY = "curation"
# For rows that leave their root, so that a path which still needs it does not pass for right.
_NO_ROOT = "/no root"


class Form(Enum):
    """How one source is written."""

    JSONL = auto()
    # Its files lie in several folders, each the root of its own rows' paths.
    JSONL_WITH_WHOLE_PATHS = auto()
    TARS = auto()


def form_of(parts: Sequence[Part]) -> Form:
    roots = {part.root for part in parts if part.names_files}
    if any(part.kind == "tar" or (part.kind == "parquet" and part.holds_media) for part in parts):
        return Form.TARS
    return Form.JSONL if len(roots) <= 1 else Form.TARS if any(map(is_remote, roots)) else Form.JSONL_WITH_WHOLE_PATHS


def json_line(item: Item, entry: Entry, form: Form) -> bytes:
    def name(file: File) -> str:
        if file.content is not None:
            return as_text(file.content)
        return relative(item.part.root, file.name) if form is Form.JSONL else file.name

    row = item.fields
    if entry.texts or (form is not Form.JSONL and item.has_media):
        standard = Row(to_row(item.sample, row, name, partial(_video_names, name)))
        names = {file: name(file) for file in item.sample.files if file.content is None and form is not Form.JSONL}
        row = _in_own_shape(item, standard, names, item.part.root if form is Form.JSONL else _NO_ROOT)
    return to_json(row | _history(item, entry)) + b"\n"


def add_to_tar(archive: tarfile.TarFile, item: Item, entry: Entry) -> None:
    members = dict(item.stored.members)
    folder, slash, name = next(iter(members), f"{item.row:09}").rpartition("/")
    key = folder + slash + name.partition(".")[0]
    by_suffix = {name[len(key) + 1 :].lower(): name for name in members}
    row = json.loads(members.pop(by_suffix["json"]).removeprefix(codecs.BOM_UTF8)) if "json" in by_suffix else {}
    if entry.texts or not item.stored.members or any(file.name not in members for file in item.sample.files):
        files = members_of(ParsedRow(item.row, item.fields, item.sample))
        fields, media = json.loads(files.pop("json")), {f"{key}.{suffix}": own for suffix, own in files.items()}
        # A picture that is left beside a row may become its image.
        read = {by_suffix.get("txt"), *(file.name for file in Item(item.part, item.place, item.stored).sample.files)}
        standard = Row(fields, {name: own for name, own in members.items() if name not in read} | media)
        names = [file.name[len(key) + 1 :] for file in _parsed(item, standard).files]
        row, members = (
            _in_own_shape(item, standard, dict(zip(item.sample.files, names, strict=False))),
            dict(standard.members),
        )
    # The JSON is first, so that a repeated name parts two neighbours that have one key.
    add_members(archive, {f"{key}.json": to_json(row | _history(item, entry)), **members})


def _in_own_shape(item: Item, standard: Row, names: Mapping[File, str], root: str = _NO_ROOT) -> Any:
    """The row with only its texts and its files' names changed, if that reads as the `standard` one does."""
    attachments = Attachments(item.stored, item.part.root)

    def renamed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(renamed, value))
        if isinstance(value, dict):
            key = next(filter(value.get, ("bytes", "path", "url")), None)
            return value | {key: renamed(value[key])} if key else value
        return value and names.get(attachments.image(value), value)

    with suppress(BadSample):
        row = {key: renamed(value) if key in IMAGE_KEYS + VIDEO_KEYS else value for key, value in item.fields.items()}
        key = "conversations" if row.get("conversations") else "messages"
        if item.new_texts and isinstance(turns := row.get(key), list) and all(isinstance(one, dict) for one in turns):
            pairs = zip(turns, item.new_texts[bool(row.get("system")) :], strict=False)
            row[key] = [turn | {"value" if turn.get("from") else "content": text} for turn, text in pairs]
        if _parsed(item, standard._replace(fields=row), root) == _parsed(item, standard, root):
            return row
    return standard.fields


def _parsed(item: Item, row: Row, root: str = _NO_ROOT) -> Sample:
    return parse_row(row._replace(fields=json.loads(to_json(row.fields))), item.part.source, root)


def _video_names(name: Callable[[File], str], video: Video) -> Any:
    return list(map(name, video.source)) if isinstance(video.source, tuple) else name(video.source)


def _history(item: Item, entry: Entry) -> dict[str, Any]:
    earlier = item.fields.get(HISTORY) or []
    events = list(earlier) if isinstance(earlier, list) else [{"step": "read", "before": earlier}]
    texts = Item(item.part, item.place, item.stored).texts if entry.texts else None
    for step, verdict in entry.verdicts.items():
        if verdict.action == "skip":
            continue
        event: dict[str, Any] = {"step": step}
        events.append(event)
        if verdict.score is not None:
            event["score"] = verdict.score
        if verdict.reason:
            event["note"] = verdict.reason
        if verdict.texts:
            event["before"], texts = texts, verdict.texts
    return {HISTORY: events}
