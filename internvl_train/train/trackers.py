"""This copies the metrics to TensorBoard and W&B, through accelerate's trackers."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from internvl_train.config import Config, Stage
from internvl_train.errors import UserError
from internvl_train.extras import require_extra
from internvl_train.safe_text import without_secrets

# Such a function takes a line of metrics.jsonl, or a part of one with its `step`.
LogToTrackers = Callable[[dict[str, Any]], None]


def prepare_trackers(stages: Sequence[Stage]) -> None:
    """Check that the trackers are installed, and set them up. Call this before the ranks meet and index for hours."""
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
def tracking(config: Config, run_id: str, title: str, steps_done: int) -> Iterator[LogToTrackers]:
    """Start the config's trackers on rank 0, and yield what logs to them. A resumed run continues its curves."""
    with ExitStack() as cleanup:
        trackers = []
        for name in dict.fromkeys(config.train.trackers):
            if name == "tensorboard":
                tracker = _start_tensorboard(config, steps_done)
            else:
                tracker = _start_wandb(config, run_id, title)
            cleanup.callback(tracker.finish)
            trackers.append(tracker)

        def log_to_trackers(line: dict[str, Any]) -> None:
            values = {key: value for key, value in line.items() if key != "step" and value is not None}
            for tracker in trackers:
                if tracker.name == "wandb":  # It ignores a `step=` that it has had, as after a resume.
                    tracker.log(values | {"step": line["step"]})
                else:
                    tracker.log(values, step=line["step"])

        yield log_to_trackers


def _start_tensorboard(config: Config, steps_done: int) -> Any:
    from accelerate.tracking import TensorBoardTracker

    tracker = TensorBoardTracker("tensorboard", config.output_dir, purge_step=steps_done + 1)
    tracker.start()
    return tracker


def _start_wandb(config: Config, run_id: str, title: str) -> Any:
    import wandb
    from accelerate.tracking import WandBTracker

    # The sources are left out, as their paths need not leave the machine.
    settings = config.model_dump(mode="json", exclude={"data": {"sources", "validation"}})
    project = os.environ.get("WANDB_PROJECT", "internvl-train")
    # W&B would record the command line, among its notes on the machine.
    has_secret_argument = any(without_secrets(repr(argument)) != repr(argument) for argument in sys.argv)
    options = {"settings": wandb.Settings(x_disable_meta=True)} if has_secret_argument else {}
    tracker = WandBTracker(
        project, id=run_id, resume="allow", name=title, dir=config.output_dir, config=settings, **options
    )
    try:
        tracker.start()
    except wandb.Error as error:
        raise UserError(
            f"train.trackers: W&B did not start ({error}). Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    tracker.run.define_metric("step")
    tracker.run.define_metric("*", step_metric="step")
    return tracker
