"""Peak memory of a rank while a model is loaded, trained for two steps, checkpointed and saved. Linux only.

python -m benchmarks.sharding [--layers 16] [--stage 1] [--ranks 4]
"""

import argparse
import json
import re
import shutil
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from transformers import InternVLForConditionalGeneration

from benchmarks.jobs import REFERENCE, finish, start, write_config
from internvl_train.config import ModelConfig
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats.saving import save_model
from internvl_train.model.weight_map import stored_shapes

ENGINES = {
    "ddp": "engine.backend=ddp",
    "zero2": "engine.zero_stage=2",
    "zero3": "engine.zero_stage=3",
    "fsdp": "engine.backend=fsdp",
}
_WIDE_LLM = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 8}


def write_model(folder: Path, layers: int, shape: dict[str, int] = _WIDE_LLM) -> Path:
    """The tiny model with a large LLM, in random weights. They are fp32, as many CPUs only emulate bf16."""
    settings = json.loads((REFERENCE / "model" / "config.json").read_text())
    settings["llm_config"] |= shape | {"num_hidden_layers": layers, "max_window_layers": layers}
    shutil.copytree(REFERENCE / "model", folder / "shapes")
    (folder / "shapes" / "config.json").write_text(json.dumps(settings))
    blueprint = read_blueprint(ModelConfig(path=str(folder / "shapes")))
    with torch.device("meta"):
        model = InternVLForConditionalGeneration(blueprint.config)
    shapes = stored_shapes(model)
    tensors = (torch.randn(size) * 0.02 for size in shapes.values())
    save_model(model, shapes, tensors, torch.float32, blueprint, 1, folder / "model")
    print(f"{model.num_parameters() / 1e9:.2f}B parameters: {model.num_parameters() * 4 / 1e9:.2f} GB")
    return folder / "model"


def peak_gigabytes(config: Path, ranks: int, *overrides: str) -> tuple[float, float]:
    """Of the largest rank: resident, mapped files included, and private. The second is sampled every 10 ms."""
    job, peaks = start(config, ranks, *overrides), Counter[str]()
    while job.poll() is None:
        with suppress(psutil.Error, OSError):
            for rank in psutil.Process(job.pid).children() if ranks > 1 else [psutil.Process(job.pid)]:
                status = Path(f"/proc/{rank.pid}/status").read_text()
                peaks |= Counter({key: int(size) for key, size in re.findall(r"(VmHWM|RssAnon):\s+(\d+)", status)})
        time.sleep(0.01)
    finish(job, config)
    shutil.rmtree(config.with_name("run"))
    return peaks["VmHWM"] * 1024 / 1e9, peaks["RssAnon"] * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--stage", type=float, default=1)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=["ddp", "zero3", "fsdp"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = write_model(folder, options.layers)
        train = {"stage": options.stage, "max_steps": 2, "save_steps": 1, "packs_per_step": 1}
        config = write_config(folder, 1, train=train, engine={"activation_checkpointing": True})
        print("Peak GB of a rank: resident / private")
        for engine in options.engines:
            overrides = [ENGINES[engine], "data.workers=0", "data.max_tiles=1", "train.stall_limit=1h"]
            tiny, large = (
                peak_gigabytes(config, options.ranks, *overrides, *more) for more in ([], [f"model.path={model}"])
            )
            print(
                f"{engine}: {large[0]:.2f} / {large[1]:.2f}; with the tiny model {tiny[0]:.2f} / {tiny[1]:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
