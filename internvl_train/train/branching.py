"""A branch is a new run that goes on from another run's checkpoint, its origin, under its own plan and schedule."""

from pathlib import Path

import numpy as np

from internvl_train.config import BranchConfig, parse_step_range
from internvl_train.data.plan.plan import Plan
from internvl_train.distributed.context import DistributedContext
from internvl_train.errors import DamagedFile, UserError
from internvl_train.model.formats.checkpoints import manifest_checksum, read_manifest
from internvl_train.train.checkpoints.reading import Checkpoint, open_checkpoint
from internvl_train.train.identity import Identity, refuse_unrelated_branch

# Runs store this many digits of the origin's checksum.
_CHECKSUM_DIGITS = 12


def origin_fingerprint(branch: BranchConfig, recorded: str | None) -> str | None:
    """Name the origin by its content, or return None for a run that is no branch.

    A branch that has its own checkpoints outlives its origin. If that is gone, the `recorded` name holds.
    """
    if not branch.checkpoint:
        return None
    if recorded and not branch.checkpoint.exists():
        return recorded
    if not branch.checkpoint.is_dir():
        siblings = ", ".join(sorted(path.name for path in branch.checkpoint.parent.glob("step-*")))
        hint = f"There are {siblings}." if siblings else "Name one like OUTPUT_DIR/checkpoints/step-500."
        raise UserError(f"branch.checkpoint: there is no folder {branch.checkpoint}. {hint}")
    try:
        manifest = read_manifest(branch.checkpoint)
    except DamagedFile as damage:
        raise _unusable_origin_error(branch.checkpoint, damage) from None
    return f"step {manifest.step} of {manifest_checksum(manifest.stored_fields())[:_CHECKSUM_DIGITS]}"


def origin_run_folder(branch: BranchConfig) -> Path | None:
    """Return where a branch's origin would have its run's folder. A checkpoint may have been copied without it."""
    return branch.checkpoint.resolve().parent.parent if branch.checkpoint else None


def open_origin(branch: BranchConfig, identity: Identity, plan: Plan, distributed: DistributedContext) -> Checkpoint:
    """Return the checkpoint that the branch starts from, if it is intact and suits this run."""
    assert branch.checkpoint
    try:
        checkpoint = open_checkpoint(branch.checkpoint, distributed)
    except DamagedFile as damage:
        raise _unusable_origin_error(branch.checkpoint, damage) from None
    refuse_unrelated_branch(branch.checkpoint, checkpoint.manifest.identity, identity)
    origin_step = checkpoint.manifest.step
    _check_steps(branch, origin_step, plan)
    if distributed.is_main and not _has_same_past(branch, origin_step, Plan(plan.folder)):
        distributed.print_on_main(
            f"  This plan's first {origin_step:,} steps are not those that the checkpoint was trained on, so the "
            "branch may repeat or miss some samples."
        )
    return checkpoint


def _unusable_origin_error(folder: Path, damage: DamagedFile) -> UserError:
    checkpoints_inside = sorted(str(path) for path in [*folder.glob("step-*"), *folder.glob("checkpoints/step-*")])
    if checkpoints_inside:
        return UserError(f"branch.checkpoint: {folder} is no checkpoint. Name one of {', '.join(checkpoints_inside)}.")
    return UserError(
        f"branch.checkpoint: {folder} is damaged, or is no checkpoint: {damage}. "
        "Name a whole one, like OUTPUT_DIR/checkpoints/step-500."
    )


def _check_steps(branch: BranchConfig, origin_step: int, plan: Plan) -> None:
    """Refuse a branch that has no step left, or that skips steps that it would not run anyway."""
    if origin_step >= plan.steps:
        raise UserError(
            f"branch.checkpoint: it is from step {origin_step:,}, and this run ends at step {plan.steps:,}. "
            "Raise train.max_steps or train.epochs."
        )
    for span in branch.skip_steps:
        skipped = parse_step_range(span)
        if skipped[0] <= origin_step or skipped[-1] > plan.steps:
            raise UserError(
                f"branch.skip_steps: {span} is not within steps {origin_step + 1} to {plan.steps}, which this branch "
                "runs. Correct it, or branch from an earlier checkpoint."
            )


def _has_same_past(branch: BranchConfig, origin_step: int, plan: Plan) -> bool:
    """Return whether the origin was trained on this plan's first steps, as far as can be told."""
    folder = origin_run_folder(branch)
    if not (folder and (folder / "plan").is_dir()):
        return True
    origin_plan = Plan(folder / "plan")
    # These are forecasts if the mixes adapt. A branch then takes over the decisions, but only for equal stretches.
    if origin_step > origin_plan.steps or origin_plan.steps_per_stretch != plan.steps_per_stretch:
        return False
    past_steps = range(1, origin_step + 1)
    return all(np.array_equal(origin_plan.step_entries(step), plan.step_entries(step)) for step in past_steps)
