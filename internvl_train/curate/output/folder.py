"""The output folder: what is in it, and how a new result replaces the last one."""

import json
import os
import re
from pathlib import Path
from typing import Any

from internvl_train.config.documents import read_mapping
from internvl_train.curate.settings import Curation
from internvl_train.errors import UserError
from internvl_train.io.atomic import atomic_file, flush_to_disk, remove_drafts, remove_folder
from internvl_train.io.owned_files import OwnedFiles, files_under, not_ours_error
from internvl_train.io.storage import find_files
from internvl_train.io.urls import is_remote
from internvl_train.safe_text import quoted

OUTPUT_FORMAT = 1

WORK_FOLDER = ".work"
KEPT_FOLDER = "kept"
REJECTED_FILE = "rejected.jsonl"
UNDECIDED_FILE = "undecided.jsonl"
REVIEW_PAGE = "review.html"
META_FILE = "meta.json"
SUMMARY_FILE = "curation.json"

# A result is published in this order. The meta file comes after the data, so that nothing trains on half a result,
# and the summary comes last, to say that all is there.
_RESULT_FILES = (REJECTED_FILE, UNDECIDED_FILE, REVIEW_PAGE, META_FILE, SUMMARY_FILE)
_RESULT_NAMES = (KEPT_FOLDER, *_RESULT_FILES)
_LISTED_NAMES = tuple(name for name in _RESULT_NAMES if name != SUMMARY_FILE)
# A file that is younger than its summary by more than this has been edited.
_NANOSECONDS_TO_COPY_A_RESULT = 60 * 10**9


def claim_output_dir(output_dir: Path, curation: Curation) -> None:
    """Mark the folder as a curation's, unless a result would replace anything in it but an earlier result."""
    _refuse_if_inputs_are_at_risk(output_dir, curation)
    summary_path = output_dir / SUMMARY_FILE
    if summary_path.exists():
        stored_format = read_mapping(summary_path).get("format")
        if stored_format != OUTPUT_FORMAT:
            raise UserError(
                f"{summary_path}: has format {quoted(stored_format, 20)}, not {OUTPUT_FORMAT}. "
                "Upgrade, or name another output_dir."
            )
        return
    for name in _RESULT_NAMES:
        if (output_dir / name).exists():
            raise UserError(
                f"output_dir: {output_dir / name} is not an earlier result, and would be replaced. Name another folder."
            )
    _mark_as_unfinished(output_dir)


def refuse_foreign_files(output_dir: Path, read_whole: bool) -> None:
    """Refuse to replace a result that someone has edited or added to. Its summary is ours by its format."""
    owned_files = OwnedFiles(output_dir)
    if not owned_files.has_list:
        owned_files.add(output_dir, _files_of_unlisted_result(output_dir))
    owned_files.refuse_foreign(_LISTED_NAMES, read_whole)


def _files_of_unlisted_result(output_dir: Path) -> list[Path]:
    """Return the files that the summary vouches for, in a result whose list is lost, or from before there was one."""
    summary_path = output_dir / SUMMARY_FILE
    summary = read_mapping(summary_path)
    if "kept_bytes" not in summary:
        return []
    kept_folder = output_dir / KEPT_FOLDER
    kept_files = [*kept_folder.glob("*.jsonl"), *kept_folder.glob(f"*/{'[0-9]' * 6}.tar")]
    if sum(file.stat().st_size for file in kept_files) > summary["kept_bytes"]:
        raise not_ours_error(kept_folder)
    latest_ns = summary_path.stat().st_mtime_ns + _NANOSECONDS_TO_COPY_A_RESULT
    files = [*files_under(output_dir, _RESULT_FILES), *kept_files]
    return [file for file in files if file.stat().st_mtime_ns <= latest_ns]


def holds_result(output_dir: Path, result_key: str) -> bool:
    """Return whether the folder already holds the whole result that has this key."""
    summary = read_mapping(output_dir / SUMMARY_FILE)
    if not all((output_dir / name).exists() for name in _RESULT_NAMES):
        return False
    return summary.get("kept_bytes") == kept_bytes(output_dir) and summary["key"] == result_key


def publish(draft_dir: Path, output_dir: Path) -> None:
    """Move a finished draft into the output folder. This can be repeated after a stop, while it has its summary."""
    refuse_foreign_files(output_dir, read_whole=True)
    OwnedFiles(output_dir).add(draft_dir, files_under(draft_dir, _LISTED_NAMES))
    _mark_as_unfinished(output_dir)
    # A draft without its kept rows has already moved them, so those in the output folder are the new ones.
    if (draft_dir / KEPT_FOLDER).exists():
        (output_dir / META_FILE).unlink(missing_ok=True)
        if (output_dir / KEPT_FOLDER).exists():
            remove_folder(output_dir / KEPT_FOLDER)
    for name in _RESULT_NAMES:
        if (draft_dir / name).exists():
            (draft_dir / name).replace(output_dir / name)
    flush_to_disk(output_dir)
    remove_drafts(output_dir, KEPT_FOLDER)


def kept_bytes(folder: Path) -> int:
    """Return the size of the kept rows' files, without hidden ones. It tells a rerun whether some have gone."""
    return sum(path.stat().st_size for path in (folder / KEPT_FOLDER).rglob("[!.]*") if path.is_file())


def write_json(path: Path, document: Any) -> None:
    with atomic_file(path) as file:
        file.write(json.dumps(document, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")


def _mark_as_unfinished(output_dir: Path) -> None:
    """Write a summary that holds only the format. It says that the folder is a curation's, and has no whole result."""
    write_json(output_dir / SUMMARY_FILE, {"format": OUTPUT_FORMAT})


def _refuse_if_inputs_are_at_risk(output_dir: Path, curation: Curation) -> None:
    """Refuse a folder in which the result would replace an input, or would itself become one."""
    replaced_paths = [(output_dir / name).resolve() for name in (*_RESULT_NAMES, WORK_FOLDER)]
    input_descriptions = dict.fromkeys(curation.input_files, "which the config reads")
    for sources in (curation.sources, *curation.test_sets.values()):
        for name, source in sources.items():
            local_patterns = [pattern for pattern in source.annotation if not is_remote(pattern)]
            for path in find_files(local_patterns, f"source `{name}`"):
                input_descriptions[Path(path)] = f"of source `{name}`"
            if source.root:
                input_descriptions[Path(source.root)] = f"of source `{name}`"
            if any(_would_match_result(pattern, output_dir) for pattern in local_patterns):
                raise UserError(f"output_dir: source `{name}` would then include the result. Name a folder outside it.")
    for input_path, description in input_descriptions.items():
        resolved_path = input_path.resolve()
        if any(resolved_path.is_relative_to(replaced_path) for replaced_path in replaced_paths):
            raise UserError(f"output_dir: the result would replace {input_path}, {description}. Name another folder.")


def _would_match_result(pattern: str, output_dir: Path) -> bool:
    """Return whether a source's glob pattern would find a file of the result, which need not exist yet."""
    if "*" not in pattern:
        return False
    regex = re.escape(os.path.normpath(pattern))
    regex = regex.replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
    typical_names = (*_RESULT_FILES, f"{KEPT_FOLDER}/name.jsonl", f"{KEPT_FOLDER}/name/000000.tar")
    return any(re.fullmatch(regex, os.path.normpath(output_dir / name)) for name in typical_names)
