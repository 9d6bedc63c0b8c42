"""Copies the metrics to TensorBoard and W&B, through accelerate's trackers."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from internvl_train.config import Config, Stage
from internvl_train.errors import UserError
from internvl_train.extras import require_extra

Track = Callable[[dict[str, Any]], None]


def prepare_trackers(stages: Sequence[Stage]) -> None:
    """Before the ranks meet, and before hours of indexing."""
    names = {name for stage in stages for name in stage.config.train.trackers}
    for name in sorted(names):
        require_extra(name, "train.trackers")
    if names:
        from accelerate import PartialState
        from accelerate.utils import clear_environment

        # The trackers need this state. If it saw the launcher's variables, it would set up ranks and threads itself.
        with clear_environment():
            PartialState(cpu=True)


@contextmanager
def tracking(config: Config, run_id: str, title: str, steps_done: int) -> Iterator[Track]:
    """For rank 0. A resumed run continues its curves."""
    trackers = []
    with ExitStack() as stack:
        for name in dict.fromkeys(config.train.trackers):
            trackers.append(_start(name, config, run_id, title, steps_done))
            stack.callback(trackers[-1].finish)

        def track(line: dict[str, Any]) -> None:
            values = {key: value for key, value in line.items() if key != "step" and value is not None}
            for tracker in trackers:
                tracker.log(values, step=line["step"])

        yield track


def _start(name: str, config: Config, run_id: str, title: str, steps_done: int) -> Any:
    from accelerate.tracking import TensorBoardTracker, WandBTracker

    if name == "tensorboard":
        tracker = TensorBoardTracker("tensorboard", config.output_dir, purge_step=steps_done + 1)
        tracker.start()
        return tracker

    import wandb

    # Without the sources, whose URLs may hold credentials.
    settings = config.model_dump(mode="json", exclude={"data": {"sources", "validation"}})
    project = os.environ.get("WANDB_PROJECT", "internvl-train")
    tracker = WandBTracker(project, id=run_id, resume="allow", name=title, dir=config.output_dir, config=settings)
    try:
        tracker.start()
    except wandb.Error as error:
        raise UserError(
            f"train.trackers: W&B did not start ({error}). Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    return tracker
