"""The share of the loader's time that goes to checking that rows and images are those that were planned.

python -m benchmarks.loader_checks
"""

import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from io import StringIO
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.made_up import COST, TOKENIZER, chat_format, chat_row, jpeg, words, write_jsonl
from internvl_train.config import Config, DataConfig, ModelConfig, Source
from internvl_train.data.index.entry_table import build_entry_tables
from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.loader.reader import PackReader
from internvl_train.data.media.tiles import TileShape
from internvl_train.data.plan.plan import Plan
from internvl_train.data.plan.planner import write_plan
from internvl_train.data.sources.containers import arrow_rows, container, record, tar
from internvl_train.data.sources.files import SourceFile
from internvl_train.data.webdataset_writer import write_shards

TILE = TileShape(448, 256)
SECONDS_FOR_A_CASE = 12


def write_cases(folder: Path) -> dict[str, str]:
    draws = random.Random(0)
    texts = [chat_row(words(draws, 20), words(draws, 100)) for _ in range(500)]
    pq.write_table(pa.Table.from_pylist(texts), folder / "text.parquet")
    cases = {"Text, JSONL": str(write_jsonl(folder / "text.jsonl", texts)), "Text, Parquet": f"{folder}/text.parquet"}
    for width, height in ((64, 64), (640, 480), (1700, 2200)):
        (folder / f"{width}.jpg").write_bytes(jpeg(width, height))
        rows = [row | {"image": f"{width}.jpg"} for row in texts[:100]]
        cases[f"Image files, {width} x {height}"] = str(write_jsonl(folder / f"{width}.jsonl", rows))
    write_shards({"s": Source(annotation=[f"{folder}/640.jsonl"])}, folder / "tars", 100, folder / "cache")
    pq.write_table(pa.Table.from_pylist([row | {"image": jpeg(640, 480)} for row in texts[:100]]), folder / "i.parquet")
    return cases | {"Images in tars": f"{folder}/tars/s/*.tar", "Images in Parquet": f"{folder}/i.parquet"}


@contextmanager
def without_checks() -> Iterator[None]:
    def fetch(file: SourceFile, kind: str, span_start: int, location: Any) -> Any:
        offset, size = int(location["offset"]), int(location["size"])
        return container(kind).fetch(file.rows_path(kind), offset, size, file.spill(span_start)).row

    no_zlib = SimpleNamespace(crc32=lambda *_: 0)
    with (
        patch.object(SourceFile, "fetch", fetch),
        patch.object(SourceIndex, "read_with_media", SourceIndex.read_at),
        patch.object(SourceIndex, "refuse_if_original_edited", lambda *_: None),
        patch.object(record, "zlib", no_zlib),
        patch.object(tar, "zlib", no_zlib),
        patch.object(arrow_rows.BatchReader, "_checksum_of", lambda *_: 0),
    ):
        yield


def measure(reader: PackReader) -> str:
    """Load one pack with and without the checks in turn, and take the median of the pairs' ratios."""
    seconds: dict[bool, list[float]] = {True: [], False: []}
    deadline = time.monotonic() + SECONDS_FOR_A_CASE
    while time.monotonic() < deadline:
        for checks in random.sample([True, False], 2):
            with nullcontext() if checks else without_checks():
                started = time.perf_counter()
                (pack,) = reader[1, 0]
                seconds[checks].append(time.perf_counter() - started)
    share = statistics.median(1 - without / checked for checked, without in zip(*seconds.values(), strict=True))
    return f"{statistics.median(seconds[True]) / pack.samples * 1000:.2f} | {share:.1%}"


def main() -> None:
    torch.set_num_threads(1)
    chat = chat_format(TOKENIZER)
    print("| Rows | Milliseconds a sample | Of that, checks |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with redirect_stdout(StringIO()):
            cases = write_cases(folder)
        for case, annotation in cases.items():
            data = DataConfig(sources={"s": Source(annotation=[annotation])}, cache_dir=folder / "cache")
            config = Config(output_dir=folder, model=ModelConfig(path="unused"), data=data)
            plan_folder = Path(tempfile.mkdtemp(dir=folder))
            with redirect_stdout(StringIO()):
                (table,) = build_entry_tables(data, chat, TILE)
                write_plan(plan_folder, [table], config, COST)
            reader = PackReader(Plan(plan_folder), {"s": table.index}, config, chat, TILE)
            print(f"| {case} | {measure(reader)} |", flush=True)


if __name__ == "__main__":
    main()
