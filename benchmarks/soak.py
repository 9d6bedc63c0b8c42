"""Harms three-stage runs at random, and checks that each ends as if nothing had happened.

python -m benchmarks.soak [--faults 200] [--ranks 2] [--seed 0] [--only TEXT] [KEY=VALUE ...]

After each fault, the job must end by itself and leave no process, and the same command is run again. When a run
finishes, it is compared with an undisturbed one, and the next begins.
"""

import argparse
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.forked_job import ForkedJob, ForkedRank, import_trainer, wait_until
from benchmarks.soak_data import SECRET, STEPS_BY_STAGE, serve, write_run
from benchmarks.soak_faults import FAULTS, Fault, Victim, damage_cache, suits

# A job that takes longer has hung. This leaves time to finish the run, which a fault that comes too late allows.
SECONDS_TO_END = 180
SECONDS_FOR_WORKERS_TO_END = 10
# So often, the cache is damaged before a start. That counts as a fault.
SHARE_WITH_DAMAGED_CACHE = 0.15


class SoakFailure(Exception):
    pass


def require(is_true: bool, problem: str) -> None:
    if not is_true:
        raise SoakFailure(problem)


def steps_logged(stage_folder: Path) -> int:
    metrics = stage_folder / "metrics.jsonl"
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


def steps_saved(stage_folder: Path) -> int:
    return max((int(path.name.removeprefix("step-")) for path in stage_folder.glob("checkpoints/step-*")), default=0)


def compare(run: Path, expected: Path) -> None:
    """Require the same weights, moments and metrics, no skipped row, and nothing left behind."""
    untimed = dict.fromkeys(("seconds", "data_seconds", "mfu"), 0)

    def metrics(folder: Path) -> list[dict[str, float]]:
        return [json.loads(line) | untimed for line in (folder / "metrics.jsonl").read_text().splitlines()]

    for path in run.rglob("*"):
        require(not path.match("*.partial") and not path.match("damaged-*"), f"{path} was left behind")
    for name, steps in STEPS_BY_STAGE.items():
        require(metrics(run / name) == metrics(expected / name), f"{name}: the metrics differ")
        # The manifest has the SHA-256 of the weights and the moments.
        for file in ("model/model.safetensors", f"checkpoints/step-{steps}/checkpoint.json", "skipped.jsonl"):
            require(
                (run / name / file).read_bytes() == (expected / name / file).read_bytes(), f"{name}: {file} differs"
            )


@dataclass
class Soak:
    folder: Path
    arguments: list[str]
    world_size: int
    chance: random.Random
    faults: Counter[str] = field(default_factory=Counter)
    seconds_to_end: list[float] = field(default_factory=list)
    finished_runs: int = 0

    @property
    def run(self) -> Path:
        return self.folder / "run"

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def total(self, count: Callable[[Path], int]) -> int:
        return sum(count(self.run / name) for name in STEPS_BY_STAGE)

    def unfinished_stage(self) -> str | None:
        return next((name for name in STEPS_BY_STAGE if not (self.run / name / "model").exists()), None)

    def start(self, *overrides: str, prepare: Callable[[], None] = lambda: None) -> ForkedJob:
        return ForkedJob([*self.arguments, *overrides], self.world_size, self.log, prepare)

    def wait_for_end(self, job: ForkedJob) -> set[int]:
        """Return the ranks' exit statuses."""
        has_ended = wait_until(job.has_ended, SECONDS_TO_END)
        has_left_nothing = has_ended and wait_until(lambda: not job.processes(), SECONDS_FOR_WORKERS_TO_END)
        if not has_left_nothing:
            job.kill()
        require(has_ended, "the job has hung")
        require(has_left_nothing, "a process was left")
        require(SECRET not in self.log.read_text(), "the secret was printed")
        return set(job.statuses.values())

    def finish(self, *overrides: str) -> None:
        require(self.wait_for_end(self.start(*overrides)) == {0}, "an undisturbed job has failed")

    def strike(self, name: str, fault: Fault) -> None:
        """Start the command, harm it after a few new steps, and check how it ends."""
        saved_before = self.total(steps_saved)
        moment = self.total(steps_logged) + self.chance.randint(1, 3)
        job = self.start(*fault.overrides, prepare=fault.prepare)
        if not fault.is_at_start:
            wait_until(lambda: job.has_ended() or self.total(steps_logged) >= moment, SECONDS_TO_END)
        if job.has_ended():  # The run had fewer steps left, unless a stall limit was too short for this machine.
            require(self.wait_for_end(job) == {0} or "has stalled" in self.log.read_text(), "the job failed unharmed")
            return
        started_stages = [name for name in STEPS_BY_STAGE if steps_logged(self.run / name)]
        victim = Victim(job, self.folder, started_stages[-1] if started_stages else "", self.chance)
        with fault.harm(victim):
            struck_at = time.monotonic()
            statuses = self.wait_for_end(job)
            seconds = time.monotonic() - struck_at

        logged = self.total(steps_logged)
        saved = self.total(steps_saved)
        print(f"{name}: statuses {statuses} after {seconds:.1f} s, {logged} steps done, {saved} saved", flush=True)
        require(saved >= saved_before, "a checkpoint was lost")
        if statuses == {0}:  # The fault came too late to matter, and does not count.
            return
        self.faults[name] += 1
        require(statuses <= {0, *fault.statuses}, f"unexpected statuses {statuses}")
        if fault.must_save:
            require(saved == logged, "the last finished step was not saved")
            self.seconds_to_end.append(seconds)

    def harm_one_run(self, total_faults: int, names: list[str]) -> None:
        """Take one run to its end. The rows of each finished stage are hidden from then on."""
        hidden_rows: list[Path] = []
        while (stage := self.unfinished_stage()) and self.faults.total() < total_faults:
            for name in list(STEPS_BY_STAGE)[len(hidden_rows) : list(STEPS_BY_STAGE).index(stage)]:
                hidden_rows.append((self.folder / name / "rows.jsonl").rename(self.folder / name / "hidden"))
            if self.faults.total() + 1 < total_faults and self.chance.random() < SHARE_WITH_DAMAGED_CACHE:
                damage_cache(self.folder / "cache", self.chance)
                self.faults["cache damaged"] += 1
            name = self.chance.choice([name for name in names if suits(name, stage, steps_saved(self.run / stage) > 0)])
            self.strike(name, FAULTS[name])
        if self.unfinished_stage():
            self.finish()
        for path in hidden_rows:
            path.rename(path.with_name("rows.jsonl"))
        compare(self.run, self.folder / "expected")
        for path in [*self.run.rglob("*"), *(self.folder / "cache").rglob("*")]:
            require(not path.is_file() or SECRET.encode() not in path.read_bytes(), f"{path} holds the secret")
        self.finished_runs += 1
        shutil.rmtree(self.run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="Take only the faults that have this in their names.")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    import_trainer(uses_deepspeed="engine.backend=deepspeed" in options.overrides)
    # No `finally` cleans up here, as each forked rank unwinds through this function.
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    server, port = serve(folder)
    soak = Soak(folder, [str(write_run(folder, port)), *options.overrides], options.ranks, random.Random(options.seed))
    started_at = time.monotonic()
    try:
        soak.finish(f"output_dir={folder / 'expected'}")
        while soak.faults.total() < options.faults:
            soak.harm_one_run(options.faults, [name for name in FAULTS if options.only in name])
    except Exception as error:
        server.kill()
        print(f"{soak.log.read_text()}\nFailed in {folder}: {error}", file=sys.stderr)
        raise
    server.kill()
    shutil.rmtree(folder)

    for name, count in sorted(soak.faults.items()):
        print(f"{count:4}  {name}")
    print(f"{soak.faults.total()} faults in {soak.finished_runs} runs, in {time.monotonic() - started_at:.0f} s.")
    if seconds := soak.seconds_to_end:
        print(f"{len(seconds)} had to save: {statistics.median(seconds):.1f} s to the end, {max(seconds):.1f} at most.")
    print("Every run has the weights, Adam's moments and metrics of the undisturbed one, bit for bit.")


if __name__ == "__main__":
    forked_rank = None
    try:
        main()
    except ForkedRank as rank:
        forked_rank = rank
    if forked_rank:
        forked_rank.run()
