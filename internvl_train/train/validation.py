"""The loss on held-out sources. It draws no randomness from training and leaves no state behind."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from torch import nn

from internvl_train.config import Config
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.data.plan.plan import Plan
from internvl_train.data.plan.planner import write_plan
from internvl_train.distributed.context import DistributedContext
from internvl_train.io.atomic import atomic_folder, remove_folder
from internvl_train.model.blueprint import Blueprint
from internvl_train.train.engines import Engine
from internvl_train.train.logs import SkipLog
from internvl_train.train.metrics import MetricSums
from internvl_train.train.pack_loader import Guards, PackLoader
from internvl_train.train.planning import VALIDATION_PREFIX, cost_of, pack_reader, validation_config


class Validation:
    """Planned anew at every start, so its sources may change in the middle of a run."""

    def __init__(
        self, config: Config, sources: list[EntryTable], blueprint: Blueprint, distributed: DistributedContext
    ) -> None:
        validation, folder = validation_config(config), config.output_dir / "plan" / "validation"
        self._cost = cost_of(validation, blueprint)
        distributed.on_main(partial(_write_plan, folder, sources, validation, self._cost))
        self._reader, self._distributed = pack_reader(Plan(folder), sources, validation, blueprint), distributed
        self._skip_log = SkipLog(config.output_dir, sources, self._reader.plan)

    def measure(self, model: nn.Module, engine: Engine, guards: Guards, step: int) -> dict[str, float]:
        plan = self._reader.plan
        local = MetricSums(len(plan.sources), self._reader.config.train.loss_average, self._cost)
        # No activations are kept, so no pack is split.
        loader = PackLoader(self._reader, [1], self._distributed, guards, "the validation")
        with _evaluating(model), closing(loader):
            for pack, _ in loader.passes_of(1):
                with engine.no_grad():
                    local.add(pack, engine.module(pack.to(self._distributed.device)).token_losses)
        sums = local.all_reduce(self._distributed, loader.seconds_waited)
        if sums.skipped:
            self._distributed.on_main(partial(self._skip_log.add, sums.skipped, step, plan.entries))
        by_source = sums.loss_by_source([name.removeprefix(VALIDATION_PREFIX) for name in plan.sources])
        losses = {f"validation_loss/{name}": loss for name, loss in by_source.items()}
        return {"validation_loss": sums.loss, **losses} if losses else {}


def _write_plan(folder: Path, sources: list[EntryTable], config: Config, cost: FlopCost) -> None:
    if folder.exists():
        remove_folder(folder)
    with atomic_folder(folder) as draft:
        write_plan(draft, sources, config, cost)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
