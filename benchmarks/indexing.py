"""Rows indexed in a second, from an empty cache, on one core and on all. Linux only.

python -m benchmarks.indexing
"""

import argparse
import json
import os
import random
import shutil
import statistics
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from benchmarks.made_up import TOKENIZER, chat_format, chat_row, jpeg, words, write_jsonl
from internvl_train.config import Source
from internvl_train.data.index.indexing import index_sources
from internvl_train.data.index.tokenizing import ChatFormat

SHARDS = 16


def write_cases(folder: Path, text_rows: int, image_rows: int) -> dict[str, str]:
    """Questions of 10 words and answers of 20. Each image row has a 640 x 480 JPEG of its own."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    import webdataset

    draws, image = random.Random(0), jpeg(640, 480)
    texts = [chat_row(words(draws, 10), words(draws, 20)) for _ in range(text_rows)]
    (folder / "text.json").write_text(json.dumps(texts))
    write_jsonl(folder / "text.jsonl", texts)
    rows = [chat_row(f"<image>\n{words(draws, 10)}", words(draws, 20)) for _ in range(image_rows)]
    for number in range(image_rows):
        (folder / f"{number}.jpg").write_bytes(image)
    write_jsonl(folder / "images.jsonl", (row | {"image": f"{number}.jpg"} for number, row in enumerate(rows)))
    for shard in range(SHARDS):
        with webdataset.TarWriter(str(folder / f"{shard}.tar"), mtime=0) as tar:
            for number, row in enumerate(rows[shard::SHARDS]):
                tar.write({"__key__": str(number), "jpg": image, "json": row})
        table = pa.Table.from_pylist([row | {"image": {"bytes": image}} for row in rows[shard::SHARDS]])
        pq.write_table(table, folder / f"{shard}.parquet", use_dictionary=False, row_group_size=500)
    return {
        "Text, JSONL": "text.jsonl",
        "Text, JSON array": "text.json",
        "Image files, JSONL": "images.jsonl",
        "Images in tars": "*.tar",
        "Images in Parquet": "*.parquet",
    }


def rows_a_second(source: Source, chat: ChatFormat, cache: Path) -> float:
    started = time.perf_counter()
    with redirect_stdout(StringIO()):
        (index,) = index_sources({"benchmark": source}, chat, cache)
    seconds = time.perf_counter() - started
    shutil.rmtree(cache)
    return len(index.samples) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=TOKENIZER)
    parser.add_argument("--text-rows", type=int, default=100_000)
    parser.add_argument("--image-rows", type=int, default=30_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    chat, cores = chat_format(arguments.tokenizer), os.sched_getaffinity(0)
    print(f"| Rows | One core | Each of {len(cores)} cores |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cases = write_cases(folder, arguments.text_rows, arguments.image_rows)
        os.sync()  # Or the first case would wait for the data that was just written.
        for title, annotation in cases.items():
            source, rates = Source(annotation=[str(folder / annotation)]), []
            for allowed in ({min(cores)}, cores):
                os.sched_setaffinity(0, allowed)
                runs = [rows_a_second(source, chat, folder / "cache") for _ in range(arguments.repeats)]
                rates.append(statistics.median(runs) / len(allowed))
            print(f"| {title} | {rates[0]:,.0f} | {rates[1]:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
