"""Tokens a second, MFU and memory on one GPU in bf16, beside stock transformers as upstream runs it.

python -m benchmarks.gpu [--minutes 5] [--profile]
python -m benchmarks.gpu --toy    # the same code on a CPU, to show that it runs
"""

import argparse
import gc
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensorMode

from benchmarks import head
from benchmarks.timing import median_seconds, profile_of
from benchmarks.tracing import peak_bytes
from benchmarks.trainers import Step, Task, ours, stock
from internvl_train.devices import local_device
from internvl_train.train.peak_rate import peak_rate

RUNS = [("1B", 2), ("2B", 2), ("8B", 1)]
BASELINE = "as upstream"
SETTINGS: dict[str, dict[str, Any]] = {
    "ours": {},
    "ours, compile and triton_loss": {"compile": True, "triton_loss": True},
}
PACKS_PER_STEP, TIMED_STEPS = 3, 3


class Result(NamedTuple):
    first_loss: float
    seconds: float
    peak: int


def allocators_peak(work: Callable[[], object]) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


def measure(task: Task, build: Callable[[], Step], with_profile: bool) -> Result:
    """One trainer at a time, as each may fill the GPU."""
    on_gpu = task.device.type == "cuda"
    gc.collect()
    torch.compiler.reset()
    torch.cuda.empty_cache()
    step = build()
    loss = step()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = median_seconds({"step": step}, TIMED_STEPS)["step"]
    if with_profile:
        print(f"Profile of the next row: {profile_of(step, task.device)}")
    return Result(loss, seconds, torch.cuda.max_memory_allocated() if on_gpu else 0)


def row(task: Task, name: str, result: Result, baseline: Result, rate: float) -> str:
    if not math.isclose(result.first_loss, baseline.first_loss, rel_tol=2e-3):
        raise SystemExit(f"{task.model}, {name}: the loss is {result.first_loss}, and stock's {baseline.first_loss}.")
    cells = [f"{task.total('tokens') / result.seconds:,.0f}", f"{baseline.seconds / result.seconds:.2f}"]
    cells += [f"{task.flops / result.seconds / rate:.1%}", f"{result.peak / 2**30:.1f}" if result.peak else ""]
    if name == BASELINE:
        return " | ".join([*cells, "", "all layers"])
    footprint = task.footprint(**SETTINGS[name])
    recomputed = footprint.recomputed()
    return " | ".join([*cells, f"{footprint.total(recomputed) / 2**30:.1f}", footprint.describe(recomputed)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=5, help="No row is started in the last of these.")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    device, deadline = local_device(), time.monotonic() + 60 * (options.minutes - 1)
    if device.type != "cuda" and not options.toy:
        raise SystemExit("There is no CUDA GPU here. --toy runs this code on a CPU.")
    rate, on_gpu = peak_rate(device, torch.bfloat16), device.type == "cuda"
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {rate / 1e12:.3g} TFLOP/s, torch {torch.__version__}")
    with nullcontext() if on_gpu else FakeTensorMode():
        print(head.compare(device.type, torch.bfloat16, allocators_peak if on_gpu else peak_bytes))

    runs, tokens = ([("toy", 2), ("toy", 1)], 512) if options.toy else (RUNS, 16384)
    tasks = [Task.of(model, stage, tokens, PACKS_PER_STEP, device, torch.bfloat16) for model, stage in runs]
    # Compiling takes longest, so those rows are the ones that a slow machine leaves out.
    order = [(task, name) for task in tasks for name in (BASELINE, "ours")]
    order += [(task, name) for name in list(SETTINGS)[1:] for task in tasks]
    print("| Model | Trainer | Tokens/s | Against stock | MFU | Peak GiB | Estimated | Recomputes |")
    print("|---|---|---|---|---|---|---|---|")
    baselines: dict[str, Result] = {}
    for task, name in order:
        title, cells = f"{task.model}, stage {task.stage}", "not run: raise --minutes"
        if time.monotonic() < deadline:
            build = partial(stock, task, name) if name == BASELINE else partial(ours, task, **SETTINGS[name])
            result = measure(task, build, options.profile)
            cells = row(task, name, result, baselines.setdefault(title, result), rate)
        print(f"| {title} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
