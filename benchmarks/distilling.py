"""Scores stage 1 on a small random ViT, before and after it is distilled from DINOv2-small.

    apt-get install dataset-fashion-mnist
    python -m benchmarks.distilling FOLDER

Each photo lies at a random place on a larger canvas: on centred ones, a random ViT does about as well as DINOv2.
Distillation sees a folder of photos without their labels. The same command goes on where it stopped.
"""

import argparse
import random
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import InternVLVisionConfig, InternVLVisionModel

from benchmarks.fashion import SEEDS, photos, stage_1
from benchmarks.made_up import write_jsonl
from internvl_train import api

CANVAS_SIZE = 42
TILE_SIZE = 56
STAGE_1_STEPS = 100
DISTILLATION = {
    "train.objective": "distill",
    "train.teacher": "facebook/dinov2-small",
    "train.max_steps": 2500,
    "train.warmup_steps": 100,
    "train.learning_rate": 3e-3,
    "data.pack_tiles": 32,
}


def shifted_photos(folder: Path, split: str, count: int) -> list[dict[str, Any]]:
    draws = random.Random(0)
    shifted = folder / f"shifted-{split}"
    shifted.mkdir(parents=True, exist_ok=True)
    rows = photos(folder, split, count)
    for number, row in enumerate(rows):
        with Image.open(row["image"]) as photo:
            canvas = Image.new("L", (CANVAS_SIZE, CANVAS_SIZE))
            room = CANVAS_SIZE - photo.width
            canvas.paste(photo, (draws.randint(0, room), draws.randint(0, room)))
        row["image"] = str(shifted / f"{number}.png")
        canvas.save(row["image"])
    return rows


def random_vit(folder: Path, seed: int) -> str:
    if not folder.exists():
        torch.manual_seed(seed)
        config = InternVLVisionConfig(
            hidden_size=128,
            intermediate_size=512,
            num_hidden_layers=4,
            num_attention_heads=4,
            image_size=(TILE_SIZE, TILE_SIZE),
            layer_scale_init_value=1.0,
        )
        InternVLVisionModel(config).save_pretrained(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    rows = shifted_photos(folder, "train", 9000)
    unlabelled = str(Path(rows[0]["image"]).parent)
    labelled = str(write_jsonl(folder / "labelled.jsonl", rows))
    test = str(write_jsonl(folder / "test.jsonl", shifted_photos(folder, "t10k", 500)))

    def score_of(vit: str, name: str, seed: int) -> float:
        config = stage_1(folder / f"{name}-{seed}", labelled, STAGE_1_STEPS, seed, TILE_SIZE)
        return api.evaluate(api.train(config, {"model.vision": vit}).model, test).scores()["exact_match"]

    print("| Seed | Last distillation loss | Stage 1 on the random ViT | On the distilled one |\n" + "|---" * 4 + "|")
    for seed in SEEDS:
        with redirect_stdout(sys.stderr):
            vit = random_vit(folder / f"vit-{seed}", seed)
            config = stage_1(folder / f"distill-{seed}", unlabelled, STAGE_1_STEPS, seed, TILE_SIZE)
            distilled = api.train(config, DISTILLATION | {"model.vision": vit})
            before = score_of(vit, "before", seed)
            after = score_of(str(distilled.model), "after", seed)
        print(f"| {seed} | {distilled.stages[0].metrics['loss']:.3f} | {before:.1%} | {after:.1%} |", flush=True)


if __name__ == "__main__":
    main()
