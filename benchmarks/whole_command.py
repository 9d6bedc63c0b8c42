"""The `train` command on JPEGs, with no setting: its time to the first step, and its speed beside the bare step's."""

import gc
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.jobs import REFERENCE, kill
from benchmarks.made_up import chat_row, jpeg, words, write_jsonl
from benchmarks.ours import Ours
from benchmarks.task import Task
from benchmarks.timing import median_seconds
from internvl_train.data.plan.plan import Plan
from internvl_train.model.blocks.kernels import using_kernels

PACKS_PER_STEP = 2
# The loader starts ahead, with two packs for each of its four workers. The first steps use those up.
UNTIMED_STEPS, TIMED_STEPS = 5, 8
# Photos, which become 13 tiles, 7 and 3, and a scanned page.
_PICTURES = [(1024, 768), (1280, 853), (896, 448), (1700, 2200)]


def write_inputs(task: Task, folder: Path) -> Path:
    model = folder / "model"
    task.new_model().save_pretrained(model)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(REFERENCE / "model" / name, model)
    for number, size in enumerate(_PICTURES):
        (folder / f"{number}.jpg").write_bytes(jpeg(*size))
    draws = random.Random(0)
    rows = (
        chat_row(words(draws, 5), words(draws, draws.randint(3, 40)), image=f"{draws.randrange(len(_PICTURES))}.jpg")
        for _ in range(2000)
    )
    sources = {"made up": {"annotation": str(write_jsonl(folder / "rows.jsonl", rows))}}
    config = {
        "model": {"path": str(model), "system_prompt": ""},
        "data": {"sources": sources, "cache_dir": str(folder / "cache")},
        # Without drop path, as the bare step runs.
        "train": {"stage": task.stage, "packs_per_step": PACKS_PER_STEP, "drop_path": 0},
        "engine": {"precision": "bf16"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


def time_steps(config: Path, output_dir: Path, steps: int, deadline: float) -> list[float]:
    """Return when each step ended, in seconds from the command's start. The run is then killed, and saves nothing."""
    command = [sys.executable, "-m", "internvl_train", "train", str(config), f"output_dir={output_dir}"]
    caches = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
    environment = os.environ | {name: str(config.with_name(cache)) for name, cache in caches.items()}
    metrics = output_dir / "metrics.jsonl"
    log = config.with_name("log.txt")
    ends: list[float] = []
    started = time.monotonic()
    with log.open("w") as output:
        job = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    while len(ends) < steps and job.poll() is None and time.monotonic() < deadline:
        time.sleep(0.002)
        done = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        ends += [time.monotonic() - started] * (done - len(ends))
    if job.poll() is None:
        kill(job)
    if len(ends) < steps or "The fast path" in log.read_text():
        print(log.read_text())
    return ends[:steps]


def time_bare_steps(task: Task, plan: Plan) -> float:
    """Return the seconds that the timed steps take on packs of the same sizes, which are in memory already."""
    numbers = range(1, UNTIMED_STEPS + TIMED_STEPS + 1)
    entries = [plan.pack_entries(step, slot) for step in numbers for slot in range(PACKS_PER_STEP)]
    ours = Ours(replace(task, entries=entries))
    with using_kernels(ours.kernels):
        engine = ours.engine()
        steps = [ours.stepper(engine, first, PACKS_PER_STEP) for first in range(0, len(entries), PACKS_PER_STEP)]
        for step in steps[:UNTIMED_STEPS]:  # As in the command: cuDNN takes its time over each new count of tiles.
            step()
        seconds = median_seconds({"steps": lambda: [step() for step in steps[UNTIMED_STEPS:]]}, rounds=1)["steps"]
    engine.close()
    return seconds


def compare(task: Task, deadline: float) -> bool:
    """Print the figures, and return whether there was time for all of them."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = write_inputs(task, folder)
        gc.collect()
        torch.cuda.empty_cache()
        cold = time_steps(config, folder / "cold", 1, deadline)
        warm = time_steps(config, folder / "warm", UNTIMED_STEPS + TIMED_STEPS, deadline)
        for cache, ends in (("an empty", cold), ("a warm", warm)):
            first = f"after {ends[0]:.0f} s" if ends else "not reached"
            print(f"{task.title}, `train` on JPEGs: first step {first}, with {cache} compile cache.", flush=True)
        if len(warm) < UNTIMED_STEPS + TIMED_STEPS:
            return False
        whole = warm[-1] - warm[UNTIMED_STEPS - 1]
        bare = time_bare_steps(task, Plan(folder / "warm" / "plan"))
    print(f"Its steps take {whole / bare - 1:+.1%} beside the bare step's ({whole / TIMED_STEPS:.3f} s each).")
    return bool(cold)
