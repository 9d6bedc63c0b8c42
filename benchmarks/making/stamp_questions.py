"""Trains a model on nothing but what `templates` makes of the stamps' classes, and tests it on held-out stamps."""

import time
from collections import Counter
from pathlib import Path

from benchmarks.curations import Row
from benchmarks.made_up import write_jsonl
from benchmarks.making.common import EMBEDDER, STAMPS, curated_anew, stamps
from internvl_train import api


def _made_of(paths: list[Path], folder: Path, **settings: object) -> list[Row]:
    rows = [{"image": str(path), "label": path.relative_to(STAMPS).parts[0]} for path in paths]
    start = time.perf_counter()
    kept = curated_anew(folder, rows, [{"step": "templates", **settings}])["kept"]
    made = [row for row in kept if "messages" in row]
    print(f"{len(made):,} samples of {len(rows)} stamps in {time.perf_counter() - start:.2f} s")
    return made


def train_and_test(folder: Path) -> None:
    held_out = stamps()[::10]
    training = _made_of([stamp for stamp in stamps() if stamp not in held_out], folder)
    config = {
        "output_dir": str(folder / "model"),
        "model": {"vision": EMBEDDER, "llm": "HuggingFaceTB/SmolLM2-135M-Instruct", "tile_size": 112},
        "data": {"sources": str(write_jsonl(folder / "training.jsonl", training)), "max_tiles": 1, "pack_tiles": 8},
        "train": {"stage": 1, "epochs": 2, "packs_per_step": 1, "learning_rate": 1e-3},
    }
    model = api.train(config).model
    for kind in ("naming", "presence", "choice"):
        rows = _made_of(held_out, folder, kinds=[kind], seed=1)
        ((_, commonest),) = Counter(row["messages"][1]["content"] for row in rows).most_common(1)
        result = api.evaluate(
            model, write_jsonl(folder / f"{kind}.jsonl", rows), metrics=["exact_match"], max_new_tokens=8
        )
        score = result.scores()["exact_match"]
        print(f"{kind}: {score:.1%} of {len(rows)}. The commonest answer scores {commonest / len(rows):.1%}.")
