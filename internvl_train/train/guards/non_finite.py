"""The engine skips a step whose loss or gradient is not finite. This lists such steps, and knows when to stop."""

import math
from pathlib import Path
from typing import Any

from internvl_train.config import parse_step_range
from internvl_train.data.loader.reader import PackReader
from internvl_train.distributed.context import DistributedContext
from internvl_train.errors import UserError
from internvl_train.io.atomic import append_json_lines
from internvl_train.model.formats.checkpoints import branch_override, saved_steps
from internvl_train.train.log_files import NON_FINITE, finite_or_none
from internvl_train.train.step_metrics import StepMetrics

MAX_IN_A_ROW = 5
_ROWS_TO_NAME = 3


class NonFiniteSteps:
    """This keeps the streak of steps that were skipped since the last update."""

    def __init__(self, folder: Path, reader: PackReader, distributed: DistributedContext) -> None:
        self._folder = folder
        self._reader = reader
        self._distributed = distributed
        self._streak: list[int] = []

    def end_streak(self) -> None:
        self._streak.clear()

    def add(self, step: int, metrics: StepMetrics) -> None:
        """Count a skipped step, and list all its samples in non_finite.jsonl. Every rank must call this."""
        self._streak.append(step)
        lines_by_rank = self._distributed.gather(self._local_lines(step, metrics))
        if not self._distributed.is_main:
            return
        lines = [line for rank_lines in lines_by_rank for line in rank_lines]
        append_json_lines(self._folder / NON_FINITE, lines)
        suspects = [f"row {line['row']} of {line['file']}" for line in lines if line["loss"] is None]
        subject = "its gradient" if math.isfinite(metrics.loss) else f"the loss of {len(suspects):,} of its samples"
        examples = f" ({', '.join(suspects[:_ROWS_TO_NAME])})" if suspects else ""
        self._distributed.print_on_main(
            f"Skipped step {step:,}: {subject} is not finite{examples}. Its samples are in {self._folder / NON_FINITE}"
        )

    def _local_lines(self, step: int, metrics: StepMetrics) -> list[dict[str, Any]]:
        """Return a line of non_finite.jsonl for each of this rank's samples."""
        lines = []
        for entry, loss in zip(metrics.local_entries, metrics.local_losses.tolist(), strict=True):
            index = self._reader.index_of(entry)
            file, row = index.locate(int(entry["row"]))
            lines.append(
                {
                    "step": step,
                    "source": index.name,
                    "file": file,
                    "row": row,
                    "rank": self._distributed.rank,
                    "loss": finite_or_none(loss),
                }
            )
        return lines

    def are_too_many(self, is_last_step: bool, num_updates: int) -> bool:
        """Return whether the streak is long enough to stop the run."""
        if not is_last_step:
            return len(self._streak) >= MAX_IN_A_ROW
        # Before the model is saved, two are enough to doubt it, and one if no step has worked.
        limit = 2 if num_updates else 1
        return len(self._streak) >= limit

    def error(self) -> UserError:
        """Return the error that stops the run, with the overrides for a branch that leaves out the streak."""
        first = self._streak[0]
        last = self._streak[-1]
        advice = (
            "Check the starting model. If the loss had diverged, lower train.learning_rate, and start again or "
            "branch from before that."
        )
        saved = saved_steps(self._folder)
        if saved:
            oldest = saved[0]
            # A branch of this run must also leave out what this run left out.
            spans = [*self._spans_left_out_after(oldest), f"{first}-{last}"]
            advice += (
                " If those samples are to blame, set another output_dir and add\n"
                f"  {branch_override(self._folder, oldest)} branch.skip_steps={','.join(spans)}"
            )
        streak = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
        return UserError(
            f"{self._folder}: the loss or gradient was not finite in {streak}, so the run has stopped without saving. "
            f"The samples are in {NON_FINITE}. {advice}"
        )

    def _spans_left_out_after(self, step: int) -> list[str]:
        """Return the part of this run's `branch.skip_steps` that lies after the step."""
        spans = [parse_step_range(span) for span in self._reader.config.branch.skip_steps]
        return [f"{max(step + 1, span[0])}-{span[-1]}" for span in spans if span[-1] > step]
