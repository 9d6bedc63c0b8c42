"""Counts the tokens that a larger LLM needs to reach a score, with progressive scaling and without.

    apt-get install dataset-fashion-mnist
    python examples/fashion_mnist.py data/scrambled --scramble
    python -m benchmarks.scaling FOLDER

It runs the shipped config `fashion_scaling` with three seeds. The same command goes on where it stopped.
"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import chain
from pathlib import Path
from typing import Any

from internvl_train import api
from internvl_train.train.log_files import METRICS, read_step_lines

SEEDS = (0, 1, 2)
TARGET = 0.65
SCORE = "validation_exact_match"
STAGES_BY_ARM = {
    "135M": ("stage1", "stage1.5"),
    "360M on its ViT": ("360m-stage1",),
    "360M on DINOv2's": ("control-stage1", "control-stage1.5"),
}


def tokens_to_target(lines: Sequence[dict[str, Any]]) -> str:
    tokens = 0
    for line in lines:
        tokens += line["tokens"]
        if line.get(SCORE, 0) >= TARGET:
            return f"{tokens:,}"
    return f"over {tokens:,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    print(
        f"| Seed | Model | Tokens until {TARGET:.0%} | All tokens | After stage 1 | At the end |\n" + "|---" * 6 + "|"
    )
    for seed in SEEDS:
        run = folder / f"seed-{seed}"
        with redirect_stdout(sys.stderr):
            api.train("fashion_scaling", {"seed": seed, "output_dir": str(run)})
        for arm, stages in STAGES_BY_ARM.items():
            lines_by_stage = [list(read_step_lines(run / stage / METRICS)) for stage in stages]
            lines = list(chain.from_iterable(lines_by_stage))
            tokens = f"{tokens_to_target(lines)} | {sum(line['tokens'] for line in lines):,}"
            print(f"| {seed} | {arm} | {tokens} | {lines_by_stage[0][-1][SCORE]:.1%} | {lines[-1][SCORE]:.1%} |")


if __name__ == "__main__":
    main()
