"""Trains on a meta file's sources beside a tar, a Parquet file, videos and text, and compares the mix with `plan`'s.

python -m benchmarks.mixed_run META
"""

import argparse
import json
import random
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import webdataset

from benchmarks.made_up import TOKENIZER, chat_row, jpeg, words, write_jsonl
from internvl_train.config import load_stages, read_meta
from internvl_train.data.loader.reader import PackReader
from internvl_train.data.loader.rendering import RenderedSample
from internvl_train.report.plan_summary import summarise_run
from internvl_train.train.job import train

KEYS = ("samples", "tokens", "tiles", "supervised")


def write_video(path: Path, frames: int) -> str:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", 10)
        for number in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), number, np.uint8), "rgb24")))
        container.mux(stream.encode())
    return path.name


def write_sources(folder: Path) -> dict[str, Any]:
    draws = random.Random(0)
    images = [jpeg(draws.randint(64, 256), draws.randint(64, 256)) for _ in range(100)]
    with webdataset.TarWriter(str(folder / "0.tar")) as tar:
        for number, image in enumerate(images):
            tar.write({"__key__": str(number), "jpg": image, "txt": words(draws, 8)})
    table = [{"images": [{"bytes": one}], "texts": [{"user": "What?", "assistant": words(draws, 4)}]} for one in images]
    pq.write_table(pa.Table.from_pylist(table), folder / "0.parquet")
    videos = [chat_row("<video>", words(draws, 6), video=write_video(folder / f"{n}.mp4", n)) for n in range(4, 100, 8)]
    texts = [chat_row(words(draws, 10), words(draws, 20)) for _ in range(60)]
    return {
        "tar": {"annotation": str(folder / "0.tar")},
        "Parquet": {"annotation": str(folder / "0.parquet"), "repeat_time": 0.5},
        "videos": {"annotation": str(write_jsonl(folder / "videos.jsonl", videos)), "repeat_time": 1.5},
        "text": {"annotation": str(write_jsonl(folder / "text.jsonl", texts))},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("meta", type=Path)
    given_sources = {name: source.model_dump() for name, source in read_meta(parser.parse_args().meta).items()}
    realised: dict[str, Counter[str]] = defaultdict(Counter)
    load = PackReader.load

    def counting_load(reader: PackReader, entry: np.void, generator: np.random.Generator) -> RenderedSample:
        rendered = load(reader, entry, generator)
        text = rendered.text
        tiles = sum(len(picture.tiles) for picture in rendered.pictures)
        realised[reader.index_of(entry).name].update(
            samples=1, tokens=len(text.ids), tiles=tiles, supervised=text.supervised
        )
        return rendered

    with tempfile.TemporaryDirectory() as name, patch.object(PackReader, "load", counting_load):
        folder = Path(name)
        data = {"sources": given_sources | write_sources(folder), "max_tiles": 4, "pack_tokens": 512, "workers": 0}
        config = {
            "output_dir": str(folder / "run"),
            "model": {"vision": "facebook/dinov2-small", "llm": TOKENIZER, "tile_size": 56},
            "data": data | {"cache_dir": str(folder / "cache")},
            "train": {"stage": 1, "packs_per_step": 2, "learning_rate": 1e-3},
        }
        (folder / "config.json").write_text(json.dumps(config))
        stages = load_stages(folder / "config.json")
        planned = summarise_run(stages, world_size=1).sources
        train(stages)
    print(f"Planned / realised:\n| Source | {' | '.join(KEYS)} |\n|---|---|---|---|---|")
    for source, figures in planned.items():
        print(f"| {source} | {' | '.join(f'{getattr(figures, key):,} / {realised[source][key]:,}' for key in KEYS)} |")


if __name__ == "__main__":
    main()
