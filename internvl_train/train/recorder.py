"""The recorder sends each step's metrics to metrics.jsonl, the trackers, the progress bar and the caller."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from internvl_train.config.sections import VALIDATION_KEY_PREFIX
from internvl_train.distributed.context import DistributedContext
from internvl_train.io.atomic import append_json_lines
from internvl_train.io.progress import ProgressCallback, print_line, progress
from internvl_train.train.log_files import METRICS, extend_last_metrics, finite_or_none
from internvl_train.train.run_folder import Run
from internvl_train.train.trackers import LogToTrackers, tracking

# The progress bar shows the wait for data once it is this share of a step.
_WAIT_WORTH_SHOWING = 0.05


@dataclass(frozen=True)
class StepReport:
    """This is a finished step, as a caller's `on_step` gets it."""

    stage: str
    step: int
    # This is the stage's last step.
    steps: int
    loss: float
    # This is the step's line of metrics.jsonl, with the validation's figures if one followed the step.
    metrics: dict[str, Any] = field(repr=False)


OnStep = Callable[[StepReport], object]


@dataclass
class Recorder:
    """This records one stage's steps. Only rank 0 has one."""

    folder: Path
    stage_name: str
    first_step: int
    last_step: int
    log_to_trackers: LogToTrackers
    show_progress: ProgressCallback
    on_step: OnStep | None
    _last_line: dict[str, Any] = field(default_factory=dict)

    def add_step(self, line: dict[str, Any]) -> None:
        """Write a step's line of metrics.jsonl."""
        append_json_lines(self.folder / METRICS, [_json_safe(line)])
        self._last_line = dict(line)

    def show_step(self) -> None:
        """Send the step that was added last to the trackers and the progress bar, either of which may hang."""
        line = self._last_line
        step = line["step"]
        self.log_to_trackers(_json_safe(line))
        self.show_progress(step, _progress_note(line), always=step in (self.first_step, self.last_step))

    def add_validation(self, step: int, figures: dict[str, float]) -> None:
        """Add the validation's figures to the line of the step that was added last."""
        self._last_line |= figures
        json_figures = _json_safe(figures)
        extend_last_metrics(self.folder, step, json_figures)
        self.log_to_trackers({"step": step} | json_figures)
        overall = [
            f"{key.removeprefix(VALIDATION_KEY_PREFIX)} {value:.4f}" for key, value in figures.items() if "/" not in key
        ]
        print_line(f"{self.stage_name}: validation {', '.join(overall)} after step {step:,}")

    def end_step(self) -> None:
        """Tell the caller of the step that was added last, once it is saved and validated where that is due."""
        if self.on_step:
            line = self._last_line
            self.on_step(
                StepReport(
                    stage=self.stage_name, step=line["step"], steps=self.last_step, loss=line["loss"], metrics=line
                )
            )


def _json_safe(values: dict[str, float]) -> dict[str, Any]:
    return {key: finite_or_none(value) for key, value in values.items()}


def _progress_note(line: dict[str, Any]) -> str:
    note = f"loss {line['loss']:.4f}  {line['tokens'] / line['seconds']:,.0f} tokens/s  MFU {line['mfu']:.0%}"
    share_waited = line["data_seconds"] / line["seconds"]
    if share_waited >= _WAIT_WORTH_SHOWING:
        note += f"  waited {share_waited:.0%} for data"
    return note


@contextmanager
def recording(
    run: Run, stage_name: str, steps_done: int, last_step: int, distributed: DistributedContext, on_step: OnStep | None
) -> Iterator[Recorder | None]:
    """Open the trackers and the progress bar, and yield the recorder. Every rank but 0 gets None."""
    if not distributed.is_main:
        yield None
        return
    with (
        tracking(run.config, run.id, str(run.folder), steps_done) as log_to_trackers,
        progress(stage_name, last_step, steps_done) as show_progress,
    ):
        yield Recorder(run.folder, stage_name, steps_done + 1, last_step, log_to_trackers, show_progress, on_step)
