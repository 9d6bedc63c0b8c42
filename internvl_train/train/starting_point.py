"""A stage starts from its own newest checkpoint, or else from the one that it branches from, or else from step 0."""

from dataclasses import dataclass

from internvl_train.data.plan.plan import Plan
from internvl_train.distributed.context import DistributedContext
from internvl_train.train.branching import open_origin
from internvl_train.train.checkpoints.reading import Checkpoint, newest_checkpoint
from internvl_train.train.run_folder import Run


@dataclass(frozen=True)
class StartingPoint:
    """This is the checkpoint that a stage goes on from, if there is one."""

    checkpoint: Checkpoint | None
    # A resume has the checkpoint in the run's own folder. A branch has it in another run's.
    is_resume: bool

    @property
    def step(self) -> int:
        """Return the last step that is done, or 0."""
        return self.checkpoint.manifest.step if self.checkpoint else 0

    @property
    def num_updates(self) -> int:
        return self.checkpoint.manifest.updates if self.checkpoint else 0

    @property
    def saved_step(self) -> int:
        """Return the last step that has a checkpoint in the run's own folder, or 0."""
        return self.step if self.is_resume else 0


def find_starting_point(run: Run, plan: Plan, distributed: DistributedContext) -> StartingPoint:
    checkpoint = newest_checkpoint(run.folder, distributed)
    if checkpoint:
        return StartingPoint(checkpoint, is_resume=True)
    if run.config.branch.checkpoint:
        checkpoint = open_origin(run.config.branch, run.identity, plan, distributed)
    return StartingPoint(checkpoint, is_resume=False)
