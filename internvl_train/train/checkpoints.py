"""Checkpoints: the trained tensors and Adam's moments, whole and by name, so any engine and world size reads them.

The step number is all else that a run needs: data order and randomness follow from it.
"""

import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import get_args

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from internvl_train.errors import UserError
from internvl_train.folders import atomic_folder
from internvl_train.train.engines import Engine, StateKind
from internvl_train.train.optimizer import trained_parameters
from internvl_train.train.world import World

CHECKPOINTS_KEPT = 2


def saved_steps(folder: Path) -> list[int]:
    numbers = (path.name.removeprefix("step-") for path in folder.glob("step-*"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def save_checkpoint(folder: Path, step: int, model: nn.Module, engine: Engine, world: World) -> None:
    with atomic_folder(folder / f"step-{step}") if world.is_main else nullcontext() as draft:
        for kind in get_args(StateKind):
            tensors = {}
            for name, parameter in trained_parameters(model).items():
                value = engine.read_state(parameter, kind)  # All ranks take part, as each may hold a share.
                if draft:
                    tensors[name] = value.cpu().contiguous()
            if draft:
                save_file(tensors, draft / f"{kind}.safetensors")
            world.wait_for_all()
    world.on_main(lambda: _prune(folder))


def _prune(folder: Path) -> None:
    for step in saved_steps(folder)[:-CHECKPOINTS_KEPT]:
        shutil.rmtree(folder / f"step-{step}")


def load_checkpoint(folder: Path, step: int, model: nn.Module, engine: Engine) -> None:
    """The engine must have taken a step, so that there is state to overwrite."""
    parameters = trained_parameters(model)
    for kind in get_args(StateKind):
        file = folder / f"step-{step}" / f"{kind}.safetensors"
        try:
            tensors = load_file(file)
        except (OSError, SafetensorError) as error:
            raise UserError(f"{file}: {error}. Remove {file.parent} to resume from the one before it.") from None
        if tensors.keys() != parameters.keys():
            raise UserError(f"{file}: holds other tensors than this stage trains. Remove {file.parent}.")
        for name, parameter in parameters.items():
            engine.write_state(parameter, kind, tensors[name])
    for state in engine.optimizer.state.values():
        state["step"].fill_(step)
