"""Seconds to index tables, folders of images, Arrow and COCO from an empty cache, beside JSONL.

python -m benchmarks.own_files --rows 10000 1000000
"""

import argparse
import csv
import json
import os
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple

from benchmarks.made_up import TOKENIZER, WORDS, chat_format, jpeg, words, write_jsonl
from internvl_train.config import read_meta
from internvl_train.data.index.indexing import index_sources
from internvl_train.data.index.tokenizing import ChatFormat

FILES_PER_FOLDER = 1000
HEADER = ("image", "question", "answer")


class MadeUpRow(NamedTuple):
    image: str
    question: str
    answer: str


def made_up_rows(count: int) -> Iterator[MadeUpRow]:
    draws = random.Random(0)
    for number in range(count):
        yield MadeUpRow(f"{number // FILES_PER_FOLDER}/{number}.jpg", words(draws, 10), words(draws, 20))


def write_images(folder: Path, count: int) -> None:
    """Each row gets a file name of its own. The files of a subfolder are links to one JPEG, to spare the disk."""
    content = jpeg(640, 480)
    for number, row in enumerate(made_up_rows(count)):
        if number % FILES_PER_FOLDER == 0:
            original = folder / row.image
            original.parent.mkdir(parents=True)
            original.write_bytes(content)
        else:
            os.link(original, folder / row.image)


def as_jsonl(folder: Path, count: int) -> Path:
    return write_jsonl(folder / "rows.jsonl", (row._asdict() for row in made_up_rows(count)))


def as_csv(folder: Path, count: int, name: str = "rows.csv", delimiter: str = ",") -> Path:
    with (folder / name).open("w", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(HEADER)
        writer.writerows(made_up_rows(count))
    return folder / name


def as_xlsx(folder: Path, count: int) -> Path:
    import xlsxwriter

    with xlsxwriter.Workbook(folder / "rows.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, HEADER)
        for number, row in enumerate(made_up_rows(count), 1):
            sheet.write_row(number, 0, row)
    return folder / "rows.xlsx"


def as_arrow(folder: Path, count: int) -> Path:
    import pyarrow as pa

    table = pa.Table.from_pylist([row._asdict() for row in made_up_rows(count)])
    with pa.ipc.new_stream(folder / "data-00000-of-00001.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)
    return folder / "data-00000-of-00001.arrow"


def as_coco(folder: Path, count: int, has_boxes: bool) -> Path:
    """With `has_boxes`, an image has three boxes, and otherwise one caption."""
    images = []
    annotations: list[dict[str, object]] = []
    for number, row in enumerate(made_up_rows(count)):
        images.append({"id": number, "file_name": row.image, "width": 640, "height": 480})
        if has_boxes:
            boxes = [[number % 300, 40 * kind, 120.5, 80] for kind in range(3)]
            annotations += [{"image_id": number, "category_id": kind, "bbox": box} for kind, box in enumerate(boxes)]
        else:
            annotations.append({"id": number, "image_id": number, "caption": row.answer})
    categories = [{"id": number, "name": name} for number, name in enumerate(WORDS)]
    (folder / "coco.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return folder / "coco.json"


def with_captions(folder: Path, count: int) -> Path:
    for row in made_up_rows(count):
        (folder / row.image).with_suffix(".txt").write_text(row.answer)
    return folder


# Each adds to the folder of images, and returns what the user would name. Captions stay, and so come last.
CASES: dict[str, Callable[[Path, int], Path]] = {
    "JSONL": as_jsonl,
    "CSV": as_csv,
    "TSV": lambda folder, count: as_csv(folder, count, "rows.tsv", "\t"),
    "xlsx": as_xlsx,
    "Arrow": as_arrow,
    "COCO captions": lambda folder, count: as_coco(folder, count, has_boxes=False),
    "COCO boxes": lambda folder, count: as_coco(folder, count, has_boxes=True),
    "Folder with metadata.csv": lambda folder, count: as_csv(folder, count, "metadata.csv").parent,
    "Folder for each class": lambda folder, count: folder,
    "Folder with .txt captions": with_captions,
}


def seconds_to_index(location: Path, rows: int, chat: ChatFormat, cache: Path) -> float:
    started = time.perf_counter()
    with redirect_stdout(StringIO()):
        (index,) = index_sources(read_meta(location), chat, cache)
    assert len(index.samples) == rows
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=TOKENIZER)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000])
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    arguments = parser.parse_args()
    chat = chat_format(arguments.tokenizer)
    assert chat.fingerprint  # This is computed once, and should not count against the first case.
    print("| Data | Rows | First start, s | Later start, s |\n|---|---|---|---|")
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name, "data")
            cache = Path(name, "cache")
            write_images(folder, count)
            for title in filter(arguments.only.__contains__, CASES):
                location = CASES[title](folder, count)
                os.sync()  # Or indexing would wait for the data that was just written.
                first, later = (seconds_to_index(location, count, chat, cache) for _ in range(2))
                print(f"| {title} | {count:,} | {first:.1f} | {later:.1f} |", flush=True)
                shutil.rmtree(cache)
                for file in filter(Path.is_file, folder.iterdir()):
                    file.unlink()


if __name__ == "__main__":
    main()
