"""Writes kept samples as rows again, each with its history.

A row stays in the shape that it came in wherever that shape can hold it. Otherwise it takes the *standard* shape, the
one that `to_row` writes, which can hold any sample.
"""

import codecs
import json
import re
import tarfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from internvl_train.config import Source
from internvl_train.curate.item import Item
from internvl_train.curate.output.history import json_with_history
from internvl_train.curate.output.layout import KeptFormat
from internvl_train.curate.runner.row_state import RowState
from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.sources.containers import Row
from internvl_train.data.sources.rows import parse_row
from internvl_train.data.sources.rows.attachments import (
    BASE64_STARTS,
    IMAGE_KEYS,
    LOCATION_KEYS,
    VIDEO_KEYS,
    Attachments,
    looks_like_media,
)
from internvl_train.data.sources.rows.fields import Fields, RowFields, with_set_aside
from internvl_train.data.sources.rows.formats import SYSTEM_NAMES
from internvl_train.data.sources.rows.tally import FieldTally
from internvl_train.data.sources.rows.writing import to_json, to_json_string, to_row
from internvl_train.data.sources.sample import Sample
from internvl_train.data.webdataset_writer import add_members, tar_members_of
from internvl_train.errors import BadSample
from internvl_train.io.urls import relative

# Rows that leave their root are checked under this one, so that a path which still needs it does not pass for right.
_NO_ROOT = "/no root"
_LEFT_OUT = "left out, as a step has changed the row's image"


def jsonl_line(item: Item, state: RowState, kept_format: KeptFormat) -> bytes:
    """Return a kept sample as one line of a JSONL file."""
    keeps_root = kept_format is KeptFormat.JSONL
    needs_new_paths = not keeps_root and item.has_media
    is_unchanged = not state.changes and not needs_new_paths and not _needs_row_settings(item)
    fields = item.fields if is_unchanged else _rebuild_for_jsonl(item, keeps_root)
    return json_with_history(fields, item, state) + b"\n"


def add_to_tar(archive: tarfile.TarFile, item: Item, state: RowState) -> None:
    """Append a kept sample to a tar, with any other members that it had in its source."""
    members = dict(item.stored_row.members)
    sample_key = _sample_key(item)
    name_by_suffix = {_suffix_of(name, sample_key).lower(): name for name in members}
    fields = {}
    if "json" in name_by_suffix:
        json_member = members.pop(name_by_suffix["json"])
        fields = json.loads(json_member.removeprefix(codecs.BOM_UTF8))
    is_from_tar = bool(item.stored_row.members)
    holds_its_files = is_from_tar and all(file.name in members for file in item.sample.files)
    if state.changes or not holds_its_files or _needs_row_settings(item):
        rebuilt = _rebuild_for_tar(item, sample_key, members, caption_member=name_by_suffix.get("txt"))
        fields = rebuilt.fields
        members = dict(rebuilt.members)
    # The JSON comes first, so that its repeated name separates two neighbouring samples that have the same key.
    members = {f"{sample_key}.json": json_with_history(fields, item, state), **members}
    if state.origin:  # Other readers of tars refuse a name that comes twice.
        own_key = sample_key + re.sub(r"[^\w-]", "_", state.origin.lineage)
        members = {f"{own_key}.{_suffix_of(name, sample_key)}": content for name, content in members.items()}
    add_members(archive, members)


def _needs_row_settings(item: Item) -> bool:
    """Return whether the row reads right only under settings, such as `columns`, that the new meta file leaves out."""
    return any(getattr(item.part.source, setting) for setting in Source.ROW_SETTINGS)


def _rebuild_for_jsonl(item: Item, keeps_root: bool) -> Any:
    """Return the row's fields with the sample's current texts, and with whole paths unless it keeps its root."""

    def name_file(file: MediaFile) -> str:
        if file.content is not None:
            return to_json_string(file.content)
        return relative(item.part.root, file.name) if keeps_root else file.name

    def name_video(video: Video) -> str | list[str]:
        if isinstance(video.source, tuple):
            return [name_file(frame) for frame in video.source]
        return name_file(video.source)

    standard_row = Row(to_row(item.sample, name_file, name_video))
    if keeps_root:
        return _fields_in_best_shape(item, standard_row, new_names={}, root=item.part.root)
    whole_paths = {file: file.name for file in item.sample.files if file.content is None}
    return _fields_in_best_shape(item, standard_row, new_names=whole_paths, root=_NO_ROOT)


def _rebuild_for_tar(item: Item, sample_key: str, members: Mapping[str, bytes], caption_member: str | None) -> Row:
    """Return the row with the sample's current texts, and all its images and videos as members.

    `members` are those that the row had in its source, except for its JSON.
    """
    content_by_suffix = tar_members_of(item.sample)
    standard_fields = json.loads(content_by_suffix.pop("json"))
    media_members = {f"{sample_key}.{suffix}": content for suffix, content in content_by_suffix.items()}
    # What the original sample was read from must go, since a picture that is left beside a row may become its image.
    used_names = {caption_member, *(file.name for file in replace(item, changes=None).sample.files)}
    other_members = {name: content for name, content in members.items() if name not in used_names}
    if "images" in (item.changes or {}):
        # A second copy of the image would still show what the step has taken out.
        copies = [name for name, content in other_members.items() if _is_picture_data(content, name)]
        other_members = {name: content for name, content in other_members.items() if name not in copies}
        standard_fields = with_set_aside(_without_picture_data(standard_fields), dict.fromkeys(copies, _LEFT_OUT))
    standard_row = Row(standard_fields, other_members | media_members)

    suffixes = [_suffix_of(file.name, sample_key) for file in _read_back(item, standard_row, _NO_ROOT).files]
    new_names = dict(zip(item.sample.files, suffixes, strict=False))
    fields = _fields_in_best_shape(item, standard_row, new_names, root=_NO_ROOT)
    return Row(fields, standard_row.members)


def _is_picture_data(value: Any, name: str = "") -> bool:
    if isinstance(value, str):
        return value.startswith(BASE64_STARTS)
    return isinstance(value, bytes) and (looks_like_media(value) or looks_like_media(name))


def _without_picture_data(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_picture_data(element) for key, element in value.items()}
    if isinstance(value, list):
        return list(map(_without_picture_data, value))
    return _LEFT_OUT if _is_picture_data(value) else value


def _sample_key(item: Item) -> str:
    """Return what the names of a sample's members start with: as in its source's tar, or else its row number."""
    first_member = next(iter(item.stored_row.members), None)
    if first_member is None:
        return f"{item.row:09}"
    folder, slash, file_name = first_member.rpartition("/")
    return folder + slash + file_name.partition(".")[0]


def _suffix_of(member_name: str, sample_key: str) -> str:
    return member_name[len(f"{sample_key}.") :]


def _fields_in_best_shape(item: Item, standard_row: Row, new_names: Mapping[MediaFile, str], root: str) -> Any:
    """Return the original fields with only their texts and their files' names changed.

    If those would not read back as the same sample as `standard_row` does, return its fields instead.
    """
    changes = item.changes or {}
    if item.is_made or _needs_row_settings(item) or not changes.keys() <= {"texts", "fields"}:
        return standard_row.fields
    with suppress(BadSample):
        fields = _with_renamed_files(item, new_names)
        if "texts" in changes:
            _replace_texts(fields, changes["texts"])
        edited_row = standard_row._replace(fields=fields)
        if _read_back(item, edited_row, root) == _read_back(item, standard_row, root):
            return fields
    return standard_row.fields


def _with_renamed_files(item: Item, new_names: Mapping[MediaFile, str]) -> dict[str, Any]:
    """Return a copy of the row's fields, in which its images and videos have their new names."""
    attachments = Attachments(
        RowFields(item.fields, item.part.source, FieldTally()), item.stored_row.members, item.part.root
    )

    def renamed(value: Any) -> Any:
        if not value:
            return value
        if isinstance(value, list):
            return [renamed(element) for element in value]
        if isinstance(value, dict):
            for key in LOCATION_KEYS:
                if value.get(key):
                    return value | {key: renamed(value[key])}
            return value
        return new_names.get(attachments.image(value), value)

    media_keys = IMAGE_KEYS + VIDEO_KEYS
    return {key: renamed(value) if key in media_keys else value for key, value in item.fields.items()}


def _replace_texts(fields: dict[str, Any], texts: Sequence[str]) -> None:
    """Put new texts into the row's list of turns, if it has one. The turns keep their other keys."""
    turns_key = "conversations" if fields.get("conversations") else "messages"
    turns = fields.get(turns_key)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return
    # A system prompt in a field is the sample's first turn, and is not in the list.
    listed_texts = texts[1:] if Fields(fields).first_name(SYSTEM_NAMES) else texts
    new_turns = []
    for turn, text in zip(turns, listed_texts, strict=False):
        text_key = "value" if turn.get("from") else "content"
        new_turns.append(turn | {text_key: text})
    fields[turns_key] = new_turns


def _read_back(item: Item, row: Row, root: str) -> Sample:
    """Return the sample that training would read from the row, once that has been through JSON."""
    written_fields = json.loads(to_json(row.fields))
    source = item.part.source
    written_source = source.model_copy(update={name: Source.model_fields[name].default for name in Source.ROW_SETTINGS})
    return parse_row(row._replace(fields=written_fields), written_source, root, item.part.answers)
