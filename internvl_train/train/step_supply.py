"""This gets steps ready for the loop, a stretch at a time: it plans them, runs the reference, and starts the loader.

Most runs are one stretch, and need neither of the first two.
"""

from dataclasses import dataclass
from functools import partial

from internvl_train.distributed.context import DistributedContext
from internvl_train.train.adaptive_mix import MixAdapter
from internvl_train.train.guards import Guards
from internvl_train.train.pack_loader import PackLoader
from internvl_train.train.reference import Reference
from internvl_train.train.run_folder import Run


@dataclass
class StepSupply:
    """Every rank has one, and makes the same calls."""

    run: Run
    loader: PackLoader
    mix_adapter: MixAdapter | None
    reference: Reference | None
    guards: Guards
    distributed: DistributedContext
    _last_ready_step: int = 0

    def start(self, steps_done: int) -> None:
        """Get the rest of the stretch ready that the run is in. The next may have to wait for a validation."""
        self._prepare_stretch(max(1, steps_done), steps_done)

    def prepare(self, step: int) -> None:
        """Make sure that the loader will have this step. It does nothing unless the step opens a stretch."""
        if step > self._last_ready_step:
            self._prepare_stretch(step, steps_done=step - 1)

    def _prepare_stretch(self, step_within: int, steps_done: int) -> None:
        if self.mix_adapter:
            self.guards.stalls.begin("planning the next steps.", may_be_slow=True)
            self.distributed.on_main(partial(self.mix_adapter.plan_through, step_within))
        self._last_ready_step = self.loader.reader.plan.stretch_around(step_within)[-1]
        steps = self.run.steps_after(steps_done, self._last_ready_step)
        if self.reference:
            listed_steps = list(steps)
            self.loader.restart(listed_steps, self.reference.complete(self.loader, listed_steps, "to train on"))
        else:
            self.loader.restart(steps)
