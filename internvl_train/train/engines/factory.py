"""This builds the engine that a layout names. Only that engine's libraries are imported."""

from internvl_train.distributed.context import DistributedContext
from internvl_train.distributed.host_memory import return_freed_memory
from internvl_train.train.engines.interface import Engine
from internvl_train.train.engines.layout import EngineLayout
from internvl_train.train.objectives import Objective


def build_engine(
    layout: EngineLayout,
    objective: Objective,
    distributed: DistributedContext,
    weight_decay: float,
    max_grad_norm: float,
) -> Engine:
    """Build an engine around an objective whose weights are still in their files. It reads only this rank's part."""
    if distributed.device.type == "cpu" and (layout.shard_group_size > 1 or layout.zero_stage == 3):
        return_freed_memory()
    if layout.backend == "deepspeed":
        from internvl_train.train.engines.zero import ZeroEngine

        return ZeroEngine(layout, objective, distributed, weight_decay, max_grad_norm)
    if layout.backend == "fsdp":
        from internvl_train.train.engines.fsdp import FsdpEngine

        return FsdpEngine(layout, objective, distributed, weight_decay, max_grad_norm)
    from internvl_train.train.engines.ddp import DdpEngine

    return DdpEngine(layout, objective, distributed, weight_decay, max_grad_norm)
