"""Fine-tunes on Fashion-MNIST under several batch sizes and rates, from which the fine-tuning defaults were chosen.

    apt-get install dataset-fashion-mnist tuxpaint-stamps-default
    python -m benchmarks.fine_tuning FOLDER

The starting model stands in for a released one: DINOv2-small and SmolLM2-135M, with a projector that has learned
the captions of Tux Paint's stamps. The same command goes on where it stopped.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

from benchmarks.made_up import TOKENIZER, write_jsonl
from examples.fashion_mnist import convert
from internvl_train import api

STAMPS = Path("/usr/share/tuxpaint/stamps")
FASHION = Path("/usr/share/datasets/fashion-mnist")
TEST_PHOTOS = 400
STAMPS_TO_REMEMBER = 48
COMMON = {"data.max_tiles": 1, "data.workers": 0}


class Trial(NamedTuple):
    config: str
    samples: int
    samples_per_step: int
    learning_rate: float


TRIALS = [
    *(Trial("finetune-lora", 600, 16, rate) for rate in (4e-5, 2e-4, 4e-4, 1e-3)),
    Trial("finetune-lora", 600, 96, 2e-4),
    *(Trial("finetune", 600, step, 4e-5) for step in (16, 96)),
    *(Trial("finetune-lora", 4800, 96, rate) for rate in (4e-5, 2e-4)),
    Trial("finetune-lora", 4800, 480, 2e-4),
]


def starting_model(folder: Path) -> Path:
    captioned = [image for image in sorted(STAMPS.rglob("*.png")) if image.with_suffix(".txt").exists()]
    rows = (
        {"image": str(image), "caption": image.with_suffix(".txt").read_text(encoding="utf-8").splitlines()[0]}
        for image in captioned
    )
    config = {
        "output_dir": str(folder / "start"),
        "model": {"vision": "facebook/dinov2-small", "llm": TOKENIZER, "tile_size": 56},
        "data": {"sources": str(write_jsonl(folder / "stamps.jsonl", rows)), "pack_tiles": 16},
        "train": {"stage": 1, "epochs": 3, "packs_per_step": 1, "learning_rate": 1e-3},
        "engine": {"precision": "bf16"},
    }
    return api.train(config, COMMON).model


def loss_on_stamps(model: Path, folder: Path) -> float:
    """Return the loss on some of what the starting model had learned, which shows how much a fine-tune forgets."""
    stamps = {"stamps": {"annotation": str(folder / "stamps.jsonl"), "max_samples": STAMPS_TO_REMEMBER}}
    config = {
        "output_dir": str(model.with_name("on-stamps")),
        "model": {"path": str(model)},
        "data": {"sources": stamps, "validation": stamps, "pack_tiles": STAMPS_TO_REMEMBER},
        "train": {"stage": 1, "max_steps": 1, "learning_rate": 0, "llm_lora_rank": 1, "merge_lora": False},
    }
    return float(api.train(config, COMMON | {"train.freeze": ["embeddings"]}).stages[0].metrics["validation_loss"])


def run_trial(trial: Trial, model: Path, folder: Path) -> api.StageResult:
    overrides = {
        "output_dir": str(folder / "-".join(map(str, trial))),
        "model.path": str(model),
        "data.sources": {"photos": {"annotation": str(folder / "train.jsonl"), "root": str(folder / "train")}},
        "data.sources.photos.max_samples": trial.samples,
        "data.validation": str(folder / "t10k.json"),
        # A sample is one tile. The gradient is the same in any packs, and one process runs large ones sooner.
        "data.pack_tiles": trial.samples_per_step,
        "train.packs_per_step": 1,
        "train.learning_rate": trial.learning_rate,
        "train.metrics": ["exact_match"],
        "train.save_steps": 10**6,
        # A released model's grounding tokens are trained, so LoRA leaves its embeddings alone.
        "train.freeze": ["vision", "projector", "embeddings"] if trial.config == "finetune-lora" else ["vision"],
        "train.merge_lora": False,
    }
    return api.train(trial.config, COMMON | overrides).stages[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    for split, count in (("train", max(trial.samples for trial in TRIALS)), ("t10k", TEST_PHOTOS)):
        if not (folder / f"{split}.json").exists():
            images = FASHION / f"{split}-images-idx3-ubyte.gz"
            convert(images, FASHION / f"{split}-labels-idx1-ubyte.gz", count, folder / split)
    with redirect_stdout(sys.stderr):
        model = starting_model(folder)
        starting_loss = loss_on_stamps(model, folder)
    print(f"The starting model's loss on stamps is {starting_loss:.2f}.\n")
    print("| Config | Samples | A step | Steps | Rate | Loss | Exact match | Loss on stamps |\n" + "|---" * 8 + "|")
    for trial in TRIALS:
        with redirect_stdout(sys.stderr):
            result = run_trial(trial, model, folder)
            stamps_loss = loss_on_stamps(result.model, folder)
        last = result.metrics
        settings = f"{trial.samples:,} | {trial.samples_per_step} | {last['step']} | {trial.learning_rate:.0e}"
        figures = f"{last['validation_loss']:.3f} | {last['validation_exact_match']:.1%} | {stamps_loss:.2f}"
        print(f"| `{trial.config}` | {settings} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
