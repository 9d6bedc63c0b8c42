"""Scores a short supervised run on Fashion-MNIST, then MPO on its own pairs, beside as many more supervised steps.

    apt-get install dataset-fashion-mnist
    python -m benchmarks.preferring FOLDER

Both go on with the same new photos, parts and learning rate. The same command goes on where it stopped.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.fashion import SEEDS, photos, stage_1
from benchmarks.made_up import write_jsonl
from internvl_train import api

TILE_SIZE = 56
FIRST_PHOTOS = 1280
FIRST_STEPS = 80
NEW_PHOTOS = 640
FURTHER_STEPS = 40
FURTHER_RATE = 3e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    rows = photos(folder, "train", FIRST_PHOTOS + NEW_PHOTOS)
    first = str(write_jsonl(folder / "first.jsonl", rows[:FIRST_PHOTOS]))
    new = str(write_jsonl(folder / "new.jsonl", rows[FIRST_PHOTOS:]))
    test = str(write_jsonl(folder / "test.jsonl", photos(folder, "t10k", 500)))

    def go_on(start: Path, sources: str, objective: str, seed: int) -> Path:
        config = stage_1(folder / f"{objective}-{seed}", sources, FURTHER_STEPS, seed, TILE_SIZE)
        config["model"] = {"path": str(start)}
        return api.train(config, {"train.objective": objective, "train.learning_rate": FURTHER_RATE}).model

    print("| Seed | Pairs | Before | After MPO | After more supervised steps |\n" + "|---" * 5 + "|")
    for seed in SEEDS:
        with redirect_stdout(sys.stderr):
            start = api.train(stage_1(folder / f"start-{seed}", first, FIRST_STEPS, seed, TILE_SIZE)).model
            made = api.pairs(start, new, folder / f"pairs-{seed}", seed=seed, max_new_tokens=6)
            models = [start, go_on(start, str(made.meta), "mpo", seed), go_on(start, new, "supervised", seed)]
            scores = [f"{api.evaluate(model, test).scores()['exact_match']:.1%}" for model in models]
        print(f"| {seed} | {made.pairs.total()} | {' | '.join(scores)} |", flush=True)


if __name__ == "__main__":
    main()
