"""Stage 2 tokens a second on the CPU, beside stock transformers, on one model and the same samples.

python -m benchmarks.throughput
"""

import argparse
import math

import torch

from benchmarks.timing import median_seconds, profile_of
from benchmarks.trainers import Task, ours, stock

WAYS = ("one at a time", "padded", "packed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=("small", "toy"), default="small")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="Also measure engine.compile.")
    options = parser.parse_args()
    task = Task.of(options.model, 2, pack_tokens=2048, packs=2, device=torch.device("cpu"), dtype=torch.float32)
    lengths = sorted(len(sample.ids) for pack in task.packs for sample in pack)
    print(f"A step: {task.total('tiles')} tiles, {task.total('supervised')} supervised tokens, lengths {lengths}")

    steps = {way: stock(task, way) for way in WAYS} | {"ours": ours(task)}
    steps |= {"ours, compiled": ours(task, compile=True)} if options.compile else {}
    losses = {name: step() for name, step in steps.items()}
    if not all(math.isclose(loss, losses["ours"], rel_tol=1e-5) for loss in losses.values()):
        raise SystemExit(f"The first step's losses differ: {losses}")
    seconds = median_seconds(steps, options.rounds)
    best = min(seconds[way] for way in WAYS)
    print("| Trainer | Tokens/s | Against the best stock | GFLOP/s that the model needs |\n|---|---|---|---|")
    for name, own in seconds.items():
        print(f"| {name} | {task.total('tokens') / own:,.0f} | {best / own:.2f} | {task.flops / own / 1e9:.0f} |")
    print(f"Our profile: {profile_of(steps['ours'], task.device)}")


if __name__ == "__main__":
    main()
