"""Engines hold the weights, the gradients and the optimizer's state, and keep the ranks in agreement.

`interface.py` says what every engine does, and `ddp.py` is the simplest one. `fsdp.py` and `zero.py` also shard.
"""

from internvl_train.train.engines.factory import build_engine
from internvl_train.train.engines.interface import Engine
from internvl_train.train.engines.layout import EngineLayout

__all__ = ["Engine", "EngineLayout", "build_engine"]
