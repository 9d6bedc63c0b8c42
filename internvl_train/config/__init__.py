"""The typed config. Nothing here imports torch, so that mistakes are reported at once.

`sections.py` and `source.py` list every setting. `loading.py` turns a config and its overrides into the stages to run.
"""

from internvl_train.config.field_types import parse_duration, parse_step_range
from internvl_train.config.loading import load_stages
from internvl_train.config.meta import read_meta
from internvl_train.config.sections import (
    BranchConfig,
    Config,
    DataConfig,
    EngineConfig,
    FrameLimits,
    LossAverage,
    ModelConfig,
    Phase,
    TrainConfig,
    Weighting,
)
from internvl_train.config.source import Source
from internvl_train.config.stages import Stage

__all__ = [
    "BranchConfig",
    "Config",
    "DataConfig",
    "EngineConfig",
    "FrameLimits",
    "LossAverage",
    "ModelConfig",
    "Phase",
    "Source",
    "Stage",
    "TrainConfig",
    "Weighting",
    "load_stages",
    "parse_duration",
    "parse_step_range",
    "read_meta",
]
