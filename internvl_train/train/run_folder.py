"""A stage's output folder: starting it, and deciding whether the same command may go on in it."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from internvl_train.config import Config, Stage
from internvl_train.data.fitted import FittedSource
from internvl_train.data.pictures import picture_checksums
from internvl_train.data.plan import Plan
from internvl_train.data.planner import write_plan
from internvl_train.data.skipped import SKIPPED
from internvl_train.errors import UserError
from internvl_train.folders import atomic_file, atomic_folder, remove_drafts
from internvl_train.model.blueprint import Blueprint
from internvl_train.train.checkpoints import saved_steps
from internvl_train.train.logs import METRICS, start_logs
from internvl_train.train.planning import chat_format, resolve

# Covers run.json, plan/ and checkpoints/.
RUN_FORMAT = 1


@dataclass(frozen=True)
class Run:
    """A stage whose folder is ready."""

    # With every default written in.
    config: Config
    steps_done: int
    finished: bool
    sources: list[FittedSource]

    @property
    def folder(self) -> Path:
        return self.config.output_dir


def open_run(stage: Stage, blueprint: Blueprint, sources: list[FittedSource]) -> Run:
    """Starts afresh only where there is no checkpoint and no model to lose."""
    folder = stage.config.output_dir
    record = _read_record(folder)
    weights = blueprint.weights_fingerprint()
    steps_done = max(saved_steps(folder / "checkpoints"), default=0)
    finished = (folder / "model").exists()

    if not (steps_done or finished):
        _write_record(folder, {})  # Claims the folder, in case planning is interrupted.
        shutil.rmtree(folder / "plan", ignore_errors=True)
        with atomic_folder(folder / "plan") as draft:
            write_plan(draft, sources, stage.config)
    config = resolve(stage.config, blueprint, Plan(folder / "plan"))
    identity = _identity(config, sources, weights, chat_format(blueprint).fingerprint)
    if steps_done or finished:
        _refuse_change(folder, record.get("identity", {}), identity)
        _refuse_other_pictures(folder, record.get("pictures", {}), sources)
    else:
        pictures = {source.name: picture_checksums(source.index) for source in sources}
        _write_record(folder, {"identity": identity, "pictures": pictures})

    if not finished:
        remove_drafts(folder)
        remove_drafts(folder / "checkpoints")
        start_logs(folder, steps_done, (skip for source in sources for skip in source.skipped()))
        if (folder / "config.yaml").resolve() != stage.config_file.resolve():
            text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
            (folder / "config.yaml").write_text(text, encoding="utf-8")
    return Run(config, steps_done, finished, sources)


def _read_record(folder: Path) -> dict[str, Any]:
    file = folder / "run.json"
    if not file.exists():
        for name in ("model", "checkpoints", "plan", "config.yaml", METRICS, SKIPPED):
            if (folder / name).exists():
                raise UserError(f"{folder / name}: not from a run, which would overwrite it. Set another output_dir.")
        return {}
    record: dict[str, Any] = json.loads(file.read_bytes())
    if record.get("format") != RUN_FORMAT:
        raise UserError(
            f"{file}: has format {record.get('format')}, and this version reads {RUN_FORMAT}. "
            "Upgrade internvl-train, or set another output_dir."
        )
    return record


def _write_record(folder: Path, record: dict[str, Any]) -> None:
    with atomic_file(folder / "run.json") as file:
        file.write(json.dumps({"format": RUN_FORMAT, **record}, indent=2).encode())


def _identity(config: Config, sources: list[FittedSource], weights: str, chat: str) -> dict[str, Any]:
    """All that decides the result. Data and models count by content, so that a run survives a move."""
    settings = {
        "model": config.model.model_dump(include={"tile_size", "system_prompt"}),
        "data": config.data.model_dump(include={"max_tiles", "pack_tokens", "pack_tiles", "balance"}),
        "train": config.train.model_dump(exclude={"save_steps"}),
    }
    for source in sources:
        entry = config.data.sources[source.name].model_dump(exclude={"annotation", "root", "category"})
        entry |= dict(zip(("min_frames", "max_frames", "frame_timestamps"), source.framing, strict=True))
        entry["curriculum"] = [
            [phase.start, config.data.weight_of(source.name, phase)] for phase in config.data.curriculum
        ]
        settings[f"data.sources.{source.name}"] = entry | {"content": source.index.fingerprint}
    identity = {f"{section}.{key}": value for section, values in settings.items() for key, value in values.items()}
    return identity | {"seed": config.seed, "the model's weights": weights, "the chat format": chat[:16]}


def _refuse_change(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    changes = [
        f"\n  {key}: was {before.get(key)!r:.60}, is {now.get(key)!r:.60}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]
    if changes:
        raise UserError(
            f"{folder}: holds a run with other settings:{''.join(changes[:10])}\n"
            "Restore them to go on with that run. For a new one, set another output_dir or remove the folder."
        )


def _refuse_other_pictures(folder: Path, before: dict[str, dict[str, int]], sources: list[FittedSource]) -> None:
    """A file that is gone is left to the loader, which skips its row as it would have without the stop."""
    for source in sources:
        known = before.get(source.name, {})
        for row, checksum in picture_checksums(source.index, map(int, known)).items():
            if checksum != known[row]:
                file, own_row = source.index.locate(int(row))
                raise UserError(
                    f"{folder}: holds a run on other data: the image or video of {file}, row {own_row}, has changed. "
                    f"Restore it, or check data.sources.{source.name}.root. For a new run, set another output_dir."
                )
