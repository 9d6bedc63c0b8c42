"""The fewest GPUs on which each model and kind of run fits under DDP or FSDP2, by `plan`'s estimate."""

from pathlib import Path
from typing import Any

import torch

from benchmarks.real_shapes import model_config
from internvl_train.config import Config, DataConfig, ModelConfig, TrainConfig
from internvl_train.data.plan.plan import PackSize
from internvl_train.model.estimates.activation_memory import trace_activations
from internvl_train.model.estimates.sizes import ModelSizes
from internvl_train.train.engines import EngineLayout
from internvl_train.train.engines.layout_choice import Hardware
from internvl_train.train.memory_plan import MemoryPlan

MODELS = ("1B", "2B", "4B", "8B", "26B", "38B", "78B")
RUNS: dict[str, dict[str, Any]] = {
    "`finetune-lora`": {"llm_lora_rank": 16, "freeze": ["vision", "projector"]},
    "`finetune`": {"freeze": ["vision"]},
    "Stage 1": {"stage": 1},
    "Stage 1.5": {"stage": 1.5},
    "Stage 2": {"stage": 2},
}
GPU_GIBIBYTES = (80, 40, 24)
GPU_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)
PACK = PackSize(tokens=16384, tiles=48, supervised=4096)
# One image of 12 tiles and its thumbnail, with some text.
SAMPLE = PackSize(tokens=4096, tiles=13, supervised=512)


def fewest_gpus(model: str, train: dict[str, Any]) -> list[str]:
    """Return the count for each size of GPU."""
    config = Config(
        output_dir=Path(), model=ModelConfig(path=model), data=DataConfig(sources={}), train=TrainConfig(**train)
    )
    sizes = ModelSizes.of(model_config(model))
    activations = trace_activations(model_config(model), config, PACK, torch.bfloat16, native=True)

    def fits(gpus: int, gibibytes: int) -> bool:
        hardware = Hardware(gpus, min(gpus, 8), gibibytes * 2**30)
        layouts = [EngineLayout("ddp", torch.bfloat16), EngineLayout("fsdp", torch.bfloat16, shard_group_size=gpus)]
        plans = (MemoryPlan(config, sizes, activations, PACK, SAMPLE, layout, hardware) for layout in layouts)
        return any(plan.fits_every_sample for plan in plans)

    return [next((str(gpus) for gpus in GPU_COUNTS if fits(gpus, size)), "no") for size in GPU_GIBIBYTES]


if __name__ == "__main__":
    print(f"| Model | {' | '.join(RUNS)} |")
    print("|---" * (1 + len(RUNS)) + "|")
    for name in MODELS:
        cells = (" / ".join(fewest_gpus(name, train)) for train in RUNS.values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
