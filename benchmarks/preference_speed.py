"""MPO's pairs a second and peak memory, beside TRL's, on one model and the same image-heavy pairs.

    tests/outside/install.sh .outside
    python -m benchmarks.preference_speed [--precision bf16] [--without-onednn]

The clock starts once the model is loaded, and stops after the last step. So it includes the reference and the images.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.jobs import our_program
from benchmarks.made_up import TOKENIZER, chat_row, jpeg, words, write_jsonl
from internvl_train import api

PAIRS = 12
PAIRS_PER_STEP = 4
# With at most six tiles and a thumbnail, these become 7, 7, 5 and 3 tiles of 64 tokens.
_PHOTO_SIZES = [(1280, 853), (853, 1280), (1024, 1024), (896, 448)]
_IN_TRL = Path(__file__).absolute().parents[1] / "tests" / "outside" / "in_trl.py"


class Measurement(NamedTuple):
    seconds: float
    command_seconds: float
    peak_bytes: int


def write_model(folder: Path) -> Path:
    """Join DINOv2-small and SmolLM2-135M into one model, which TRL can load."""
    rows = write_jsonl(folder / "one.jsonl", [chat_row("Hello.", "Hello.", image="0.jpg")])
    config = {
        "output_dir": str(folder / "start"),
        "model": {"vision": "facebook/dinov2-small", "llm": TOKENIZER, "tile_size": 224},
        "data": {"sources": str(rows), "max_tiles": 6, "workers": 0},
        "train": {"stage": 1, "max_steps": 1, "packs_per_step": 1},
    }
    return api.train(config).model


def made_up_pairs(folder: Path) -> list[dict[str, Any]]:
    draws = random.Random(0)
    for number, size in enumerate(_PHOTO_SIZES):
        (folder / f"{number}.jpg").write_bytes(jpeg(*size))
    return [
        {
            "image": str(folder / f"{number % len(_PHOTO_SIZES)}.jpg"),
            "question": words(draws, 15),
            "chosen": words(draws, draws.randint(10, 60)),
            "rejected": words(draws, draws.randint(10, 60)),
        }
        for number in range(PAIRS)
    ]


def run_command(command: Sequence[Any]) -> tuple[list[tuple[float, str]], float, int]:
    """Return each line of output with the time when it came, the command's seconds, and its peak resident bytes."""
    started = time.monotonic()
    job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert job.stdout
    lines = [(time.monotonic(), line) for line in job.stdout]
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit("".join(line for _, line in lines))
    return lines, time.monotonic() - started, usage.ru_maxrss * 1024


def measure_ours(folder: Path, model: Path, precision: str, with_onednn: bool) -> Measurement:
    settings = {
        "output_dir": tempfile.mkdtemp(dir=folder),
        "model.path": model,
        "data.sources": folder / "pairs.jsonl",
        "data.max_tiles": 6,
        # A pack for each pair is nearest to TRL's best batch, and no worker holds memory outside the measured process.
        "data.pack_tiles": 7,
        "data.workers": 0,
        "train.samples_per_step": PAIRS_PER_STEP,
        "train.drop_path": 0,
        "engine.precision": precision,
    }
    program = our_program(with_onednn)
    overrides = [f"{key}={value}" for key, value in settings.items()]
    lines, command_seconds, peak_bytes = run_command([sys.executable, "-u", *program, "train", "mpo", *overrides])
    start = next(when for when, line in lines if "Running the starting model" in line)
    end = max(when for when, line in lines if re.match(r"mpo \d+/", line))
    return Measurement(end - start, command_seconds, peak_bytes)


def measure_trl(folder: Path, python: Path, orders: dict[str, Any], settings: dict[str, Any]) -> Measurement:
    accumulation = {"gradient_accumulation_steps": PAIRS_PER_STEP // settings["per_device_train_batch_size"]}
    (folder / "orders.json").write_text(json.dumps(orders | {"settings": settings | accumulation}, default=str))
    lines, command_seconds, peak_bytes = run_command([python, _IN_TRL, folder / "orders.json"])
    times = next(json.loads(line)["times"] for _, line in lines if line.startswith('{"logs"'))
    return Measurement(times[-1] - times[0], command_seconds, peak_bytes)


def print_row(name: str, measured: Measurement) -> None:
    figures = f"{PAIRS / measured.seconds:.3f} | {measured.command_seconds:.0f} s | {measured.peak_bytes / 2**30:.1f}"
    print(f"| {name} | {figures} GiB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--without-onednn", action="store_true", help="Also measure with stock's matrix products.")
    parser.add_argument("--batches", nargs="+", type=int, choices=(1, 2, 4), default=(1, 2), help="TRL's batch sizes.")
    parser.add_argument("--trl-python", type=Path, default=Path(".outside/trl/bin/python"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = made_up_pairs(folder)
        write_jsonl(folder / "pairs.jsonl", rows)
        with redirect_stdout(sys.stderr):
            model = write_model(folder)
        print("| Trainer | Pairs/s | Whole command | Peak memory |\n|---|---|---|---|")
        print_row("ours", measure_ours(folder, model, options.precision, with_onednn=True))
        if options.without_onednn:
            print_row("ours, without oneDNN", measure_ours(folder, model, options.precision, with_onednn=False))
        orders = {"model": model, "reference": model, "rows": rows}
        for batch in options.batches:
            settings = {"per_device_train_batch_size": batch, "bf16": options.precision == "bf16"}
            print_row(f"TRL, batches of {batch}", measure_trl(folder, options.trl_python, orders, settings))


if __name__ == "__main__":
    main()
