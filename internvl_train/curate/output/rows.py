"""Kept samples as rows again: as they came wherever that can be, and with their history."""

import codecs
import json
import tarfile
from collections.abc import Sequence
from enum import Enum, auto
from io import BytesIO
from typing import Any

from internvl_train.curate.item import Item
from internvl_train.curate.ledger import Entry
from internvl_train.curate.parts import Part
from internvl_train.data.reading import Read
from internvl_train.data.rows import parse_row
from internvl_train.data.rows.writing import as_text, to_json, to_row
from internvl_train.data.sample import File, Video
from internvl_train.data.sharding import members_of
from internvl_train.urls import is_remote, relative

HISTORY = "curation"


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

    def name_video(video: Video) -> Any:
        return list(map(name, video.source)) if isinstance(video.source, tuple) else name(video.source)

    row = item.fields
    if entry.texts and form is Form.JSONL and _is_plain_chat(item):
        turns = zip(row["conversations"], entry.texts, strict=False)
        row = row | {"conversations": [turn | {"value": text} for turn, text in turns]}
    elif entry.texts or (form is not Form.JSONL and item.has_media):
        row = to_row(item.sample, row, name, name_video)
    return to_json(row | _history(item, entry)) + b"\n"


def _is_plain_chat(item: Item) -> bool:
    """InternVL's own shape, which then stays readable for upstream."""
    turns = item.fields.get("conversations")
    if not isinstance(turns, list) or item.fields.get("system") or item.sample.videos:
        return False
    # The row's list of images stays as it is, so no turn that has one may go.
    whole = parse_row(item.stored, item.part.source, item.part.root, needs_answer=False)
    is_plain = all(turn.get("from") and isinstance(turn.get("value"), str) for turn in turns)
    return is_plain and whole.media == item.sample.media


def add_to_tar(archive: tarfile.TarFile, item: Item, entry: Entry) -> None:
    own, fields = dict(item.stored.members), item.fields | _history(item, entry)
    if own and all(file.name in own for file in item.sample.files):
        folder, slash, name = next(iter(own)).rpartition("/")
        key = folder + slash + name.partition(".")[0]
        suffixes = {name[len(key) + 1 :].lower(): name for name in own}
        stored = json.loads(own.pop(suffixes["json"]).removeprefix(codecs.BOM_UTF8)) if "json" in suffixes else {}
        if entry.texts:
            own.pop(suffixes.get("txt", ""), None)
            fields = to_row(item.sample, fields, lambda file: file.name, _member_names)
        else:
            fields = stored | {HISTORY: fields[HISTORY]}
        members = {f"{key}.json": to_json(fields), **own}
    else:
        files = members_of(Read(item.part.file.url, item.row, fields, item.sample))
        members = {f"{item.row:09}.{suffix}": files[suffix] for suffix in ("json", *files)}
    # The JSON is first, so that a repeated name parts two neighbours that have one key.
    for name, content in members.items():
        header = tarfile.TarInfo(name)
        header.size = len(content)
        archive.addfile(header, BytesIO(content))


def _member_names(video: Video) -> Any:
    return [file.name for file in video.source] if isinstance(video.source, tuple) else video.source.name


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
