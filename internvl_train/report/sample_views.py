"""Picks the packs and samples that the page shows. Samples come through the loader, so they are what the model gets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from io import BytesIO
from itertools import groupby, islice
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from internvl_train.data.index.tokenizing import UNSUPERVISED, TokenizedText
from internvl_train.data.loader.reader import PackReader
from internvl_train.data.media.tiling import Picture, Tiling
from internvl_train.data.plan.plan import Plan
from internvl_train.data.tables import Table
from internvl_train.errors import BadSample
from internvl_train.report.box_views import BoxView, boxes_in
from internvl_train.report.pages import data_url

_PACKS_SHOWN = 12
_SAMPLES_PER_SOURCE = 3
# These limits keep the page small, whatever the samples hold.
_MAX_IMAGES = 32
_MAX_SPANS = 200
_MAX_SPAN_CHARACTERS = 1500
_MAX_TILE_PIXELS = 112
_JPEG_QUALITY = 85
_ENTRIES_PER_SCAN = 2**20

# `context` is text without a loss, and a `note` is ours and no part of the sample. The page uses these as CSS classes.
SpanKind = Literal["supervised", "context", "image", "note"]


class PackView(NamedTuple):
    """One pack, which the page draws as a bar of its samples."""

    step: int
    # It counts from 1 within the step.
    number: int
    entries: Table


class ImageView(NamedTuple):
    """An image or a frame, as data URLs of its tiles put together and of its thumbnail tile."""

    grid: str
    columns: int
    rows: int
    thumbnail: str | None
    boxes: list[BoxView]
    # It is drawn as wide as so many tiles.
    span: float


class TextSpan(NamedTuple):
    """Neighbouring tokens of one kind, as text."""

    kind: SpanKind
    text: str


@dataclass
class SampleView:
    """One sample as the model gets it, or the reason why it fails to load."""

    file: str
    row: int
    entry: np.void
    problem: str = ""
    images: list[ImageView] = field(default_factory=list)
    images_not_shown: int = 0
    spans: list[TextSpan] = field(default_factory=list)
    # Those of a pair end in its chosen answer. These are of the other one.
    rejected_spans: list[TextSpan] = field(default_factory=list)


def pack_views(plan: Plan) -> list[PackView]:
    """Return some packs, evenly spaced over the run."""
    pack_numbers = np.linspace(0, plan.packs - 1, min(plan.packs, _PACKS_SHOWN)).round().astype(int)
    views = []
    for pack_number in pack_numbers.tolist():
        step, slot = plan.step_and_slot_of(pack_number)
        # The entries are copied, because the plan's files are deleted before the page is written.
        views.append(PackView(step, slot + 1, np.array(plan.pack_entries(step, slot))))
    return views


def sample_views(reader: PackReader) -> dict[str, list[SampleView]]:
    """Return each source's first samples in the run. The run's order is a shuffle, so they are a fair pick."""
    return {
        name: [_sample_view(reader, entry) for entry in entries]
        for name, entries in zip(reader.plan.sources, _first_entries(reader), strict=True)
    }


def _first_entries(reader: PackReader) -> list[list[np.void]]:
    """Return, for each source, the entries of the first few different rows that the plan takes from it."""
    plan = reader.plan
    source_sizes = [len(reader.indexes[name].samples) for name in plan.sources]
    wanted = np.minimum(_SAMPLES_PER_SOURCE, np.minimum(source_sizes, plan.totals["samples"]))
    entries_by_row: list[dict[int, np.void]] = [{} for _ in plan.sources]
    for start in range(0, len(plan.entries), _ENTRIES_PER_SCAN):
        unfilled = [number for number, picked in enumerate(entries_by_row) if len(picked) < wanted[number]]
        if not unfilled:
            break
        entries = plan.entries[start : start + _ENTRIES_PER_SCAN]
        for source_number in unfilled:
            source_entries = entries[entries["source"] == source_number]
            _, first_positions = np.unique(source_entries["row"], return_index=True)
            for position in np.sort(first_positions)[:_SAMPLES_PER_SOURCE]:
                entry = source_entries[position].copy()
                entries_by_row[source_number].setdefault(int(entry["row"]), entry)
    return [list(picked.values())[:_SAMPLES_PER_SOURCE] for picked in entries_by_row]


def _sample_view(reader: PackReader, entry: np.void) -> SampleView:
    file, row = reader.index_of(entry).locate(int(entry["row"]))
    try:
        rendered = reader.load(entry, np.random.default_rng(0))
    except BadSample as error:
        return SampleView(file, row, entry, problem=str(error))
    boxes = boxes_in(reader.chat.decode(rendered.text.ids))
    frames = [frame for picture in rendered.pictures for frame in picture.frames()]
    images = [_image_view(frame, boxes, reader.tile) for frame in frames[:_MAX_IMAGES]]
    view = SampleView(file, row, entry, images=images, images_not_shown=len(frames) - len(images))
    if reader.config.train.objective != "distill":
        view.spans = _first_spans(reader, rendered.text)
    if rendered.rejected:  # Its first token is the end of the answer's header, which is shown already.
        view.rejected_spans = _first_spans(reader, TokenizedText(*(part[1:] for part in rendered.rejected)))
    return view


def _first_spans(reader: PackReader, text: TokenizedText) -> list[TextSpan]:
    spans = list(islice(_text_spans(reader, text), _MAX_SPANS + 1))
    if len(spans) > _MAX_SPANS:
        spans[-1] = TextSpan("note", "the rest is not shown")
    return spans


def _image_view(picture: Picture, boxes: list[BoxView], tile: Tiling) -> ImageView:
    span = picture.columns / math.sqrt(tile.per_unit)
    if picture.grid:  # The ViT sees it whole, so no lines are drawn on it.
        return ImageView(_jpeg_url(picture.tiles, picture.grid.rows, span), 1, 1, None, boxes, span)
    grid_tiles = picture.tiles
    thumbnail = None
    if len(picture.tiles) > 1:  # A grid of several tiles is followed by a thumbnail of the whole image.
        grid_tiles = picture.tiles[:-1]
        thumbnail = _jpeg_url(picture.tiles[-1:], rows=1, span=1)
    rows = len(grid_tiles) // picture.columns
    return ImageView(_jpeg_url(grid_tiles, rows, span, tile.overlap), picture.columns, rows, thumbnail, boxes, span)


def _jpeg_url(tiles: Tensor, rows: int, span: float, overlap: int = 0) -> str:
    """Put `tiles` ([rows * columns, channels, size, size]) together as one small image, and return its data URL."""
    size = tiles.shape[-1]
    columns = len(tiles) // rows
    stride = size - overlap
    image = Image.new("RGB", (columns * stride + overlap, rows * stride + overlap))
    for number, tile in enumerate(tiles[:, :3].permute(0, 2, 3, 1).numpy()):
        image.paste(Image.fromarray(tile), (number % columns * stride, number // columns * stride))
    image.thumbnail((math.ceil(span * _MAX_TILE_PIXELS), image.height))
    jpeg = BytesIO()
    image.save(jpeg, "JPEG", quality=_JPEG_QUALITY)
    return data_url("jpeg", jpeg.getvalue())


def _text_spans(reader: PackReader, tokenized: TokenizedText) -> Iterator[TextSpan]:
    """Yield the sample's text, split where the kind of token changes. A long span loses its middle."""

    def kind_of(token_and_label: tuple[int, int]) -> SpanKind:
        token, label = token_and_label
        if token in reader.chat.context_ids:
            return "image"
        return "context" if label == UNSUPERVISED else "supervised"

    for kind, tokens_and_labels in groupby(zip(tokenized.ids, tokenized.labels, strict=True), kind_of):
        token_ids = [token for token, _ in tokens_and_labels]
        text = f"{len(token_ids):,} image tokens" if kind == "image" else reader.chat.decode(token_ids)
        if len(text) <= _MAX_SPAN_CHARACTERS:
            yield TextSpan(kind, text)
        else:
            half = _MAX_SPAN_CHARACTERS // 2
            yield TextSpan(kind, text[:half])
            yield TextSpan("note", f"{len(text) - 2 * half:,} more characters")
            yield TextSpan(kind, text[-half:])
