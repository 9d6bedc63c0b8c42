"""A stage's output folder: starting it, and deciding whether the same command may go on in it."""

import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from internvl_train.config import Config, Stage, steps_in
from internvl_train.config.recipe import TrainedParts
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.index.media_checksums import media_checksums
from internvl_train.data.plan.plan import Plan
from internvl_train.data.plan.planner import write_plan
from internvl_train.data.sources.skipped import SKIPPED
from internvl_train.errors import UserError
from internvl_train.io.atomic import atomic_file, atomic_folder, remove_drafts, remove_folder
from internvl_train.model.blueprint import Blueprint
from internvl_train.train.branching import origin_of
from internvl_train.train.checkpoints.stored import CHECKPOINTS, saved_steps
from internvl_train.train.guards.memory import heaviest_pack
from internvl_train.train.identity import PRECISION, Identity, identity_of, refuse_change, refuse_other_pictures
from internvl_train.train.logs import METRICS, NON_FINITE
from internvl_train.train.planning import chat_format, cost_of, refuse_overlong, resolve

# Covers run.json and plan/.
RUN_FORMAT = 2
_ORIGIN = "branch.checkpoint"


@dataclass(frozen=True)
class Run:
    """A stage whose folder is ready."""

    # With every default written in.
    config: Config
    identity: Identity
    # For trackers, which know a resumed run by it.
    id: str
    heaviest_pack: int

    @property
    def folder(self) -> Path:
        return self.config.output_dir

    def steps_after(self, done: int, last: int) -> Iterator[int]:
        skipped = list(map(steps_in, self.config.branch.skip_steps))
        return (step for step in range(done + 1, last + 1) if not any(step in span for span in skipped))


def is_finished(folder: Path) -> bool:
    """Also refuses a folder that is not a run's."""
    _read_record(folder)
    return (folder / "model").exists()


def open_run(stage: Stage, blueprint: Blueprint, sources: list[EntryTable], precision: str) -> Run | None:
    """None for a finished run. Starts afresh only where there is no checkpoint and no model to lose."""
    folder = stage.config.output_dir
    record, finished = _read_record(folder), is_finished(folder)
    started = finished or bool(saved_steps(folder))
    before = record.get("identity", {}) if started else {}
    weights, origin = blueprint.weights_fingerprint(), origin_of(stage.config.branch, before.get(_ORIGIN))

    if not started:
        record = {}
        _write_record(folder, record)  # Claims the folder, in case planning is interrupted.
        if (folder / "plan").exists():
            remove_folder(folder / "plan")
        with atomic_folder(folder / "plan") as draft:
            write_plan(draft, sources, stage.config, cost_of(stage.config, blueprint))
        refuse_overlong(Plan(folder / "plan"), stage.config, blueprint)
    plan = Plan(folder / "plan")
    config = resolve(stage.config, blueprint, plan)
    identity = identity_of(config, sources, weights, chat_format(blueprint).fingerprint, precision) | {_ORIGIN: origin}
    if started:
        # A finished stage is the same on any hardware.
        refuse_change(folder, before | {PRECISION: precision} if finished else before, identity)
        refuse_other_pictures(folder, record["pictures"], sources)
    if finished:
        return None

    if not started:
        pictures = {source.name: media_checksums(source.index) for source in sources}
        heaviest = heaviest_pack(plan, blueprint, TrainedParts.of(config).touches("vision"))
        record = {"id": uuid.uuid4().hex, "heaviest_pack": heaviest, "identity": identity, "pictures": pictures}
        _write_record(folder, record)
    for parent in (folder, folder / CHECKPOINTS, folder / "plan"):
        remove_drafts(parent)
    if not stage.config_file or (folder / "config.yaml").resolve() != stage.config_file.resolve():
        with atomic_file(folder / "config.yaml") as file:
            yaml.safe_dump(config.model_dump(mode="json"), file, sort_keys=False, allow_unicode=True, encoding="utf-8")
    return Run(config, identity, record["id"], record["heaviest_pack"])


def _read_record(folder: Path) -> dict[str, Any]:
    file = folder / "run.json"
    if not file.exists():
        for name in ("model", "adapter", CHECKPOINTS, "plan", "config.yaml", METRICS, SKIPPED, NON_FINITE):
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


def _write_record(folder: Path, record: dict[str, Any]) -> None:
    with atomic_file(folder / "run.json") as file:
        file.write(json.dumps({"format": RUN_FORMAT, **record}, indent=2).encode())
