"""The training loop."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch

from internvl_train.config.recipe import Optimization
from internvl_train.data.loader import Pack, PackReader, load_packs, packs_per_rank
from internvl_train.data.skipped import Skipped
from internvl_train.data.weights import total_weight
from internvl_train.errors import UserError
from internvl_train.folders import append_lines
from internvl_train.model.packed import PackedModel
from internvl_train.progress import progress
from internvl_train.train.checkpoints import save_checkpoint
from internvl_train.train.engines import Engine
from internvl_train.train.logs import METRICS, SkipLog
from internvl_train.train.optimizer import learning_rate_at, set_learning_rate
from internvl_train.train.run_folder import Run
from internvl_train.train.world import World


@dataclass(frozen=True)
class StepResult:
    """Of the whole step, over all ranks."""

    loss: float
    grad_norm: float
    samples: int
    tokens: int
    tiles: int
    skipped: list[Skipped]


def take_step(engine: Engine, world: World, packs: Iterator[Pack], count: int, planned_weight: float) -> StepResult:
    """Runs this rank's next `count` packs under the step's one denominator, and updates the weights."""
    loss_sum = torch.zeros(1, dtype=torch.float64, device=world.device)
    counts = torch.zeros(5, dtype=torch.float64)
    skipped: list[Skipped] = []
    for number, pack in enumerate(islice(packs, count), 1):
        torch.manual_seed(pack.seed)
        loss_sum += engine.backward(pack, scale=1 / planned_weight, last=number == count)
        counts += counts.new_tensor([pack.weight, pack.samples, pack.tokens, pack.tiles, len(pack.skipped)])
        skipped += pack.skipped

    loss, weight, samples, tokens, tiles, failures = world.sum(torch.cat([loss_sum, counts.to(world.device)])).tolist()
    weight = weight or planned_weight  # Nothing loaded: the loss and its gradient are zero under any denominator.
    # Samples that failed to load were in the planned denominator, and must leave it.
    grad_norm = engine.step(rescale=planned_weight / weight if failures else 1)
    if failures:
        skipped = [skip for of_rank in world.gather(skipped) for skip in of_rank]
    return StepResult(loss / weight, grad_norm, int(samples), int(tokens), int(tiles), skipped)


def train_steps(run: Run, title: str, model: PackedModel, engine: Engine, reader: PackReader, world: World) -> None:
    plan, train = reader.plan, run.config.train
    schedule = Optimization.of(train)
    skip_log = SkipLog(run.folder, run.sources, plan)
    packs = load_packs(reader, run.steps_done + 1, world.rank, world.size, pin_memory=world.device.type == "cuda")
    with closing(packs), progress(title, plan.steps, run.steps_done, visible=world.is_main) as report:
        for step in range(run.steps_done + 1, plan.steps + 1):
            started = time.perf_counter()
            learning_rate = learning_rate_at(step, plan.steps, schedule)
            set_learning_rate(engine.optimizer, learning_rate)
            planned_weight = total_weight(plan.step_entries(step), train.loss_average)
            result = take_step(engine, world, packs, packs_per_rank(plan, step, world.size), planned_weight)
            seconds = time.perf_counter() - started

            if result.skipped:
                world.on_main(partial(skip_log.add, result.skipped, step))
            if not math.isfinite(result.loss + result.grad_norm):
                raise UserError(
                    f"{run.folder}: step {step} has loss {result.loss} and gradient norm {result.grad_norm}, so "
                    "its weights were not saved. Check the starting model, or lower train.learning_rate."
                )
            if world.is_main:
                metrics = {"step": step, "loss": result.loss, "grad_norm": result.grad_norm}
                metrics |= {"learning_rate": learning_rate, "packs": plan.packs_in(step), "samples": result.samples}
                metrics |= {"tokens": result.tokens, "tiles": result.tiles, "seconds": round(seconds, 4)}
                append_lines(run.folder / METRICS, [metrics])
                note = f"loss {result.loss:.4f}  {result.tokens / seconds:,.0f} tokens/s"
                report(step, note, always=step in (run.steps_done + 1, plan.steps))
            if step % train.save_steps == 0 and step < plan.steps:
                save_checkpoint(run.folder / "checkpoints", step, model.vlm, engine, world)
