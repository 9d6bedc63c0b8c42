"""The output folder: what is in it, and how a new result takes the place of the last one."""

import json
import os
import re
from pathlib import Path
from typing import Any

from internvl_train.config.documents import read_mapping
from internvl_train.curate.settings import Curation
from internvl_train.errors import UserError
from internvl_train.io.atomic import atomic_file, flush_to_disk, remove_drafts, remove_folder
from internvl_train.io.storage import find_files
from internvl_train.io.urls import is_remote

FORMAT = 1
WORK, KEPT = ".work", "kept"
META, SUMMARY, REVIEW_PAGE = "meta.json", "curation.json", "review.html"
REJECTED, UNDECIDED = "rejected.jsonl", "undecided.jsonl"
# The meta file comes after the data, so that nothing trains on half a result. The summary says that all is there.
RESULTS = (KEPT, REJECTED, UNDECIDED, REVIEW_PAGE, META, SUMMARY)


def claim(output: Path, curation: Curation) -> None:
    """Refuses a folder in which a result would replace an input, or anything else that is not an earlier result."""
    replaced = [(output / name).resolve() for name in (*RESULTS, WORK)]
    inputs = dict.fromkeys(curation.files, "which the config reads")
    for sources in (curation.sources, *curation.test_sets.values()):
        for name, source in sources.items():
            local = [pattern for pattern in source.annotation if not is_remote(pattern)]
            files = [*find_files(local, f"source `{name}`"), source.root or "/"]
            inputs |= dict.fromkeys(map(Path, files), f"of source `{name}`")
            if any(_would_match(pattern, output) for pattern in local):
                raise UserError(f"output_dir: source `{name}` would then include the result. Name a folder outside it.")
    for path, whose in inputs.items():
        if any(map(path.resolve().is_relative_to, replaced)):
            raise UserError(f"output_dir: the result would replace {path}, {whose}. Name another folder.")
    if (output / SUMMARY).exists():
        if (found := read_mapping(output / SUMMARY).get("format")) != FORMAT:
            raise UserError(
                f"{output / SUMMARY}: has format {found!r:.20}, not {FORMAT}. Upgrade, or name another output_dir."
            )
        return
    for name in RESULTS:
        if (output / name).exists():
            raise UserError(
                f"output_dir: {output / name} is not an earlier result, and would be replaced. Name another folder."
            )
    write_json(output / SUMMARY, {"format": FORMAT})


def _would_match(pattern: str, output: Path) -> bool:
    regex = re.escape(os.path.normpath(pattern)).replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
    names = (*RESULTS[1:], f"{KEPT}/name.jsonl", f"{KEPT}/name/000000.tar")
    return "*" in pattern and any(re.fullmatch(regex, os.path.normpath(output / name)) for name in names)


def write_json(path: Path, document: Any) -> None:
    with atomic_file(path) as file:
        file.write(json.dumps(document, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")


def kept_bytes(output: Path) -> int:
    return sum(path.stat().st_size for path in (output / KEPT).rglob("[!.]*") if path.is_file())


def holds_result(output: Path, key: str) -> bool:
    summary = read_mapping(output / SUMMARY)
    is_whole = all((output / name).exists() for name in RESULTS) and summary.get("kept_bytes") == kept_bytes(output)
    return is_whole and summary["key"] == key


def publish(draft: Path, output: Path) -> None:
    """Can be done again after a stop, as long as the draft has its summary."""
    write_json(output / SUMMARY, {"format": FORMAT})
    if (draft / KEPT).exists():
        (output / META).unlink(missing_ok=True)
        if (output / KEPT).exists():
            remove_folder(output / KEPT)
    for name in RESULTS:
        if (draft / name).exists():
            (draft / name).replace(output / name)
    flush_to_disk(output)
    remove_drafts(output, KEPT)
