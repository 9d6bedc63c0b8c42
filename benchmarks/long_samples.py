"""Sequence parallelism: what the 8B needs for a sample of 128,000 tokens, by tracing, and what CPU ranks really take.

python -m benchmarks.long_samples trace measure
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.jobs import write_config
from benchmarks.made_up import write_jsonl
from benchmarks.real_shapes import model_config
from benchmarks.sharding import peak_gigabytes, write_model
from internvl_train import api
from internvl_train.config import load_stages
from internvl_train.data.plan.plan import PackSize
from internvl_train.report.memory_advice import memory_advice

# This is a video of 480 frames.
_LONG_SAMPLE = PackSize(tokens=128_000, tiles=480, supervised=2000)
_NARROW_LLM = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 4}


def trace(folder: Path) -> None:
    config_file = write_config(folder, 1)
    print("The 8B in stage 2, with FSDP2 on 8 GPUs of 80 GiB")
    for group_size in (1, 2, 4, 8):
        overrides = ["engine.backend=fsdp", "engine.shard_group_size=8", f"engine.sequence_parallel={group_size}"]
        (stage,) = load_stages(config_file, overrides)
        advice = memory_advice(stage.config, model_config("8B"), _LONG_SAMPLE, _LONG_SAMPLE, 8, 80)
        verdict = "fits" if advice.fits else f"does not fit; try {advice.settings_that_fit[-1].settings}"
        print(f"{group_size}: {advice.bytes / 2**30:.1f} GiB, recomputing {advice.recomputes}: {verdict}")


def measure(folder: Path) -> None:
    """A rank's activations are its peak private memory on one long sample, less that on a short one."""
    model = write_model(folder, layers=16, shape=_NARROW_LLM)
    config = write_config(folder, 1, train={"max_steps": 1, "stall_limit": "1h"})
    content = json.loads(config.read_text())
    content["data"] |= {"pack_tokens": 16384, "workers": 0}
    content |= {"model": {"path": str(model)}, "engine": {"backend": "ddp", "activation_checkpointing": False}}
    for ranks in (1, 2, 4):
        peaks = []
        estimates = []
        for characters in (8, 6000):
            rows = write_jsonl(folder / "rows.jsonl", [{"question": "1 " * (characters // 2), "answer": "One."}])
            content["data"]["sources"] = str(rows)
            config.write_text(json.dumps(content))
            overrides = [f"engine.sequence_parallel={ranks}", "engine.precision=fp32"]
            plan = api.plan(config, overrides, world_size=ranks)
            estimates.append(plan.stages[0].memory.bytes / 1e9)
            peaks.append(peak_gigabytes(config, ranks, *overrides)[1])
        measured, estimated = peaks[1] - peaks[0], estimates[1] - estimates[0]
        print(f"{ranks} ranks, {plan.tokens:,} tokens: {measured:.2f} GB, and estimated {estimated:.2f}", flush=True)


def main() -> None:
    parts = {"trace": trace, "measure": measure}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
