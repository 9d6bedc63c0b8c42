"""Reduces each sample to the few integers from which its size follows under any limits.

In comes a *span*: a run of a file's rows that can be read alone. Out goes a file in the cache with three tables:
`samples`, `totals` and `images` (see the dtypes below). Joined over all spans, they are the source's index.

Tokens are counted in the sample's *outline*: its token ids with each image as an empty `<img></img>`, and each video
as a single such frame. *Totals* are running counts from the start of the outline, taken where the sample can be cut:

- A chat has one total for each answer, at the end of that turn.
- A preference pair has only one, which counts its prompt once and both of its answers.
- A document has one at the start of its text, one at each `<img>`, and one at its end.

So a sample's last total always describes the whole of it.

Next: `pack_limits.py` works out from these tables what each sample takes of a pack.
"""

from typing import NamedTuple

import numpy as np

from internvl_train.data.index.media_checksums import check_media
from internvl_train.data.index.span_tasks import SpanResult, SpanSummary, SpanTask, UnusableRow, write_result
from internvl_train.data.index.tokenizing import IMAGE_TAG_TOKENS, ChatFormat
from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.media.images import image_size
from internvl_train.data.media.motion import MotionMeter
from internvl_train.data.media.video import frame_size, measure_videos
from internvl_train.data.sources.media_stamps import local_media_paths, media_stamp
from internvl_train.data.sources.rows.tally import FieldTally
from internvl_train.data.sources.sample import Sample
from internvl_train.data.sources.scanning import ParsedRow, scan_rows
from internvl_train.data.tables import Table
from internvl_train.errors import BadSample

# The cache stores these records, so a change needs a new `CACHE_VERSION`.
# A location is a row's number, what its container needs to fetch the row again, and the checksum of what it must find.
ROW_LOCATION = [("row", "<i8"), ("offset", "<i8"), ("size", "<i4"), ("checksum", "<u4")]
SKIPPED = np.dtype([*ROW_LOCATION, ("names_outside_files", "?")])
SAMPLE = np.dtype(
    [
        *ROW_LOCATION,
        # Where the sample's records begin in the `totals` table, and how many it has there.
        ("first_total", "<i8"),
        ("totals", "<i4"),
        # Where its records begin in the `images` table. Its last total says how many images it has there.
        # If the chat's markup needs them, the sizes of its videos' frames follow those.
        ("first_image", "<i8"),
        # How many frames its longest video has, or how many its motion calls for if the source goes by that.
        ("frames", "<i4"),
        # Whether the frames of all its videos have times.
        ("is_timed", "?"),
        ("is_document", "?"),
        ("is_pair", "?"),
        # This covers the files that it names (see `media_checksums.py`).
        ("media_checksum", "<u4"),
    ]
)
TOTAL = np.dtype([("tokens", "<i4"), ("supervised", "<i4"), ("images", "<i2"), ("videos", "<i2")])
IMAGE = np.dtype([("width", "<i4"), ("height", "<i4")])


class Total(NamedTuple):
    """What an outline holds from its start up to some position. This is one `TOTAL` record."""

    tokens: int
    supervised: int
    images: int
    videos: int


class Measurements(NamedTuple):
    """All that the index keeps of one sample. `SAMPLE` and `IMAGE` explain the fields."""

    totals: list[Total]
    image_sizes: list[tuple[int, int]]
    frames: int
    is_timed: bool
    is_document: bool
    is_pair: bool
    media_checksum: int


def measure_sample(sample: Sample, chat: ChatFormat) -> Measurements:
    """Tokenize the sample, and read the sizes of its images and videos. Raise `BadSample` if it is unusable.

    A size comes from the file's header. No pixel is decoded, so an image that is cut short fails only in the loader.
    """
    media = sample.media
    media_checksum, held_images = check_media(sample, for_decoding=False)
    image_sizes = [image_size(held_images.get(part, part)) for part in media if isinstance(part, MediaFile)]
    frames, is_timed = measure_videos([part for part in media if isinstance(part, Video)])
    if chat.markup.needs_frame_sizes:
        image_sizes += map(frame_size, sample.videos)
    sample = chat.markup.with_own_line_breaks(sample)
    if sample.is_document:
        totals = _document_totals(sample, chat)
    elif frames:
        # `video_tokens.py` knows what further frames and their timestamps add.
        totals = _chat_totals(sample.with_frame_labels(lambda video: [chat.markup.frame_label(1, None)]), chat)
    else:
        totals = _chat_totals(sample, chat)
    is_pair = sample.rejected is not None
    return Measurements(totals, image_sizes, frames, is_timed, sample.is_document, is_pair, media_checksum)


def _chat_totals(sample: Sample, chat: ChatFormat) -> list[Total]:
    """Return the total at the end of each answer."""
    totals = []
    tokens = supervised = images = videos = 0
    for turn, text in chat.outline_turns(sample):
        tokens += len(text.ids)
        for part in turn.parts:
            if isinstance(part, MediaFile):
                images += 1
            elif isinstance(part, Video):
                videos += 1
        if turn.supervised:
            supervised += text.supervised
            totals.append(Total(tokens, supervised, images, videos))
    if sample.rejected:
        branch = chat.rejected_branch(sample.rejected)
        return [Total(tokens + len(branch.ids), supervised + branch.supervised, images, videos)]
    return totals


def _document_totals(sample: Sample, chat: ChatFormat) -> list[Total]:
    """Return the totals at the start of the text, just before each image, and at the end."""
    outline = chat.outline(sample)
    text_start = chat.answer_start(outline)
    image_positions = chat.image_positions(outline)
    totals = [Total(tokens=text_start, supervised=0, images=0, videos=0)]
    for images_before, position in enumerate(image_positions):
        supervised = position - text_start - IMAGE_TAG_TOKENS * images_before
        totals.append(Total(tokens=position, supervised=supervised, images=images_before, videos=0))
    totals.append(Total(tokens=len(outline.ids), supervised=outline.supervised, images=len(image_positions), videos=0))
    return totals


def measure_span(chat: ChatFormat, task: SpanTask) -> SpanSummary:
    """Measure each row of the task's span, and write the task's result file. Rows count from 1 within the span."""

    def measure_row(parsed: ParsedRow) -> Measurements:
        measurements = measure_sample(parsed.sample, chat)
        if task.source.frame_sampling != "motion" or not (measurements.frames and measurements.is_timed):
            return measurements
        wanted = MotionMeter(task.file.cache).frame_count(parsed.sample.videos, fewest=task.source.min_frames or 1)
        return measurements._replace(frames=min(measurements.frames, wanted))

    tally = FieldTally()
    scanned_rows = scan_rows(
        task.source,
        task.file,
        task.container_kind,
        task.span,
        measure_row,
        may_spill=True,
        may_use_threads=True,
        tally=tally,
    )
    tables = _SpanTables()
    skipped = []
    has_outside_files = False
    # The dict serves as an ordered set.
    media_paths: dict[str, None] = {}
    row = checksum = weighted_checksum = 0
    for scanned in scanned_rows:
        row += 1
        if scanned is None:  # The line is blank.
            continue
        record = scanned.record
        checksum += record.checksum
        weighted_checksum += record.checksum * row
        has_outside_files = has_outside_files or scanned.names_outside_files
        # A bad row's paths count too, so that the span is measured again when a missing image turns up.
        media_paths.update(dict.fromkeys(local_media_paths(scanned.sample)))
        location = (row, record.offset, record.size, record.checksum)
        result = scanned.result
        if isinstance(result, BadSample):
            skipped.append(UnusableRow(*location, scanned.names_outside_files, result.reason, result.kind))
        else:
            tables.add(location, result)

    stamp = media_stamp(media_paths)
    summary = SpanSummary(row, has_outside_files, checksum, weighted_checksum, skipped, tally.stored(), stamp)
    write_result(task, SpanResult(summary, tables.as_arrays(), list(media_paths)))
    return summary


class _SpanTables:
    """Collects a span's records, as the tuples that numpy builds its tables from."""

    def __init__(self) -> None:
        self.samples: list[tuple[int, ...]] = []
        self.totals: list[Total] = []
        self.images: list[tuple[int, int]] = []

    def add(self, location: tuple[int, ...], measurements: Measurements) -> None:
        totals, image_sizes, *last_fields = measurements
        self.samples.append((*location, len(self.totals), len(totals), len(self.images), *last_fields))
        self.totals += totals
        self.images += image_sizes

    def as_arrays(self) -> dict[str, Table]:
        return {
            "samples": np.array(self.samples, SAMPLE),
            "totals": np.array(self.totals, TOTAL),
            "images": np.array(self.images, IMAGE),
        }
