"""A branch: a new run that goes on from another run's checkpoint, under its own plan and schedule."""

from pathlib import Path

import numpy as np

from internvl_train.config import BranchConfig, steps_in
from internvl_train.data.plan.plan import Plan
from internvl_train.distributed.context import DistributedContext
from internvl_train.errors import DamagedFile, UserError
from internvl_train.train.checkpoints.reading import Checkpoint, open_checkpoint
from internvl_train.train.checkpoints.stored import content_checksum, read_manifest
from internvl_train.train.identity import Identity, refuse_unrelated_branch


def origin_of(branch: BranchConfig, recorded: str | None) -> str | None:
    """Names the checkpoint by content. A branch that has its own checkpoints outlives the one that it came from."""
    if not branch.checkpoint:
        return None
    if recorded and not branch.checkpoint.exists():
        return recorded
    if not branch.checkpoint.is_dir():
        others = ", ".join(sorted(path.name for path in branch.checkpoint.parent.glob("step-*")))
        hint = f"There are {others}." if others else "Name one like OUTPUT_DIR/checkpoints/step-500."
        raise UserError(f"branch.checkpoint: there is no folder {branch.checkpoint}. {hint}")
    try:
        manifest = read_manifest(branch.checkpoint)
    except DamagedFile as damage:
        raise _unusable(branch.checkpoint, damage) from None
    return f"step {manifest.step} of {content_checksum(vars(manifest))[:12]}"


def _unusable(checkpoint: Path, damage: DamagedFile) -> UserError:
    if inside := sorted(map(str, [*checkpoint.glob("step-*"), *checkpoint.glob("checkpoints/step-*")])):
        return UserError(f"branch.checkpoint: {checkpoint} is no checkpoint. Name one of {', '.join(inside)}.")
    return UserError(
        f"branch.checkpoint: {checkpoint} is damaged, or is no checkpoint: {damage}. "
        "Name a whole one, like OUTPUT_DIR/checkpoints/step-500."
    )


def open_origin(branch: BranchConfig, identity: Identity, plan: Plan, distributed: DistributedContext) -> Checkpoint:
    assert branch.checkpoint
    try:
        checkpoint = open_checkpoint(branch.checkpoint, distributed)
    except DamagedFile as damage:
        raise _unusable(branch.checkpoint, damage) from None
    refuse_unrelated_branch(branch.checkpoint, checkpoint.manifest.identity, identity)
    step = checkpoint.manifest.step
    if step >= plan.steps:
        raise UserError(
            f"branch.checkpoint: it is from step {step:,}, and this run ends at step {plan.steps:,}. "
            "Raise train.max_steps or train.epochs."
        )
    for span in branch.skip_steps:
        if steps_in(span)[0] <= step or steps_in(span)[-1] > plan.steps:
            raise UserError(
                f"branch.skip_steps: {span} is not within steps {step + 1} to {plan.steps}, which this branch runs. "
                "Correct it, or branch from an earlier checkpoint."
            )
    if distributed.is_main and not _has_same_past(checkpoint.folder.resolve().parent.parent / "plan", plan, step):
        distributed.print_on_main(
            f"  This plan's first {step:,} steps are not those that the checkpoint was trained on, so the branch "
            "may repeat or miss some samples."
        )
    return checkpoint


def _has_same_past(other_folder: Path, plan: Plan, step: int) -> bool:
    """As far as can be told: a checkpoint may have been copied without its run."""
    if not other_folder.is_dir():
        return True
    other = Plan(other_folder)
    return step <= other.steps and all(
        np.array_equal(other.step_entries(one), plan.step_entries(one)) for one in range(1, step + 1)
    )
