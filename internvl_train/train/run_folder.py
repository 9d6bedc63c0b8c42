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
from internvl_train.data.plan.plan import Plan
from internvl_train.data.plan.stretches import stretch_folders
from internvl_train.data.sources.skipped import SKIPPED_FILE
from internvl_train.errors import UserError
from internvl_train.io.atomic import atomic_file, draft_folder, remove_drafts
from internvl_train.io.cache import CACHE_VERSION
from internvl_train.io.owned_files import OwnedFiles, files_under
from internvl_train.io.progress import print_line
from internvl_train.io.seals import SEAL_SUFFIX, is_folder_intact
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.formats.checkpoints import CHECKPOINTS, RECORD_FILE, saved_steps
from internvl_train.model.lora import ADAPTER_FILES
from internvl_train.train.branching import origin_fingerprint
from internvl_train.train.guards.memory_trial import heaviest_pack
from internvl_train.train.identity import (
    PRECISION_KEY,
    TEACHER_KEY,
    Identity,
    identity_of,
    refuse_change,
    without_unread_data,
)
from internvl_train.train.log_files import METRICS, NON_FINITE
from internvl_train.train.planning import flop_cost_of, refuse_overlong, replace_plan, resolve_config
from internvl_train.train.reread_rows import refuse_if_rows_read_differently
from internvl_train.train.run_media import refuse_changed_media, refuse_changed_media_of_format_2, store_media_checksums

# This version covers run.json and plan/.
RUN_FORMAT = 3
# Such a run becomes format 3 when it resumes. It has checksums of only a few images, and no list of its own files.
_FORMAT_WITHOUT_LIST_OF_FILES = 2
_CONFIG_FILE = "config.yaml"
_IF_DAMAGED = "Restore it from a copy, or go on in another output_dir with branch.checkpoint."
_ORIGIN_KEY = "branch.checkpoint"
_WRITTEN_BY_A_RUN = ("model", "adapter", CHECKPOINTS, "plan", _CONFIG_FILE, METRICS, SKIPPED_FILE, NON_FINITE)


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


def is_finished(config: Config) -> bool:
    """Return whether the stage has saved its result. Refuse a folder that is not a run's."""
    _read_run_json(config.output_dir)
    model = config.output_dir / "model"
    if model.exists() and not (model / "config.json").exists():
        raise _not_from_a_run(model)
    return model.exists() or (config.result_folder / RECORD_FILE).exists()


def started_identity(config: Config) -> Identity:
    """Return the identity of the run in the stage's folder, if it has trained anything, and else nothing."""
    folder = config.output_dir
    if not (saved_steps(folder) or config.result_folder.exists()):
        return {}
    identity: Identity = _read_run_json(folder).get("identity", {})
    return identity


def check_finished_run(stage: Stage, blueprint: Blueprint, sources: list[EntryTable]) -> None:
    """Refuse a finished run that had other settings. Its data is compared only as far as `sources` has it."""
    folder = stage.config.output_dir
    record = _read_run_json(folder)
    plan = Plan(folder / "plan")
    stored_identity = record["identity"]
    # A finished stage is the same on any hardware.
    _, identity = _identify(stage, blueprint, plan, sources, stored_identity[PRECISION_KEY], stored_identity)
    refuse_change(folder, without_unread_data(stored_identity, identity), identity)
    _refuse_changed_media(folder, record, plan, sources)


def open_run(stage: Stage, blueprint: Blueprint, sources: list[EntryTable], precision: str) -> Run:
    """Make an unfinished stage's folder ready, and return its run. Only rank 0 calls this.

    The run starts afresh only where there is no checkpoint to lose. Otherwise it must be the same run.
    """
    folder = stage.config.output_dir
    record = _read_run_json(folder)
    owned_files = OwnedFiles(folder)
    if record.get("format") == _FORMAT_WITHOUT_LIST_OF_FILES and not owned_files.has_list:
        names = [_CONFIG_FILE, *(f"adapter/{name}" for name in ADAPTER_FILES)]
        owned_files.add(folder, files_under(folder, names))
    if stage.config.train.lora_ranks:  # This should not wait for the stage's end.
        owned_files.refuse_foreign(["adapter"])

    if saved_steps(folder):
        plan_folders = [folder / "plan", *stretch_folders(folder / "plan").values()]
        for plan_folder in plan_folders:
            _refuse_damaged_plan(plan_folder)
        plan = Plan(folder / "plan")
        config, identity = _identify(stage, blueprint, plan, sources, precision, record["identity"])
        refuse_change(folder, record["identity"], identity)
        _refuse_changed_media(folder, record, plan, sources)
        if record.get("cache_version") != CACHE_VERSION:
            for plan_folder in plan_folders:
                refuse_if_rows_read_differently(stage, Plan(plan_folder), sources)
    else:
        if (folder / "adapter" / RECORD_FILE).exists():
            raise UserError(
                f"{folder}: has a finished adapter/, and no checkpoint. For a merged model, `export` the adapter. "
                "To train it again, set another output_dir."
            )
        origin_fingerprint(stage.config.branch, recorded=None)  # A wrong origin should leave nothing behind.
        if not record:
            _write_run_json(folder, {})  # This claims the folder, in case planning is interrupted.
        replace_plan(folder / "plan", sources, stage.config, flop_cost_of(stage.config, blueprint))
        plan = Plan(folder / "plan")
        refuse_overlong(plan, stage.config, blueprint)
        config, identity = _identify(stage, blueprint, plan, sources, precision, stored_identity={})
        record = {
            "id": uuid.uuid4().hex,
            "heaviest_pack": heaviest_pack(plan, blueprint, TrainedParts.of(config).touches("vision")),
            "identity": identity,
            # A release that reads rows differently has another one.
            "cache_version": CACHE_VERSION,
        }
    store_media_checksums(folder, plan, sources)
    if record.get("format") != RUN_FORMAT:
        record.pop("pictures", None)
        _write_run_json(folder, record)

    for parent in (folder, folder / CHECKPOINTS, folder / "plan"):
        remove_drafts(parent)
    _write_config_yaml(config, stage.config_file, owned_files)
    return Run(config, identity, record["id"], record["heaviest_pack"])


def _identify(
    stage: Stage, blueprint: Blueprint, plan: Plan, sources: list[EntryTable], precision: str, stored_identity: Identity
) -> tuple[Config, Identity]:
    """Return the stage's config with every default written in, and its identity."""
    config = resolve_config(stage.config, blueprint, plan)
    chat_fingerprint = blueprint.chat_format.fingerprint
    identity = identity_of(config, sources, blueprint.weights_fingerprint(), chat_fingerprint, precision)
    identity[TEACHER_KEY] = blueprint.teacher_fingerprint()
    identity[_ORIGIN_KEY] = origin_fingerprint(stage.config.branch, stored_identity.get(_ORIGIN_KEY))
    return config, identity


def _refuse_changed_media(folder: Path, record: dict[str, Any], plan: Plan, sources: list[EntryTable]) -> None:
    refuse_changed_media_of_format_2(folder, record.get("pictures", {}), sources)
    refuse_changed_media(folder, plan, sources)


def _refuse_damaged_plan(folder: Path) -> None:
    if (folder / SEAL_SUFFIX).exists() and not is_folder_intact(folder):  # Format 2 has no seal.
        raise UserError(f"{folder}: damaged. {_IF_DAMAGED}")


def _write_config_yaml(config: Config, users_file: Path | None, owned_files: OwnedFiles) -> None:
    """Write the resolved config into the run's folder, unless the file there is the user's own."""
    folder = config.output_dir
    path = folder / _CONFIG_FILE
    if users_file and path.resolve() == users_file.resolve():
        return
    if owned_files.first_foreign([_CONFIG_FILE]):
        print_line(f"{path} is not as this run wrote it, and stays as it is.")
        return
    with draft_folder(path) as draft:
        text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        with atomic_file(draft / _CONFIG_FILE) as file:
            file.write(text.encode())
        owned_files.add(draft, [draft / _CONFIG_FILE])
        (draft / _CONFIG_FILE).replace(path)


def _not_from_a_run(path: Path) -> UserError:
    return UserError(f"{path}: not from a run, which would overwrite it. Move it away, or set another output_dir.")


def _read_run_json(folder: Path) -> dict[str, Any]:
    """Return the run's record, which is empty for a new folder. Refuse a folder with files that a run would replace."""
    file = folder / "run.json"
    record: dict[str, Any] = {}
    try:
        record = json.loads(file.read_bytes())
        stored_format = record["format"]
    except FileNotFoundError:
        stored_format = RUN_FORMAT
    except (ValueError, RecursionError, TypeError, KeyError):
        raise UserError(f"{file}: damaged. {_IF_DAMAGED}") from None
    if stored_format not in (_FORMAT_WITHOUT_LIST_OF_FILES, RUN_FORMAT):
        raise UserError(
            f"{file}: has format {stored_format}, and this version reads up to format {RUN_FORMAT}. "
            "Upgrade internvl-train, or set another output_dir."
        )
    if "id" not in record:
        # A run that has only claimed the folder has written nothing but its plan.
        for name in _WRITTEN_BY_A_RUN:
            if (folder / name).exists() and not (record and name == "plan"):
                raise _not_from_a_run(folder / name)
    return record


def _write_run_json(folder: Path, record: dict[str, Any]) -> None:
    with atomic_file(folder / "run.json") as file:
        file.write(json.dumps(record | {"format": RUN_FORMAT}, indent=2).encode())
