"""Steps whose loss or gradient is not finite. The engine has skipped them; this lists them, and knows when to stop."""

import math
import shlex
from pathlib import Path

from internvl_train.config import steps_in
from internvl_train.data.loader.reader import PackReader
from internvl_train.distributed.context import DistributedContext
from internvl_train.errors import UserError
from internvl_train.io.atomic import append_lines
from internvl_train.train.checkpoints.stored import checkpoint_path, saved_steps
from internvl_train.train.logs import NON_FINITE, finite_or_none
from internvl_train.train.metrics import StepMetrics

MAX_IN_A_ROW = 5
_EXAMPLES = 3


class NonFiniteSteps:
    def __init__(self, folder: Path, reader: PackReader, distributed: DistributedContext) -> None:
        self._folder, self._reader, self._distributed = folder, reader, distributed
        # Since the last update.
        self.streak: list[int] = []

    def add(self, step: int, sums: StepMetrics) -> None:
        self.streak.append(step)
        own = []
        for entry, loss in zip(sums.local_entries, sums.local_losses.tolist(), strict=True):
            index = self._reader.index_of(entry)
            file, row = index.locate(int(entry["row"]))
            place = {"step": step, "source": index.name, "file": file, "row": row, "rank": self._distributed.rank}
            own.append(place | {"loss": finite_or_none(loss)})
        samples = [sample for of_rank in self._distributed.gather(own) for sample in of_rank]
        if self._distributed.is_main:
            append_lines(self._folder / NON_FINITE, samples)
            suspects = [f"row {one['row']} of {one['file']}" for one in samples if one["loss"] is None]
            what = "its gradient is" if math.isfinite(sums.loss) else f"the loss of {len(suspects):,} of its samples is"
            examples = f" ({', '.join(suspects[:_EXAMPLES])})" if suspects else ""
            self._distributed.print_on_main(
                f"Skipped step {step:,}: {what} not finite{examples}. Its samples are in {self._folder / NON_FINITE}"
            )

    def are_too_many(self, at_the_end: bool, updates: int) -> bool:
        """Before the model is saved, two are enough to doubt it, and one if no step has worked."""
        return len(self.streak) >= (MAX_IN_A_ROW if not at_the_end else 2 if updates else 1)

    def refusal(self) -> UserError:
        first, last = self.streak[0], self.streak[-1]
        way = (
            "Check the starting model. If the loss had diverged, lower train.learning_rate, and start again or "
            "branch from before that."
        )
        if steps := saved_steps(self._folder):
            # A branch of this run must also leave out what this run did.
            earlier = [span for span in self._reader.config.branch.skip_steps if steps_in(span)[-1] > steps[0]]
            spans = [f"{max(steps[0] + 1, steps_in(span)[0])}-{steps_in(span)[-1]}" for span in earlier]
            branch = shlex.quote(f"branch.checkpoint={checkpoint_path(self._folder, steps[0])}")
            way += (
                " If those samples are to blame, set another output_dir and add\n"
                f"  {branch} branch.skip_steps={','.join([*spans, f'{first}-{last}'])}"
            )
        span = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
        return UserError(
            f"{self._folder}: the loss or gradient was not finite in {span}, so the run has stopped without saving. "
            f"The samples are in {NON_FINITE}. {way}"
        )
