"""Times the epochs of a LoRA run on a model of InternVL2.5-1B's shape, with and without its ViT's outputs on disk.

    python -m benchmarks.vit_cache [--samples 2] [--precision bf16]

The weights are random. Each sample is a photo of 3 tiles, with a short question and answer.
"""

import argparse
import random
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText

from benchmarks.jobs import REFERENCE
from benchmarks.made_up import chat_row, jpeg, words, write_jsonl
from benchmarks.real_shapes import model_config
from internvl_train import api


def epoch_seconds(folder: Path, precision: str, cache_gib: float) -> tuple[list[float], list[float]]:
    """Return each epoch's time and loss. An epoch is one step."""
    overrides = {
        "output_dir": folder / f"run-{cache_gib}",
        "model.path": folder / "model",
        "data.sources": folder / "rows.jsonl",
        "data.workers": 0,
        "train.epochs": 3,
        "train.packs_per_step": 10**6,
        "train.merge_lora": False,
        "engine.precision": precision,
        "engine.vit_cache_gib": cache_gib,
    }
    reports: list[api.StepReport] = []
    with redirect_stdout(sys.stderr):
        api.train("finetune-lora", overrides, on_step=reports.append)
    return [report.metrics["seconds"] for report in reports], [report.loss for report in reports]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--precision", default="bf16")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        AutoModelForImageTextToText.from_config(model_config("1B"), dtype=torch.bfloat16).save_pretrained(
            folder / "model"
        )
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(REFERENCE / "model" / file, folder / "model")
        draws = random.Random(0)
        rows = []
        for number in range(options.samples):
            (folder / f"{number}.jpg").write_bytes(jpeg(896 + number, 448))
            rows.append(chat_row(words(draws, 3), words(draws, 10), image=f"{number}.jpg"))
        write_jsonl(folder / "rows.jsonl", rows)
        for label, cache_gib in (("without", 0), ("with", 50)):
            seconds, losses = epoch_seconds(folder, options.precision, cache_gib)
            print(f"{label} the cache: seconds {[round(value, 1) for value in seconds]}, losses {losses}", flush=True)


if __name__ == "__main__":
    main()
