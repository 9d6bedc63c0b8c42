"""Finds the stages that a branch runs. A branch is a new run that continues from another run's checkpoint."""

from dataclasses import replace
from pathlib import Path

from internvl_train.config.documents import read_mapping
from internvl_train.config.sections import BranchConfig
from internvl_train.config.stages import Stage
from internvl_train.errors import UserError


def stages_of_branch(stages: list[Stage], checkpoint: Path) -> list[Stage]:
    """Return the stages from the checkpoint's on. The models of earlier stages are read from the checkpoint's run."""
    names = [stage.name for stage in stages]
    stage_folder = _stage_folder_of(checkpoint)
    if stage_folder.name not in names:
        raise UserError(
            f"branch.checkpoint: {checkpoint} is not of one of the stages {', '.join(names)}. "
            "Name a folder like OUTPUT_DIR/STAGE/checkpoints/step-500."
        )
    start = names.index(stage_folder.name)
    skipped_stage_by_model = {str(stage.config.result_folder): stage for stage in stages[:start]}

    remaining: list[Stage] = []
    for stage in stages[start:]:
        model = stage.config.model
        inherited_field = "vision" if model.llm else "path"
        skipped_stage = skipped_stage_by_model.get(getattr(model, inherited_field))
        if skipped_stage:
            saved_model = _find_saved_model(skipped_stage, stage_folder.parent)
            model = model.model_copy(update={inherited_field: str(saved_model)})
        # Only the first of these stages starts from the checkpoint.
        branch = stage.config.branch if stage is stages[start] else BranchConfig()
        config = stage.config.model_copy(update={"model": model, "branch": branch})
        remaining.append(replace(stage, config=config))
    return remaining


def _stage_folder_of(checkpoint: Path) -> Path:
    """Return RUN/STAGE for RUN/STAGE/checkpoints/step-N."""
    return checkpoint.resolve().parent.parent


def _find_saved_model(stage: Stage, run_dir: Path) -> Path:
    """Return a stage's model in that run. If the run is a branch that skipped the stage too, follow it back."""
    result = Path(stage.name, stage.config.result_folder.name)
    visited: set[Path] = set()
    while not (run_dir / result).exists() and run_dir not in visited:
        visited.add(run_dir)
        # The stored config of a branch's first stage names the checkpoint that it came from.
        for config_file in sorted(run_dir.glob("*/config.yaml")):
            checkpoint = read_mapping(config_file).get("branch", {}).get("checkpoint")
            if checkpoint:
                run_dir = _stage_folder_of(Path(checkpoint)).parent
    return run_dir / result
