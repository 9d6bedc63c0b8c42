"""Where a step's metrics go: metrics.jsonl, the trackers and the progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from internvl_train.folders import append_lines
from internvl_train.progress import progress
from internvl_train.train.logs import METRICS, finite_or_none
from internvl_train.train.run_folder import Run
from internvl_train.train.trackers import tracking
from internvl_train.train.world import World

Record = Callable[[dict[str, Any]], None]


@contextmanager
def recording(run: Run, title: str, steps_done: int, steps: int, world: World) -> Iterator[Record]:
    if not world.is_main:
        yield lambda line: None
        return
    with (
        tracking(run.config, run.id, str(run.folder), steps_done) as track,
        progress(title, steps, steps_done) as report,
    ):

        def record(line: dict[str, Any]) -> None:
            step, stored = line["step"], {key: finite_or_none(value) for key, value in line.items()}
            append_lines(run.folder / METRICS, [stored])
            track(stored)
            note = f"loss {line['loss']:.4f}  {line['tokens'] / line['seconds']:,.0f} tokens/s"
            report(step, note, always=step in (steps_done + 1, steps))
            if "validation_loss" in line:
                world.say(f"{title}: validation loss {line['validation_loss']:.4f} after step {step:,}")

        yield record
