"""The goals for one GPU, measured: our step beside two baselines, and the whole `train` command beside that step.

python -m benchmarks.gpu [--seconds 900] [--profile]
python -m benchmarks.gpu --compile-only    # fills the compile cache, for all rows at once
python -m benchmarks.gpu --toy             # the same code on a CPU, to show that it runs
"""

import argparse
import gc
import math
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import NamedTuple

import torch

from benchmarks import stock, whole_command
from benchmarks.ours import Ours
from benchmarks.task import H100_RUNS, Step, Task
from benchmarks.timing import median_seconds, profile_of
from internvl_train.distributed.devices import has_native_kernels, local_device
from internvl_train.model.blocks.kernels import using_kernels
from internvl_train.train.peak_rate import peak_rate

PRECISIONS = ("bf16", "fp8")
PACKS_PER_STEP, TIMED_STEPS = 3, 2
# No row starts with less time left than this.
_SECONDS_FOR_A_ROW = 25


class Result(NamedTuple):
    first_loss: float
    seconds: float
    peak_bytes: int
    note: str


def measure(task: Task, step: Step, with_profile: bool, note: str) -> Result:
    on_gpu = task.device.type == "cuda"
    loss = step()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = median_seconds({"step": step}, TIMED_STEPS)["step"]
    if with_profile:
        print(f"Profile of the next row: {profile_of(step, task.device)}")
    return Result(loss, seconds, torch.cuda.max_memory_allocated() if on_gpu else 0, note)


def measure_stock(task: Task, way: str, with_profile: bool) -> Result:
    on_gpu = task.device.type == "cuda"
    liger = way == stock.TUNED and stock.HAS_LIGER and on_gpu
    trainer = stock.Stock(task, way, task.new_model(), liger, has_native_kernels(task.device, task.dtype))
    batches = [batch.pinned() if on_gpu else batch for batch in stock.batches(task, way)]
    while True:
        note = f"checkpoints {trainer.checkpointed} of {len(trainer.layers)} layers"
        if way == stock.TUNED and not liger:
            note += "; without Liger"
        try:
            return measure(task, partial(trainer.step, batches), with_profile, note)
        except torch.OutOfMemoryError:
            if trainer.checkpointed == len(trainer.layers):
                raise
        trainer.optimizer.zero_grad()
        trainer.checkpoint_more(2)


def measure_ours(task: Task, precision: str, with_profile: bool) -> Result:
    ours = Ours(task, {"precision": precision})
    note = f"estimated {ours.memory_plan.total_bytes / 2**30:.1f} GiB; runs {ours.memory_plan.summary()}"
    if ours.kernels != ours.wanted_kernels:
        note += "; NOT on the fast path"
    with using_kernels(ours.kernels):
        engine = ours.engine()
        try:
            return measure(task, ours.stepper(engine), with_profile, note)
        finally:
            engine.close()


def _free_the_gpu() -> None:
    """One trainer at a time, as each may fill it."""
    gc.collect()
    torch.cuda.empty_cache()


def _compile(task: Task, precision: str) -> None:
    print(f"Compiled {task.title}, {precision}: {Ours(task, {'precision': precision}).kernels}", flush=True)


def fill_compile_cache(tasks: list[Task], precisions: tuple[str, ...]) -> None:
    with ProcessPoolExecutor(len(tasks) * len(precisions), get_context("spawn")) as processes:
        for job in [processes.submit(_compile, task, precision) for task in tasks for precision in precisions]:
            job.result()


def print_table(tasks: list[Task], precisions: tuple[str, ...], deadline: float, with_profile: bool) -> bool:
    """Return whether every row ran, and had the baseline's loss."""
    rate = peak_rate(tasks[0].device, torch.bfloat16)
    print("| Model | Trainer | Tokens/s | Against upstream | Against tuned | MFU | Peak GiB | Notes |")
    print("|---|---|---|---|---|---|---|---|")
    ways: dict[str, Callable[..., Result]] = {
        way: partial(measure_stock, way=way) for way in (stock.AS_UPSTREAM, stock.TUNED)
    }
    ways |= {f"ours, {precision}": partial(measure_ours, precision=precision) for precision in precisions}
    is_whole = True
    for task in tasks:
        results: dict[str, Result] = {}
        for name, run in ways.items():
            cells = "not run: raise --seconds"
            if time.monotonic() < deadline - _SECONDS_FOR_A_ROW:
                try:
                    results[name] = run(task, with_profile=with_profile)
                    cells = _cells(task, name, results, rate)
                except Exception as error:  # The other rows are still worth having.
                    traceback.print_exc()
                    results.pop(name, None)
                    cells = f"FAILED: {type(error).__name__}"
                _free_the_gpu()
            is_whole &= name in results
            print(f"| {task.title} | {name} | {cells} |", flush=True)
    return is_whole


def _cells(task: Task, name: str, results: dict[str, Result], rate: float) -> str:
    result = results[name]
    expected = next(iter(results.values())).first_loss
    if not math.isclose(result.first_loss, expected, rel_tol=1e-2 if name.endswith("fp8") else 2e-3):
        raise ArithmeticError(f"The first loss is {result.first_loss}, and stock's is {expected}.")
    cells = [f"{task.total('tokens') / result.seconds:,.0f}"]
    for baseline in (stock.AS_UPSTREAM, stock.TUNED):
        cells.append(f"{results[baseline].seconds / result.seconds:.2f}" if baseline in results else "")
    cells += [f"{task.flops / result.seconds / rate:.1%}", f"{result.peak_bytes / 2**30:.1f}", result.note]
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=900, help="Rows for which no time is left are not run.")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--compile-only", action="store_true")
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    device = local_device()
    deadline = time.monotonic() + options.seconds
    on_gpu = device.type == "cuda"
    if not on_gpu and not options.toy:
        raise SystemExit("There is no CUDA GPU here. --toy runs this code on a CPU.")
    runs, tokens = ([("toy", 2), ("toy", 1)], 512) if options.toy else (H100_RUNS, 16384)
    tasks = [Task.of(model, stage, tokens, PACKS_PER_STEP, device, torch.bfloat16) for model, stage in runs]
    precisions = PRECISIONS if not on_gpu or torch.cuda.get_device_capability() >= (8, 9) else PRECISIONS[:1]
    if options.compile_only:
        fill_compile_cache(tasks, precisions)
        return

    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}")
    # The smallest model has the shortest step, and so asks the most of the loader. The table keeps half of the time.
    is_whole = whole_command.compare(tasks[0], deadline - options.seconds / 2)
    _free_the_gpu()
    is_whole &= print_table(tasks, precisions, deadline, options.profile)
    if not is_whole:
        raise SystemExit("The table is not whole.")


if __name__ == "__main__":
    main()
