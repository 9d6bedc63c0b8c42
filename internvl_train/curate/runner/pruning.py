"""Removes from `.work/` what a finished curation did not use: the work on other rows, and under other settings."""

from collections.abc import Sequence
from pathlib import Path

from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.verdict_log import VerdictLog
from internvl_train.curate.runner.verdict_store import store_path
from internvl_train.io.atomic import remove_drafts, remove_folder
from internvl_train.io.cache import KEY_PATTERN

_START_MARKER = "started"


def mark_start(work_dir: Path) -> None:
    """Note the time by the folder's own clock. A folder of work that is built or reused gets a later one."""
    work_dir.mkdir(parents=True, exist_ok=True)
    (work_dir / _START_MARKER).touch()


def prune_work(work_dir: Path, parts: Sequence[Part], verdict_log: VerdictLog) -> None:
    """Keep the work on these parts under the log's steps. A model's verdicts on them stay under any settings."""
    started = (work_dir / _START_MARKER).stat().st_mtime_ns
    part_by_folder = {part.folder: part for part in parts}
    for folder in list(work_dir.glob(f"parts/??/{KEY_PATTERN}")):
        part = part_by_folder.get(folder)
        if part is None:
            remove_folder(folder)
            continue
        used_stores = {store_path(part, group) for group in verdict_log.groups}
        for store in set(folder.glob(f"{KEY_PATTERN}.json")) - used_stores:
            store.unlink()
        remove_drafts(folder)
    for pattern in (f"parts/??/{KEY_PATTERN}/{KEY_PATTERN}", f"suspects/{KEY_PATTERN}", f"tests/{KEY_PATTERN}"):
        for folder in list(work_dir.glob(pattern)):
            if folder.stat().st_mtime_ns < started:
                remove_folder(folder)
    for parent in [*work_dir.glob("parts/??"), work_dir / "suspects", work_dir / "tests"]:
        remove_drafts(parent)
