"""Turns a config and its overrides into the stages to run."""

from dataclasses import replace

from internvl_train.config.bases import read_with_bases
from internvl_train.config.branches import stages_of_branch
from internvl_train.config.documents import ConfigInput, Document
from internvl_train.config.overrides import Overrides, as_arguments
from internvl_train.config.shipped import find_config
from internvl_train.config.stage_overrides import read_overrides
from internvl_train.config.stages import Stage, chain_stages, single_stage, without_unused_settings


def load_stages(config_input: ConfigInput, overrides: Overrides | None = None) -> list[Stage]:
    """Return the stages of a file, a shipped config or a dict, in order. A branch starts at its checkpoint's stage."""
    document = Document.of(config_input)
    if document.file:
        document = Document(find_config(document.file))
    from_file = read_with_bases(document)
    from_overrides = read_overrides(overrides, stage_names=list(from_file.by_stage))
    if from_file.by_stage:
        stages = without_unused_settings(chain_stages(document, from_file, from_overrides))
        checkpoint = stages[0].config.branch.checkpoint
        stages = stages_of_branch(stages, checkpoint) if checkpoint else stages
    else:
        stages = without_unused_settings([single_stage(document, from_file.shared + from_overrides.shared)])
    arguments = as_arguments(overrides) if document.file else ()
    return [replace(stage, overrides=arguments) for stage in stages]
