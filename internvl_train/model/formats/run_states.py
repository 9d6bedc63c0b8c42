"""This module finds the weights that a user means by the folder of a run or of a stage."""

import sys
from functools import cache
from pathlib import Path

from internvl_train.config.documents import read_mapping
from internvl_train.distributed.ranks import launched_rank
from internvl_train.errors import UserError
from internvl_train.io.paths import local_path
from internvl_train.io.progress import print_line
from internvl_train.model.formats.checkpoints import BEST, checkpoint_path, saved_steps
from internvl_train.wording import some_of

_RUN_FILE = "run.json"


def find_state(name: str) -> str:
    """Return the folder of the model, adapter or checkpoint that the name stands for. Any other name is kept.

    A stage stands for its result, or else its newest checkpoint. A run stands for its last stage that has either.
    """
    path = local_path(name)
    if path.name == BEST and not path.exists() and (stage := _last_stage(path.parent)):
        found = stage / BEST
        if not found.exists():
            raise UserError(
                f"{name}: the run has no best checkpoint: it has not validated (data.validation), or that was deleted. "
                f"Name {path.parent} for its newest weights."
            )
    elif stage := _last_stage(path):
        found = _newest_state(stage)
    else:
        return name
    _announce_once(f"{name}: using {found}")
    return str(found)


@cache
def _announce_once(line: str) -> None:
    if launched_rank() == 0:
        print_line(line, sys.stderr)


def stage_of(name: str) -> Path | None:
    """Return the folder of the stage that has saved this model, adapter or checkpoint, if it still lies in one."""
    parents = local_path(find_state(name)).resolve().parents[:2]
    return next((folder for folder in parents if (folder / _RUN_FILE).is_file()), None)


def stage_folders(folder: Path) -> list[Path]:
    """Return the folder itself if it is a stage's, or else the stages in it."""
    if (folder / _RUN_FILE).is_file():
        return [folder]
    return sorted(file.parent for file in folder.glob(f"*/{_RUN_FILE}"))


def _newest_state(stage: Path) -> Path:
    states = _states_of(stage)
    if not states:
        raise UserError(
            f"{stage}: has no model, adapter or checkpoint. If it is training, wait for the first (train.save_steps)."
        )
    return states[0]


def _states_of(stage: Path) -> list[Path]:
    """Return the stage's saved states, the newest first."""
    results = [stage / name for name in ("model", "adapter") if (stage / name).is_dir()]
    return results + [checkpoint_path(stage, step) for step in reversed(saved_steps(stage))]


def _last_stage(folder: Path) -> Path | None:
    """Return the stage that has saved something and that no other has gone on from, or None for no run's folder."""
    stages = [] if (folder / "config.json").exists() else stage_folders(folder)
    with_states = [stage for stage in stages if _states_of(stage)]
    if len(with_states) <= 1:
        return next(iter(with_states or stages), None)
    continued = {_name_of_previous_stage(stage) for stage in with_states}
    last_stages = [stage for stage in with_states if stage.name not in continued]
    if len(last_stages) != 1:
        raise UserError(
            f"{folder}: holds several runs or last stages. Name one of {some_of(list(map(str, with_states)))}."
        )
    return last_stages[0]


def _name_of_previous_stage(stage: Path) -> str:
    config_file = stage / "config.yaml"
    model = (read_mapping(config_file).get("model") if config_file.is_file() else None) or {}
    return Path(model.get("path") or model.get("vision") or "").parent.name
