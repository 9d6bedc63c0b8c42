"""The time and memory that planning takes as the data grows, and a loader worker's memory. Linux only.

python -m benchmarks.planning

The index is synthetic: that of 8 small real sources, repeated. Its samples still load.
"""

import argparse
import multiprocessing
import os
import random
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.made_up import COST, TOKENIZER, chat_format, chat_row, jpeg, words, write_jsonl
from internvl_train.config import Config, DataConfig, ModelConfig, Source
from internvl_train.data.index.entry_table import build_entry_table
from internvl_train.data.index.indexing import index_sources
from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.loader.reader import PackOrder
from internvl_train.data.media.tiles import TileShape
from internvl_train.data.plan.plan import Plan
from internvl_train.data.plan.planner import write_plan

TILE = TileShape(448, 256)
SOURCES, ROWS_PER_SOURCE = 8, 1000
SIZES = [(448, 448), (640, 480), (480, 640), (1024, 768), (1280, 720), (1700, 2200), (896, 448), (500, 500)]
# Of rows with one image, several, a video and only text: about those of InternVL 2.5's fine-tuning data.
SHARES = (0.59, 0.055, 0.2, 0.155)
PACKS_TO_LOAD = 40


def write_sources(folder: Path) -> dict[str, Source]:
    draws, images = random.Random(0), [f"{number}.jpg" for number in range(len(SIZES))]
    for name, size in zip(images, SIZES, strict=True):
        (folder / name).write_bytes(jpeg(*size))

    def row() -> dict[str, Any]:
        kinds: list[dict[str, Any]] = [
            {"image": draws.choice(images)},
            {"image": draws.sample(images, 3)},
            {"video": images[:1] * 32},
            {},
        ]
        answer = words(draws, min(5000, 1 + int(80 * draws.lognormvariate(0, 1))))
        return chat_row(words(draws, 20), answer, **draws.choices(kinds, SHARES)[0])

    files = (
        write_jsonl(folder / f"{number}.jsonl", (row() for _ in range(ROWS_PER_SOURCE))) for number in range(SOURCES)
    )
    return {file.stem: Source(annotation=[str(file)]) for file in files}


def repeated(index: SourceIndex, times: int) -> SourceIndex:
    folder = shutil.copytree(index.folder, index.folder.with_name(f"{index.name}-{times}"))
    with (folder / "samples.bin").open("ab") as samples, (folder / "totals.bin").open("ab") as totals:
        copy = np.array(index.samples)
        for _ in range(times - 1):
            copy["row"] += len(index.samples)
            copy["first_total"] += len(index.totals)
            copy["first_image"] += len(index.images)
            samples.write(copy.tobytes())
            totals.write(index.totals.tobytes())
    (folder / "images.bin").write_bytes(index.images.tobytes() * times)
    return SourceIndex(folder, index.name, index.source, index.files)


def family(process: int) -> list[int]:
    children = [
        int(child) for file in Path(f"/proc/{process}/task").glob("*/children") for child in file.read_text().split()
    ]
    return [process, *(member for child in children for member in family(child))]


def megabytes(process: int, field: str) -> float:
    text = Path(f"/proc/{process}/smaps_rollup").read_text()
    return sum(map(int, re.findall(rf"^{field}: +(\d+)", text, re.MULTILINE))) * 1024 / 1e6


@contextmanager
def peak_memory() -> Iterator[dict[str, float]]:
    """Summed over this process and its workers: what they allocated, and that with the pages of mapped files."""
    peaks, stop = {"Anonymous": 0.0, "Pss": 0.0}, threading.Event()

    def watch() -> None:
        while not stop.wait(0.1):
            with suppress(OSError):  # A worker has just ended.
                for field in peaks:
                    peaks[field] = max(peaks[field], sum(megabytes(member, field) for member in family(os.getpid())))

    threading.Thread(target=watch, daemon=True).start()
    yield peaks
    stop.set()


def measure(indexes: list[SourceIndex], config: Config, chat: ChatFormat, folder: Path) -> str:
    folder.mkdir()
    started = time.perf_counter()
    with peak_memory() as peaks, redirect_stdout(StringIO()):
        write_plan(folder, [build_entry_table(index, config.data, chat, TILE) for index in indexes], config, COST)
    seconds, plan = time.perf_counter() - started, Plan(folder)

    from internvl_train.data.loader.reader import PackReader
    from internvl_train.data.loader.workers import PackWorkers

    multiprocessing.set_start_method("fork", force=True)  # As in training. This process inherited "spawn".
    reader = PackReader(plan, {index.name: index for index in indexes}, config, chat, TILE)
    others, worker = family(os.getpid()), 0.0
    steps = range(plan.steps // 2, plan.steps + 1)
    orders = (PackOrder(step, slot) for step in steps for slot in range(plan.packs_in(step)))
    packs = PackWorkers(reader, orders, pin_memory=False)
    for (pack,) in islice(packs, PACKS_TO_LOAD):
        assert not pack.skipped, pack.skipped
        (process,) = set(family(os.getpid())) - set(others)
        worker = max(worker, megabytes(process, "Private_Dirty"))
    packs.close()
    memory = " | ".join(f"{size:,.0f} MB" for size in (*peaks.values(), worker))
    return f"| {len(plan.entries):,} | {plan.packs:,} | {seconds:.1f} s | {memory} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=float, nargs="*", default=[1.6e6, 16e6])
    parser.add_argument("--tokenizer", default=TOKENIZER)
    arguments = parser.parse_args()
    chat = chat_format(arguments.tokenizer)
    print("| Samples | Packs | Time | Private memory | With mapped files | A loader worker's private memory |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = DataConfig(sources=write_sources(folder), workers=1)
        config = Config(output_dir=folder, model=ModelConfig(path="unused"), data=data)
        small = index_sources(data.sources, chat, folder / "cache")
        for samples in arguments.samples:
            indexes = [repeated(index, round(samples / SOURCES / ROWS_PER_SOURCE)) for index in small]
            # A new process for each size, so that none inherits another's heap.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(pool.submit(measure, indexes, config, chat, folder / f"plan-{samples}").result(), flush=True)


if __name__ == "__main__":
    main()
