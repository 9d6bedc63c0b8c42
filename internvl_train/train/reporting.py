"""Where a step's metrics go: metrics.jsonl, the trackers and the progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from internvl_train.distributed.context import DistributedContext
from internvl_train.io.atomic import append_lines
from internvl_train.io.progress import ProgressCallback, print_line, progress
from internvl_train.train.logs import METRICS, extend_last_metrics, finite_or_none
from internvl_train.train.run_folder import Run
from internvl_train.train.trackers import Track, tracking

_WAIT_WORTH_SHOWING = 0.05


@dataclass(frozen=True)
class StepReport:
    """A finished step, as a caller's `on_step` gets it."""

    stage: str
    step: int
    # The stage's last step.
    steps: int
    loss: float
    # The step's line of metrics.jsonl, with the validation's figures if one followed the step.
    metrics: dict[str, Any] = field(repr=False)


OnStep = Callable[[StepReport], object]


@dataclass
class Recorder:
    """For rank 0."""

    folder: Path
    title: str
    first_and_last: tuple[int, int]
    track: Track
    report: ProgressCallback
    on_step: OnStep | None
    _last_line: dict[str, Any] = field(default_factory=dict)

    def add_step(self, line: dict[str, Any]) -> None:
        step, stored = line["step"], _storable(line)
        append_lines(self.folder / METRICS, [stored])
        self.track(stored)
        self._last_line = dict(line)
        note = f"loss {line['loss']:.4f}  {line['tokens'] / line['seconds']:,.0f} tokens/s  MFU {line['mfu']:.0%}"
        if (waited := line["data_seconds"] / line["seconds"]) >= _WAIT_WORTH_SHOWING:
            note += f"  waited {waited:.0%} for data"
        self.report(step, note, always=step in self.first_and_last)

    def add_validation(self, step: int, losses: dict[str, float]) -> None:
        """To the line of the step that was added last."""
        self._last_line |= losses
        extend_last_metrics(self.folder, step, _storable(losses))
        self.track({"step": step} | _storable(losses))
        print_line(f"{self.title}: validation loss {losses['validation_loss']:.4f} after step {step:,}")

    def end_step(self) -> None:
        """Tell the caller of the step that was added last, once it is saved and validated where that is due."""
        if self.on_step:
            line = self._last_line
            self.on_step(StepReport(self.title, line["step"], self.first_and_last[1], line["loss"], line))


def _storable(values: dict[str, float]) -> dict[str, Any]:
    return {key: finite_or_none(value) for key, value in values.items()}


@contextmanager
def recording(
    run: Run, title: str, steps_done: int, steps: int, distributed: DistributedContext, on_step: OnStep | None
) -> Iterator[Recorder | None]:
    if not distributed.is_main:
        yield None
        return
    with (
        tracking(run.config, run.id, str(run.folder), steps_done) as track,
        progress(title, steps, steps_done) as report,
    ):
        yield Recorder(run.folder, title, (steps_done + 1, steps), track, report, on_step)
