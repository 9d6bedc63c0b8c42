"""Times a resume at step 10 and at step 100,000 of one plan: from the command to its first finished step.

python -m benchmarks.resuming
"""

import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.jobs import finish, kill, start, write_config

EARLY, LATE, REPEATS = 10, 100_000, 5


def train_until(step: int, config: Path, run: Path, overrides: list[str]) -> float:
    started, job = time.monotonic(), start(config, 1, f"output_dir={run}", *overrides)
    while not (run / "checkpoints" / f"step-{step}").exists():
        if job.poll() is not None:
            finish(job, config)
            raise SystemExit(f"The run ended without a checkpoint of step {step}.")
        time.sleep(0.002)
    seconds = time.monotonic() - started
    kill(job)
    for path in (run / "checkpoints").glob("step-*"):
        if int(path.name.removeprefix("step-")) > step:
            shutil.rmtree(path)
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train = {"max_steps": LATE + 1000, "packs_per_step": 8, "save_steps": 1, "keep_checkpoints": 1000}
        config = write_config(folder, 100_000, train=train)
        early, late = folder / "early", folder / "late"
        # A branch gets there without training for hours. Its metrics are then filled up to their real length.
        branch = [f"branch.checkpoint={early}/checkpoints/step-{EARLY}", f"branch.skip_steps={EARLY + 1}-{LATE - 1}"]
        train_until(EARLY, config, early, [])
        train_until(LATE, config, late, branch)
        line = json.loads((late / "metrics.jsonl").read_text().splitlines()[0])
        lines = (json.dumps(line | {"step": step}) + "\n" for step in range(1, LATE + 1))
        (late / "metrics.jsonl").write_text("".join(lines))

        seconds: dict[int, list[float]] = {EARLY: [], LATE: []}
        for _ in range(REPEATS):
            for step, run, overrides in ((EARLY, early, []), (LATE, late, branch)):
                seconds[step].append(train_until(step + 1, config, run, overrides))
                assert f"Resuming after step {step:,}." in (folder / "log.txt").read_text()
                shutil.rmtree(run / "checkpoints" / f"step-{step + 1}")
    for step, times in seconds.items():
        print(f"After step {step:,}: {statistics.median(times):.2f} s (from {min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main()
