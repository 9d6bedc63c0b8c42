"""The index of a source: where each sample is, its token counts and its image sizes.

It depends on the data and the chat format only, so changing limits, weights or the seed reuses it.
"""

import hashlib
import json
import shutil
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from internvl_train.config import Source
from internvl_train.data.chat import ChatFormat
from internvl_train.data.images import image_size
from internvl_train.data.jsonl import digest_and_lines, read_rows, read_sample
from internvl_train.data.sample import Sample, parse_row
from internvl_train.data.skipped import Skipped, refuse_if_nothing_left, refuse_if_too_many
from internvl_train.data.tables import Table, append_records, open_table
from internvl_train.errors import BadSample
from internvl_train.folders import atomic_folder
from internvl_train.progress import progress

# Part of the cache key. Raise it when the tables, the row parser or the chat format change.
INDEX_VERSION = 1

SAMPLE = np.dtype(
    [("offset", "<i8"), ("row", "<i8"), ("first_answer", "<i8"), ("answers", "<i4"), ("first_image", "<i8")]
)
# Totals from the start of the sample to the end of one answer. `tokens` leaves out the images' context tokens.
ANSWER = np.dtype([("tokens", "<i4"), ("supervised", "<i4"), ("images", "<i4")])
IMAGE = np.dtype([("width", "<i4"), ("height", "<i4")])

ROWS_PER_WRITE = 1024
# Looking at every image again would take as long as indexing.
ROWS_TO_RECHECK = 256


@dataclass(frozen=True)
class Index:
    samples: Table
    answers: Table
    images: Table
    skipped: list[Skipped]
    # The SHA-256 of the annotation file.
    digest: str

    def answers_of(self, sample: int) -> Table:
        first, count = self.samples[sample][["first_answer", "answers"]]
        return self.answers[first : first + count]

    def image_sizes_of(self, sample: int) -> list[tuple[int, int]]:
        first = self.samples[sample]["first_image"]
        sizes: list[tuple[int, int]] = self.images[first : first + self.answers_of(sample)[-1]["images"]].tolist()
        return sizes


def index_source(name: str, source: Source, chat: ChatFormat, cache_dir: Path | None) -> Index:
    """Opens the cached index, or builds it if the rows, the images or the chat format have changed."""
    digest, lines = digest_and_lines(source.annotation)
    key = json.dumps([INDEX_VERSION, digest, str(source.root.resolve()), chat.fingerprint])
    folder = (cache_dir or user_cache_path("internvl-train")) / "index" / hashlib.sha256(key.encode()).hexdigest()[:32]
    if folder.exists() and not _images_unchanged(folder, _open(folder, name, digest), source, chat):
        shutil.rmtree(folder)
    if not folder.exists():
        try:
            with atomic_folder(folder) as draft:
                _build(draft, name, source, chat, lines)
        except OSError:
            if not folder.exists():  # Otherwise another run has just finished the same index.
                raise
    return _open(folder, name, digest)


def _open(folder: Path, name: str, digest: str) -> Index:
    return Index(
        open_table(folder / "samples.bin", SAMPLE),
        open_table(folder / "answers.bin", ANSWER),
        open_table(folder / "images.bin", IMAGE),
        [Skipped(name, row, reason) for row, _, reason in _read_skipped(folder)],
        digest,
    )


def _read_skipped(folder: Path) -> list[tuple[int, int, str]]:
    skipped: list[tuple[int, int, str]] = json.loads((folder / "skipped.json").read_bytes())
    return skipped


def _measure(sample: Sample, root: Path, chat: ChatFormat) -> tuple[list[tuple[int, int, int]], list[tuple[int, int]]]:
    """A sample's `ANSWER` and `IMAGE` records."""
    answers = []
    tokens = supervised = images = 0
    for encoded in chat.encode_turns(sample):
        tokens += len(encoded.ids)
        supervised += len(encoded.supervised)
        images += encoded.turn.images
        if encoded.supervised:
            answers.append((tokens, supervised, images))
    return answers, [image_size(root / image) for image in sample.images]


def _build(folder: Path, name: str, source: Source, chat: ChatFormat, lines: int) -> None:
    skipped: list[Skipped] = []
    skipped_offsets: list[int] = []
    sample_count = answer_count = image_count = 0
    rows = read_rows(source.annotation)
    with progress(f"Indexing {name}", lines) as report:
        while batch := list(islice(rows, ROWS_PER_WRITE)):
            samples, answers, images = [], [], []
            for row, offset, line in batch:
                try:
                    own_answers, own_images = _measure(parse_row(line), source.root, chat)
                except BadSample as error:
                    skipped.append(Skipped(name, row, str(error)))
                    skipped_offsets.append(offset)
                    refuse_if_too_many(skipped, source.annotation, lines)
                    continue
                samples.append((offset, row, answer_count, len(own_answers), image_count))
                answers += own_answers
                images += own_images
                sample_count += 1
                answer_count += len(own_answers)
                image_count += len(own_images)
            append_records(folder / "samples.bin", samples, SAMPLE)
            append_records(folder / "answers.bin", answers, ANSWER)
            append_records(folder / "images.bin", images, IMAGE)
            report(batch[-1][0])
    refuse_if_nothing_left(skipped, source.annotation, sample_count, image_count)
    records = [(skip.row, offset, skip.reason) for skip, offset in zip(skipped, skipped_offsets, strict=True)]
    (folder / "skipped.json").write_text(json.dumps(records))


def _images_unchanged(folder: Path, index: Index, source: Source, chat: ChatFormat) -> bool:
    """Whether an even spread of the kept rows, and of the skipped ones, still measures the same."""

    def sizes_now(offset: int) -> list[tuple[int, int]] | None:
        try:
            return _measure(read_sample(source.annotation, offset), source.root, chat)[1]
        except BadSample:
            return None

    def spread(count: int) -> range:
        return range(0, count, -(-count // ROWS_TO_RECHECK) or 1)

    skipped = _read_skipped(folder)
    return all(sizes_now(skipped[number][1]) is None for number in spread(len(skipped))) and all(
        sizes_now(index.samples[number]["offset"]) == index.image_sizes_of(number)
        for number in spread(len(index.samples))
    )
