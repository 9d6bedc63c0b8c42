"""Stage 2 tokens a second on the CPU, beside stock transformers, on one model and the same samples.

python -m benchmarks.throughput [--compile] [--without-onednn]
"""

import argparse
import math
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing import get_context
from typing import Any

import torch

from benchmarks.ours import Ours
from benchmarks.stock import PLAIN_WAYS, Stock, batches
from benchmarks.task import Step, Task
from benchmarks.timing import median_seconds, profile_of
from internvl_kernels import products
from internvl_train.distributed.host_memory import reusing_freed_memory

WITHOUT_ONEDNN, COMPILED = "ours, without oneDNN", "ours, compiled"
_UNTIL_EXIT = ExitStack()


def task_of(model: str) -> Task:
    return Task.of(model, 2, pack_tokens=2048, packs=2, device=torch.device("cpu"), dtype=torch.float32)


@cache
def _trainer(model: str, name: str) -> Step:
    task = task_of(model)
    if name in PLAIN_WAYS:
        return partial(Stock(task, name, task.new_model()).step, list(batches(task, name)))
    if name == WITHOUT_ONEDNN:
        products.PREFERS_ONEDNN = False
    ours = Ours(task, {"compile": name == COMPILED})
    step = ours.stepper(ours.engine())
    _UNTIL_EXIT.enter_context(reusing_freed_memory())
    return step


def _step(model: str, name: str) -> float:
    return _trainer(model, name)()


def _profile(model: str) -> str:
    return profile_of(_trainer(model, "ours"), torch.device("cpu"))


def _run_in(process: ProcessPoolExecutor, work: Callable[..., Any], *arguments: str) -> Any:
    return process.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=("small", "toy"), default="small")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="Also measure engine.compile.")
    parser.add_argument("--without-onednn", action="store_true", help="Also measure with stock's matrix products.")
    parser.add_argument("--ways", nargs="+", choices=PLAIN_WAYS, default=PLAIN_WAYS, help="Each takes up to 6 GB.")
    options = parser.parse_args()
    task = task_of(options.model)
    lengths = sorted(len(sample.ids) for pack in task.packs for sample in pack)
    print(f"A step: {task.total('tiles')} tiles, {task.total('supervised')} supervised tokens, lengths {lengths}")

    # A process for each, so that none runs with another's allocator settings.
    names = [*options.ways, "ours"]
    if options.without_onednn:
        names.append(WITHOUT_ONEDNN)
    if options.compile:
        names.append(COMPILED)
    processes = {name: _UNTIL_EXIT.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in names}
    steps = {name: partial(_run_in, processes[name], _step, options.model, name) for name in names}
    with _UNTIL_EXIT:
        losses = {name: step() for name, step in steps.items()}
        if not all(math.isclose(loss, losses["ours"], rel_tol=1e-5) for loss in losses.values()):
            raise SystemExit(f"The first step's losses differ: {losses}")
        seconds = median_seconds(steps, options.rounds)
        best = min(seconds[way] for way in options.ways)
        print("| Trainer | Tokens/s | Against the best stock | GFLOP/s that the model needs |\n|---|---|---|---|")
        for name, duration in seconds.items():
            tokens_per_second = task.total("tokens") / duration
            print(f"| {name} | {tokens_per_second:,.0f} | {best / duration:.2f} | {task.flops / duration / 1e9:.0f} |")
        print(f"Our profile: {_run_in(processes['ours'], _profile, options.model)}")


if __name__ == "__main__":
    main()
