"""Stage 1 samples a second on the CPU, beside ms-swift, on one model and the same samples.

python3 -m venv /tmp/swift && /tmp/swift/bin/pip install ms-swift==4.6.0 torchvision
python -m benchmarks.peer /tmp/swift/bin/swift META --max-tiles 1

META has one JSONL source of chats with one image each. Both sides run their own command for two epochs of its first
rows. The second epoch is timed, which leaves out starting, warming up and saving.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.jobs import our_program
from benchmarks.made_up import TOKENIZER
from internvl_train.config import ModelConfig, read_meta
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats.loading import load_model
from internvl_train.model.formats.saving import save_model
from internvl_train.model.weight_map import stored_shapes

SAMPLES_PER_STEP = 8


@dataclass
class Trial:
    folder: Path
    root: str
    samples: int
    max_tiles: int
    # Each side's way to say what trains. By default that is the projector.
    train: dict[str, Any] = field(default_factory=lambda: {"stage": 1})
    swift_options: str = "--tuner_type full --freeze_llm true --freeze_vit true --freeze_aligner false"

    def steps_ends(self, command: list[str], log: Path, **variables: str) -> list[float]:
        """When each step's line appeared in the trainer's own log."""
        ends: list[float] = []
        with (self.folder / "output.txt").open("w") as output:
            job = subprocess.Popen(command, env=os.environ | variables, stdout=output, stderr=output)
            while job.poll() is None:
                logged = log.read_text().count('"grad_norm"') if log.exists() else 0
                ends += [time.monotonic()] * (logged - len(ends))
                time.sleep(0.05)
        if job.returncode:
            sys.exit((self.folder / "output.txt").read_text())
        return ends

    def ours(self, pack_tokens: int, with_onednn: bool = True) -> float:
        run = Path(tempfile.mkdtemp(dir=self.folder))
        source = {"annotation": str(self.folder / "rows.jsonl"), "root": self.root}
        data = {"sources": {"s": source}, "max_tiles": self.max_tiles, "pack_tokens": pack_tokens, "workers": 1}
        config = {"output_dir": str(run), "model": {"path": str(self.folder / "model")}}
        config |= {
            "data": data | {"cache_dir": str(self.folder)},
            "train": self.train | {"packs_per_step": 1, "epochs": 2},
        }
        (self.folder / "config.json").write_text(json.dumps(config))
        command = [sys.executable, *our_program(with_onednn), "train", str(self.folder / "config.json")]
        ends, lines = self.steps_ends(command, run / "metrics.jsonl"), (run / "metrics.jsonl").read_text().splitlines()
        first_epochs_end = list(accumulate(json.loads(line)["samples"] for line in lines)).index(self.samples)
        return self.samples / (ends[-1] - ends[first_epochs_end])

    def swift(self, program: str, batch: int, more: str) -> float:
        run, accumulated = Path(tempfile.mkdtemp(dir=self.folder)), max(1, SAMPLES_PER_STEP // batch)
        settings = f"""--check_model false --report_to none --use_cpu true --torch_dtype float32 {self.swift_options}
            --gradient_checkpointing false --vit_gradient_checkpointing false
            --num_train_epochs 2 --logging_steps 1 --save_strategy no --add_version false
            --per_device_train_batch_size {batch} --gradient_accumulation_steps {accumulated} {more}"""
        paths = {"--model": self.folder / "model", "--dataset": self.folder / "rows.jsonl", "--output_dir": run}
        command = [program, "sft", *settings.split(), *(str(word) for pair in paths.items() for word in pair)]
        variables = {"USE_HF": "1", "HF_HUB_OFFLINE": "1", "ROOT_IMAGE_DIR": self.root}
        ends, steps = (
            self.steps_ends(command, run / "logging.jsonl", **variables),
            -(-self.samples // (batch * accumulated)),
        )
        return self.samples / (ends[2 * steps - 1] - ends[steps - 1])

    def swift_sides(self, program: str, settings: list[str]) -> dict[str, Callable[[], float]]:
        """Each setting is a batch size, with any options after it."""
        sides: dict[str, Callable[[], float]] = {}
        for setting in settings:
            batch, _, more = setting.partition(" ")
            sides[f"ms-swift, batch {setting}"] = partial(self.swift, program, int(batch), more)
        return sides


def median_rates(sides: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Run the sides in turn."""
    rates: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side, rate in sides.items():
            rates[side].append(rate())
            print(f"{side}: {rates[side][-1]:.2f} samples/s", flush=True)
    return {side: median(side_rates) for side, side_rates in rates.items()}


def write_model(folder: Path, max_tiles: int) -> None:
    blueprint = read_blueprint(ModelConfig(vision="facebook/dinov2-small", llm=TOKENIZER, tile_size=112))
    model = load_model(blueprint, torch.float32)
    shapes, tensors = stored_shapes(model), model.state_dict()
    save_model(model, shapes, (tensors[name] for name in shapes), torch.float32, blueprint, max_tiles, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("swift")
    parser.add_argument("meta", type=Path)
    parser.add_argument("--max-tiles", type=int, default=1)
    parser.add_argument("--samples", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pack-tokens", type=int, default=1024)
    parser.add_argument("--try", dest="settings", nargs="+", default=["8"], help="Batch sizes, each with any options.")
    options = parser.parse_args()
    (source,) = read_meta(options.meta).values()
    with tempfile.TemporaryDirectory() as name, Path(source.annotation[0]).open(encoding="utf-8") as rows:
        trial = Trial(Path(name), str(Path(source.root or ".").absolute()), options.samples, options.max_tiles)
        (trial.folder / "rows.jsonl").write_text("".join(islice(rows, options.samples)), encoding="utf-8")
        write_model(trial.folder / "model", options.max_tiles)
        sides: dict[str, Callable[[], float]] = {"ours": partial(trial.ours, options.pack_tokens)}
        sides |= trial.swift_sides(options.swift, options.settings)
        ours, *others = median_rates(sides, options.rounds).values()
    print(f"Medians: {ours:.2f} against {max(others):.2f} at best, {ours / max(others):.2f} times")


if __name__ == "__main__":
    main()
