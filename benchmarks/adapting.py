"""Trains on a skewed mix of Fashion-MNIST, with and without `data.adaptive_mix`, and scores each category.

    apt-get install dataset-fashion-mnist
    python -m benchmarks.adapting FOLDER

The mix adapts to 50 probes of each category, and other photos are scored. The same command goes on where it stopped.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from benchmarks.fashion import SEEDS, answer_of, photos, stage_1
from benchmarks.made_up import write_jsonl
from internvl_train import api
from internvl_train.data.plan.stretches import stored_decisions

CLASSES = {
    "tops": ("t-shirt", "pullover", "coat", "shirt"),
    "shoes": ("sandal", "sneaker", "boot"),
    "others": ("trouser", "dress", "bag"),
}
TRAINING_PHOTOS = {"tops": 1500, "shoes": 100, "others": 1500}
PROBES = 50
TEST_PHOTOS = 200
STEPS = 125
ADAPTIVE = {"data.adaptive_mix.every": 25, "train.metrics": ["exact_match"], "train.best_by": None}


def by_category(folder: Path, name: str, rows: list[dict[str, Any]], parts: dict[str, slice]) -> dict[str, str]:
    """Write a part of each category's rows as a source of that name."""
    sources = {}
    for category, classes in CLASSES.items():
        of_category = [row for row in rows if answer_of(row) in classes]
        sources[category] = str(write_jsonl(folder / f"{name}-{category}.jsonl", of_category[parts[category]]))
    return sources


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    rows = photos(folder, "train", 6000)
    sources = by_category(folder, "train", rows, {name: slice(count) for name, count in TRAINING_PHOTOS.items()})
    probes = by_category(folder, "probes", rows, dict.fromkeys(CLASSES, slice(-PROBES, None)))
    test = by_category(folder, "test", photos(folder, "t10k", 1000), dict.fromkeys(CLASSES, slice(TEST_PHOTOS)))

    print(f"| Seed | Mix | {' | '.join(CLASSES)} | Mean | Factors on shoes |\n" + "|---" * 7 + "|")
    for seed in SEEDS:
        for mix, overrides in {"fixed": {}, "adaptive": ADAPTIVE | {"data.validation": probes}}.items():
            run = folder / f"{mix}-{seed}"
            with redirect_stdout(sys.stderr):
                result = api.evaluate(
                    api.train(stage_1(run, sources, STEPS, seed, tile_size=28), overrides).model, test
                )
            scores = " | ".join(f"{result.scores(name)['exact_match']:.1%}" for name in (*CLASSES, None))
            factors = [f"{decision.factors.get('shoes', 1):.1f}" for _, decision in stored_decisions(run / "plan")]
            print(f"| {seed} | {mix} | {scores} | {', '.join(factors)} |", flush=True)


if __name__ == "__main__":
    main()
