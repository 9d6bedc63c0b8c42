"""The typed config. Nothing here imports torch, so that mistakes are answered at once."""

from internvl_train.config.meta import read_meta
from internvl_train.config.schema import (
    BranchConfig,
    Config,
    DataConfig,
    EngineConfig,
    FrameLimits,
    LossAverage,
    ModelConfig,
    Phase,
    Source,
    TrainConfig,
    seconds_in,
    steps_in,
)
from internvl_train.config.stages import Stage, load_stages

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
    "load_stages",
    "read_meta",
    "seconds_in",
    "steps_in",
]
