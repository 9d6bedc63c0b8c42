"""Fashion-MNIST and a small real model, for the benchmarks that show what a method does for a score."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.made_up import TOKENIZER
from examples.fashion_mnist import convert

SEEDS = (0, 1, 2)
SOURCE = Path("/usr/share/datasets/fashion-mnist")


def photos(folder: Path, split: str, count: int) -> list[dict[str, Any]]:
    """Return rows for the first photos of `train` or `t10k`, which are written into the folder if they are new."""
    images = folder / f"{split}-{count}"
    if not images.with_suffix(".json").exists():
        convert(SOURCE / f"{split}-images-idx3-ubyte.gz", SOURCE / f"{split}-labels-idx1-ubyte.gz", count, images)
    with images.with_suffix(".jsonl").open() as lines:
        return [row | {"image": str(images / row["image"])} for row in map(json.loads, islice(lines, count))]


def answer_of(row: dict[str, Any]) -> str:
    return str(row["conversations"][-1]["value"])


def stage_1(output_dir: Path, sources: Any, steps: int, seed: int, tile_size: int) -> dict[str, Any]:
    """Return the config in which a projector between DINOv2-small and SmolLM2-135M trains on 16 photos a step."""
    return {
        "output_dir": str(output_dir),
        "seed": seed,
        "model": {"vision": "facebook/dinov2-small", "llm": TOKENIZER, "tile_size": tile_size},
        "data": {"sources": sources, "max_tiles": 1, "pack_tiles": 16, "workers": 0},
        "train": {"stage": 1, "max_steps": steps, "packs_per_step": 1, "learning_rate": 1e-3, "warmup_steps": 5},
        "engine": {"precision": "bf16"},
    }
