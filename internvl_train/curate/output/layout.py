"""Decides which files each source's kept rows go into, and what the new meta file says of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from internvl_train.config import Source
from internvl_train.config.meta import PATHS_FROM_META
from internvl_train.curate.output.counts import VerdictCounts
from internvl_train.curate.output.folder import KEPT_FOLDER
from internvl_train.curate.runner.parts import Part
from internvl_train.data.webdataset_writer import shard_name, shard_pattern, unique_file_stems
from internvl_train.io.urls import is_remote


class KeptFormat(Enum):
    """How one source's kept rows are written."""

    JSONL = auto()
    # The source's files lie in several folders, each the root of its rows' paths, so no single root would do.
    JSONL_WITH_WHOLE_PATHS = auto()
    TARS = auto()


@dataclass(frozen=True)
class KeptLayout:
    """Where the kept rows go. Paths are relative to the output folder."""

    format_by_source: dict[str, KeptFormat]
    # A JSONL source becomes one file.
    jsonl_by_source: dict[str, str]
    # In any other source, each part becomes one tar.
    tar_by_part_key: dict[str, str]
    # Only these parts keep any row. The others get no file, and nor does a source that keeps none.
    nonempty_part_keys: set[str]
    # This is the content of the new meta file.
    meta: dict[str, dict[str, Any]]


def lay_out_kept_rows(sources: Mapping[str, Source], parts: Sequence[Part], counts: VerdictCounts) -> KeptLayout:
    kept_by_part_key = counts.kept_by_part_key
    parts_by_source: dict[str, list[Part]] = {}
    for part in parts:
        parts_by_source.setdefault(part.source_name, []).append(part)
    stem_by_source = unique_file_stems(list(parts_by_source))
    format_by_source = {
        name: KeptFormat.TARS if name in counts.sources_with_new_images else _choose_format(source_parts)
        for name, source_parts in parts_by_source.items()
    }
    nonempty_part_keys = {part.key for part in parts if kept_by_part_key[part.key]}

    jsonl_by_source = {}
    tar_by_part_key = {}
    meta = {}
    for name, source_parts in parts_by_source.items():
        nonempty_parts = [part for part in source_parts if part.key in nonempty_part_keys]
        if not nonempty_parts:
            continue
        base_path = f"{KEPT_FOLDER}/{stem_by_source[name]}"
        if format_by_source[name] is KeptFormat.TARS:
            for number, part in enumerate(nonempty_parts):
                tar_by_part_key[part.key] = f"{base_path}/{shard_name(number)}"
            location = {"annotation": f"{base_path}/{shard_pattern(len(nonempty_parts))}"}
        else:
            jsonl_by_source[name] = f"{base_path}.jsonl"
            location = {"annotation": jsonl_by_source[name], "root": _jsonl_root(source_parts, format_by_source[name])}
        kept_rows = sum(kept_by_part_key[part.key] for part in nonempty_parts)
        meta[name] = {**location, PATHS_FROM_META: True, **_source_settings(sources[name], kept_rows)}
    return KeptLayout(format_by_source, jsonl_by_source, tar_by_part_key, nonempty_part_keys, meta)


def _choose_format(source_parts: Sequence[Part]) -> KeptFormat:
    for part in source_parts:
        if part.container_kind == "tar" or (part.container_kind in ("parquet", "arrow") and part.holds_media):
            return KeptFormat.TARS
    roots = {part.root for part in source_parts if part.names_files}
    if len(roots) <= 1:
        return KeptFormat.JSONL
    # A row cannot name a remote file by its whole URL, so such files are copied into tars.
    if any(is_remote(root) for root in roots):
        return KeptFormat.TARS
    return KeptFormat.JSONL_WITH_WHOLE_PATHS


def _jsonl_root(source_parts: Sequence[Part], kept_format: KeptFormat) -> str:
    """Return the root that the kept rows' paths start at, or "." if they need none."""
    if kept_format is KeptFormat.JSONL_WITH_WHOLE_PATHS:
        return "."
    return next((part.root for part in source_parts if part.names_files), ".")


def _source_settings(source: Source, kept_rows: int) -> dict[str, Any]:
    """Return the settings that the source had, other than where its files are and how its fields were read."""
    # InternVL's own trainer wants these three in any case.
    required = {"length": kept_rows, "data_augment": False, "repeat_time": 1}
    return required | source.model_dump(exclude={*Source.FILE_SETTINGS, *Source.ROW_SETTINGS}, exclude_defaults=True)
