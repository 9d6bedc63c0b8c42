"""Kills a three-stage run at random moments, and checks that it ends as if nothing had happened.

python -m benchmarks.soak [--kills 30] [--ranks 2] [--seed 0] [KEY=VALUE ...]
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.jobs import finish, kill, start, write_config

STAGES = {"warmup": 1, "vit": 1.5, "tune": 2}
STEPS, SAVE_STEPS = 60, 3


def steps_logged(run: Path) -> int:
    return sum(file.read_bytes().count(b"\n") for file in run.glob("*/metrics.jsonl"))


def steps_saved(run: Path) -> int:
    found = ([int(path.name[5:]) for path in (run / name).glob("checkpoints/step-*")] for name in STAGES)
    return sum(max(steps, default=0) for steps in found)


def drafts(run: Path, name: str) -> set[Path]:
    return set(run.glob(f"*/{name}.*.partial"))


def moments(run: Path, kills: int, chance: random.Random) -> list[tuple[str, Callable[[], Callable[[], bool]]]]:
    """In the run's order. Each has a function that is called at the launch, and returns the test of its moment."""

    def in_a_step(step: int) -> Callable[[], bool]:
        step = max(step, steps_logged(run) + 1)
        return lambda: steps_logged(run) >= step

    def in_a_save(step: int, name: str) -> Callable[[], bool]:
        left_over = drafts(run, name)
        return lambda: (
            steps_logged(run) >= step and (bool(drafts(run, name) - left_over) or steps_logged(run) > step + 9)
        )

    def while_starting(seconds: float) -> Callable[[], bool]:
        launched = time.monotonic()
        log = run.with_name("log.txt")
        return lambda: time.monotonic() > launched + seconds or "tokens/s" in log.read_text()

    chosen = [(STEPS * number, "model save", partial(in_a_save, STEPS * number, ".model")) for number in (1, 2, 3)]
    for step in chance.choices(range(len(STAGES) * STEPS - 3 * SAVE_STEPS), k=max(0, kills - len(chosen))):
        kinds = {
            "step": partial(in_a_step, step),
            "checkpoint save": partial(in_a_save, step, "checkpoints/.step-*"),
            "start": partial(while_starting, chance.uniform(4, 12)),
        }
        (kind,) = chance.choices(list(kinds), weights=(2, 2, 1))
        chosen.append((step, kind, kinds[kind]))
    return [(kind, moment) for _, kind, moment in sorted(chosen, key=lambda one: one[0])[:kills]]


def differences(run: Path, expected: Path) -> list[str]:
    untimed = dict.fromkeys(("seconds", "data_seconds", "mfu"), 0)

    def metrics(folder: Path) -> list[dict[str, float]]:
        return [json.loads(line) | untimed for line in (folder / "metrics.jsonl").read_text().splitlines()]

    found = [f"{path} was left behind" for path in run.rglob("*") if path.match("*.partial") or path.match("damaged-*")]
    for name in STAGES:
        if metrics(run / name) != metrics(expected / name):
            found.append(f"{name}: the metrics differ")
        for file in ("model/model.safetensors", f"checkpoints/step-{STEPS}/checkpoint.json"):
            if (run / name / file).read_bytes() != (expected / name / file).read_bytes():
                found.append(f"{name}: {file} differs")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    chance, hits = random.Random(options.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train = {"max_steps": STEPS, "save_steps": SAVE_STEPS, "packs_per_step": 4, "drop_path": 0.3}
        stages = [{"name": name, "train": {"stage": stage}} for name, stage in STAGES.items()]
        config, run = write_config(folder, 20, train=train | {"learning_rate": 1e-3}, stages=stages), folder / "run"
        launch = partial(start, config, options.ranks, *options.overrides)
        finish(launch(f"output_dir={folder / 'expected'}"), config)

        for kind, moment in moments(run, options.kills, chance):
            saved, job = steps_saved(run), launch()
            has_come = moment()
            while not has_come() and job.poll() is None:
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 0.05 if kind == "step" else 0.004))
            if job.poll() is not None:
                finish(job, config)
                break
            kill(job)
            half_written = ", ".join(sorted({path.name.split(".")[1] for path in run.rglob("*.partial")}))
            hits.update([kind, *(["left half-written files"] if half_written else [])])
            print(
                f"Killed in a {kind}: {steps_logged(run)} steps done, {steps_saved(run)} saved. {half_written}",
                flush=True,
            )
            if steps_saved(run) < saved:
                sys.exit("A checkpoint was lost.")
        finish(launch(), config)
        if found := differences(run, folder / "expected"):
            sys.exit("\n".join(found))
    print(f"Kills: {dict(hits)}. Weights, Adam's moments and metrics are those of the undisturbed run, bit for bit.")


if __name__ == "__main__":
    main()
