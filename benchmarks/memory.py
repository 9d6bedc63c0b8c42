"""The memory that training says it will need, beside a rank's measured peak on the CPU. Linux only.

python -m benchmarks.memory

The peak is of private memory, less that of the same run with a tiny model.
"""

import json
import os
import random
import re
import tempfile
from pathlib import Path

from benchmarks.jobs import REFERENCE, write_config
from benchmarks.made_up import TOKENIZER, chat_row, jpeg, words, write_jsonl
from benchmarks.sharding import peak_gigabytes

RECOMPUTE = "engine.activation_checkpointing=true"
RUNS = [
    (1, "train.stage=1"),
    (1, "train.stage=2"),
    (1, f"train.stage=2 {RECOMPUTE}"),
    (2, "train.stage=2 engine.backend=ddp engine.recompute_llm_layers=15"),
    (2, "train.stage=2 engine.backend=fsdp"),
    (2, "train.stage=2 engine.backend=deepspeed engine.zero_stage=1"),
    (2, f"train.stage=2 engine.zero_stage=3 {RECOMPUTE}"),
]


def main() -> None:
    # As a GPU's figure for allocated memory does, this leaves out what the allocator keeps for later.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**17)
    with tempfile.TemporaryDirectory() as name:
        folder, draws = Path(name), random.Random(0)
        (folder / "photo.jpg").write_bytes(jpeg(640, 480))
        rows = (chat_row(words(draws, 30), words(draws, 20), image="photo.jpg") for _ in range(40))
        sources = {"made up": {"annotation": str(write_jsonl(folder / "rows.jsonl", rows))}}
        data = {
            "sources": sources,
            "max_tiles": 6,
            "pack_tokens": 768,
            "workers": 0,
            "cache_dir": str(folder / "cache"),
        }
        model = {"vision": "facebook/dinov2-small", "llm": TOKENIZER, "tile_size": 112}
        config = write_config(folder, 1, model=model, data=data, train={"max_steps": 1})
        tiny = f"model={json.dumps({'path': str(REFERENCE / 'model'), 'vision': None, 'llm': None, 'tile_size': None})}"
        print("| Ranks | Settings | Estimated GiB | Measured |\n|---|---|---|---|")
        for ranks, settings in RUNS:
            overrides = [*settings.split(), f"train.packs_per_step={2 * ranks}"]
            base, peak = (peak_gigabytes(config, ranks, *overrides, *more)[1] * 1e9 / 2**30 for more in ([tiny], []))
            (estimate,) = re.findall(r"should need (\S+)", config.with_name("log.txt").read_text())
            print(f"| {ranks} | {settings} | {estimate} | {peak - base:.1f} |", flush=True)


if __name__ == "__main__":
    main()
