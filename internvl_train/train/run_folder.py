"""This opens a stage's output folder: it plans a new run, or decides whether the same command may go on in it."""

import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from internvl_train.config import Config, Stage, parse_step_range
from internvl_train.config.recipe import TrainedParts
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.index.media_checksums import media_checksums
from internvl_train.data.plan.plan import Plan
from internvl_train.data.sources.skipped import SKIPPED_FILE
from internvl_train.errors import UserError
from internvl_train.io.atomic import atomic_file, remove_drafts
from internvl_train.io.cache import CACHE_VERSION
from internvl_train.model.blueprint import Blueprint
from internvl_train.train.branching import origin_fingerprint
from internvl_train.train.checkpoints.disk_format import CHECKPOINTS, saved_steps
from internvl_train.train.guards.memory_trial import heaviest_pack
from internvl_train.train.identity import PRECISION_KEY, Identity, identity_of, refuse_change, refuse_changed_media
from internvl_train.train.log_files import METRICS, NON_FINITE
from internvl_train.train.planning import chat_format, flop_cost_of, refuse_overlong, replace_plan, resolve_config
from internvl_train.train.reread_rows import refuse_if_rows_read_differently

# This version covers run.json and plan/.
RUN_FORMAT = 2
_ORIGIN_KEY = "branch.checkpoint"
_WRITTEN_BY_A_RUN = ("model", "adapter", CHECKPOINTS, "plan", "config.yaml", METRICS, SKIPPED_FILE, NON_FINITE)


@dataclass(frozen=True)
class Run:
    """A run is a stage whose folder is ready, with its plan written."""

    # It has every default written in.
    config: Config
    identity: Identity
    # Trackers know a resumed run by it.
    id: str
    # This is the number in the plan of the pack that the memory trial imitates.
    heaviest_pack: int

    @property
    def folder(self) -> Path:
        return self.config.output_dir

    def steps_after(self, steps_done: int, last_step: int) -> Iterator[int]:
        """Yield the steps that are left to run, without those of `branch.skip_steps`."""
        skipped_spans = [parse_step_range(span) for span in self.config.branch.skip_steps]
        for step in range(steps_done + 1, last_step + 1):
            if not any(step in span for span in skipped_spans):
                yield step


def is_finished(folder: Path) -> bool:
    """Return whether the run in this folder has saved its model. Refuse a folder that is not a run's."""
    _read_run_json(folder)
    return (folder / "model").exists()


def open_run(stage: Stage, blueprint: Blueprint, sources: list[EntryTable], precision: str) -> Run | None:
    """Make the stage's folder ready and return its run, or None if that is finished. Only rank 0 calls this.

    The run starts afresh only where there is no checkpoint and no model to lose. Otherwise it must be the same run.
    """
    folder = stage.config.output_dir
    record = _read_run_json(folder)
    finished = is_finished(folder)
    has_progress = finished or bool(saved_steps(folder))
    stored_identity = record.get("identity", {}) if has_progress else {}
    weights_fingerprint = blueprint.weights_fingerprint()
    origin = origin_fingerprint(stage.config.branch, stored_identity.get(_ORIGIN_KEY))

    if not has_progress:
        _write_run_json(folder, {})  # This claims the folder, in case planning is interrupted.
        replace_plan(folder / "plan", sources, stage.config, flop_cost_of(stage.config, blueprint))
        refuse_overlong(Plan(folder / "plan"), stage.config, blueprint)
    plan = Plan(folder / "plan")
    config = resolve_config(stage.config, blueprint, plan)
    identity = identity_of(config, sources, weights_fingerprint, chat_format(blueprint).fingerprint, precision)
    identity[_ORIGIN_KEY] = origin

    if has_progress:
        if finished:  # A finished stage is the same on any hardware.
            stored_identity[PRECISION_KEY] = precision
        refuse_change(folder, stored_identity, identity)
        refuse_changed_media(folder, record["pictures"], sources)
        if finished:
            return None
        if record.get("cache_version") != CACHE_VERSION:
            refuse_if_rows_read_differently(stage, plan, sources)
    else:
        record = {
            "id": uuid.uuid4().hex,
            "heaviest_pack": heaviest_pack(plan, blueprint, TrainedParts.of(config).touches("vision")),
            "identity": identity,
            # A release that reads rows differently has another one.
            "cache_version": CACHE_VERSION,
            "pictures": {source.name: media_checksums(source.index) for source in sources},
        }
        _write_run_json(folder, record)

    for parent in (folder, folder / CHECKPOINTS, folder / "plan"):
        remove_drafts(parent)
    _write_config_yaml(config, stage.config_file)
    return Run(config, identity, record["id"], record["heaviest_pack"])


def _write_config_yaml(config: Config, users_file: Path | None) -> None:
    """Write the resolved config into the run's folder, unless that would overwrite the user's own file."""
    path = config.output_dir / "config.yaml"
    if users_file and path.resolve() == users_file.resolve():
        return
    with atomic_file(path) as file:
        yaml.safe_dump(config.model_dump(mode="json"), file, sort_keys=False, allow_unicode=True, encoding="utf-8")


def _read_run_json(folder: Path) -> dict[str, Any]:
    """Return the run's record, which is empty for a new folder. Refuse a folder with files that a run would replace."""
    file = folder / "run.json"
    if not file.exists():
        for name in _WRITTEN_BY_A_RUN:
            if (folder / name).exists():
                raise UserError(f"{folder / name}: not from a run, which would overwrite it. Set another output_dir.")
        return {}
    try:
        record: dict[str, Any] = json.loads(file.read_bytes())
    except ValueError:
        raise UserError(
            f"{file}: damaged. Restore it from a copy, or go on in another output_dir with branch.checkpoint."
        ) from None
    if record.get("format") != RUN_FORMAT:
        raise UserError(
            f"{file}: has format {record.get('format')}, and this version reads format {RUN_FORMAT}. "
            "Upgrade internvl-train, or set another output_dir."
        )
    return record


def _write_run_json(folder: Path, record: dict[str, Any]) -> None:
    with atomic_file(folder / "run.json") as file:
        file.write(json.dumps({"format": RUN_FORMAT, **record}, indent=2).encode())
