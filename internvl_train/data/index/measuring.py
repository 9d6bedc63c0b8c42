"""Measures the rows of one span: the unit of indexing, which is done once and kept."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from internvl_train.config import Source
from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.media.frames import frame_label
from internvl_train.data.media.images import image_size
from internvl_train.data.media.video import measure_videos
from internvl_train.data.sources.containers import Span
from internvl_train.data.sources.files import SourceFile
from internvl_train.data.sources.rows import root_of
from internvl_train.data.sources.sample import File, Sample, Video
from internvl_train.data.sources.scanning import ParsedRow, scan_rows
from internvl_train.errors import BadSample, RowFault
from internvl_train.io.atomic import atomic_file
from internvl_train.io.cache import cache_key

PLACE = [("row", "<i8"), ("offset", "<i8"), ("size", "<i4")]
SAMPLE = np.dtype(
    [
        *PLACE,
        ("first_total", "<i8"),
        ("totals", "<i4"),
        ("first_image", "<i8"),
        # Of its longest video.
        ("frames", "<i4"),
        # Whether all its videos' frames have times.
        ("is_timed", "?"),
        ("is_document", "?"),
    ]
)
# Sums from the start of a sample's outline: to the end of each answer of a chat; to the start of a document's text, to
# each of its images and to its end. The outline has no context tokens, and one frame for a video.
TOTAL = np.dtype([("tokens", "<i4"), ("supervised", "<i4"), ("images", "<i2"), ("videos", "<i2")])
IMAGE = np.dtype([("width", "<i4"), ("height", "<i4")])


class Measures(NamedTuple):
    totals: list[tuple[int, int, int, int]]
    image_sizes: list[tuple[int, int]]
    frames: int
    is_timed: bool
    is_document: bool


def measure(sample: Sample, chat: ChatFormat) -> Measures:
    media = sample.media
    image_sizes = [image_size(part) for part in media if isinstance(part, File)]
    frames, is_timed = measure_videos([part for part in media if isinstance(part, Video)])
    totals = _document_totals(sample, chat) if sample.is_document else _chat_totals(sample, chat, bool(frames))
    return Measures(list(totals), image_sizes, frames, is_timed, sample.is_document)


def _chat_totals(sample: Sample, chat: ChatFormat, has_videos: bool) -> Iterator[tuple[int, int, int, int]]:
    tokens = supervised = images = videos = 0
    for turn, encoded in chat.encode_turns(
        sample.with_frame_labels(lambda _: [frame_label(1)]) if has_videos else sample
    ):
        tokens += len(encoded.ids)
        for part in turn.parts:
            images += isinstance(part, File)
            videos += isinstance(part, Video)
        if turn.supervised:
            supervised += encoded.supervised
            yield tokens, supervised, images, videos


def _document_totals(sample: Sample, chat: ChatFormat) -> Iterator[tuple[int, int, int, int]]:
    outline = chat.outline(sample)
    start, positions = chat.answer_start(outline), chat.image_positions(outline)
    yield start, 0, 0, 0
    for images, position in enumerate(positions):
        yield position, position - start - 2 * images, images, 0
    yield len(outline.ids), outline.supervised, len(positions), 0


@dataclass(frozen=True)
class SpanTask:
    source_name: str
    source: Source
    file: SourceFile
    kind: str
    span: Span
    is_first: bool
    # Where its tables go.
    result: Path


def settings_key(source: Source, file: SourceFile, chat: ChatFormat) -> str:
    """All that a file's measures depend on, beside the file."""
    return cache_key(root_of(source, file.url), source.system_prompt, source.caption_prompt, chat.fingerprint)


def span_tasks(name: str, source: Source, files: Sequence[SourceFile], chat: ChatFormat) -> Iterator[SpanTask]:
    for file in files:
        layout, key = file.layout(), settings_key(source, file, chat)
        for number, span in enumerate(layout.spans):
            yield SpanTask(name, source, file, layout.kind, span, number == 0, file.folder / f"{key}-{span.start}.npz")


class SpanSummary(NamedTuple):
    # With blank lines.
    rows: int
    # Rows that name files outside the container, which may change while it does not.
    rows_with_outside_files: int
    # Of the rows' checksums, and of each times its row number. They add up to the same for any split.
    checksum: int
    weighted_checksum: int
    # Row, offset, size, reason and kind.
    skipped: list[tuple[int, int, int, str, RowFault]]


def read_summary(task: SpanTask) -> SpanSummary:
    with np.load(task.result) as tables:
        return SpanSummary(*json.loads(tables["summary"].tobytes()))


def measure_span(chat: ChatFormat, task: SpanTask) -> SpanSummary:
    samples, skipped = [], []
    totals: list[tuple[int, ...]] = []
    images: list[tuple[int, int]] = []
    row = outside = checksum = weighted_checksum = 0

    def measure_row(parsed: ParsedRow) -> Measures:
        return measure(parsed.sample, chat)

    for scanned in scan_rows(
        task.source, task.file, task.kind, task.span, measure_row, may_spill=True, may_use_threads=True
    ):
        row += 1
        if scanned is None:
            continue
        record, measures = scanned.record, scanned.result
        if scanned.sample and any(file.content is None for file in scanned.sample.files):
            outside += 1
        checksum += record.checksum
        weighted_checksum += record.checksum * row
        place = (row, record.offset, record.size)
        if isinstance(measures, BadSample):
            skipped.append((*place, measures.reason, measures.kind))
            continue
        samples.append((*place, len(totals), len(measures.totals), len(images), *measures[2:]))
        totals += measures.totals
        images += measures.image_sizes

    summary = SpanSummary(row, outside, checksum, weighted_checksum, skipped)
    with atomic_file(task.result) as file:
        np.savez(
            file,
            samples=np.array(samples, SAMPLE),
            totals=np.array(totals, TOTAL),
            images=np.array(images, IMAGE),
            summary=np.frombuffer(json.dumps(summary).encode(), np.uint8),
        )
    return summary
