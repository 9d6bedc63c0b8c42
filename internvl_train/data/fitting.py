"""Turns an index into the samples as they will train: tiled, and made to fit a pack."""

import hashlib
from dataclasses import dataclass

import numpy as np

from internvl_train.config import DataConfig
from internvl_train.data.chat import ChatFormat
from internvl_train.data.index import Index, index_source
from internvl_train.data.skipped import Skipped, refuse_if_nothing_left, refuse_if_too_many
from internvl_train.data.tables import Table
from internvl_train.data.tiling import TileShape, tiles_per_image
from internvl_train.errors import BadSample

# All that the packer and the loader need to know of a sample. Plans store it: a change is a new run format.
ENTRY = np.dtype(
    [
        ("source", "<i4"),
        ("row", "<i8"),
        ("offset", "<i8"),
        ("tokens", "<i4"),
        ("tiles", "<i4"),
        ("supervised", "<i4"),
        ("answers", "<i4"),
        ("tiles_per_image", "<i2"),
    ]
)


@dataclass(frozen=True)
class FittedSource:
    name: str
    entries: Table
    skipped: list[Skipped]
    shrunk: int
    cut: int
    # Names the content, wherever it is stored.
    fingerprint: str


def fit_sources(data: DataConfig, chat: ChatFormat, tile: TileShape) -> list[FittedSource]:
    return [
        _fit_source(number, name, index_source(name, source, chat, data.cache_dir), data, tile)
        for number, (name, source) in enumerate(data.sources.items())
    ]


def _fit_source(number: int, name: str, index: Index, data: DataConfig, tile: TileShape) -> FittedSource:
    samples = index.samples
    totals = index.answers[samples["first_answer"] + samples["answers"] - 1]
    image_counts, count_of_sample = np.unique(totals["images"], return_inverse=True)
    limits = np.array([tiles_per_image(data.max_tiles_of(name), count) for count in image_counts])[count_of_sample]

    entries = np.empty(len(samples), ENTRY)
    entries["source"] = number
    for field in ("row", "offset", "answers"):
        entries[field] = samples[field]
    entries["supervised"] = totals["supervised"]
    entries["tiles_per_image"] = limits
    tiles_before = np.concatenate([[0], _tile_counts(index.images, limits.repeat(totals["images"]), tile).cumsum()])
    entries["tiles"] = tiles_before[samples["first_image"] + totals["images"]] - tiles_before[samples["first_image"]]
    entries["tokens"] = totals["tokens"] + entries["tiles"] * tile.tokens

    skipped = list(index.skipped)
    kept = np.ones(len(entries), bool)
    too_large = (entries["tokens"] > data.pack_tokens) | (entries["tiles"] > data.pack_tiles)
    for sample in np.flatnonzero(too_large).tolist():
        try:
            _make_fit(entries[sample], index.answers_of(sample), index.image_sizes_of(sample), data, tile)
        except BadSample as error:
            skipped.append(Skipped(name, int(samples[sample]["row"]), str(error)))
            kept[sample] = False
    annotation = data.sources[name].annotation
    refuse_if_too_many(skipped, annotation, len(samples) + len(index.skipped))
    refuse_if_nothing_left(skipped, annotation, int(kept.sum()), len(index.images))

    fingerprint = hashlib.sha256(index.digest.encode())
    fingerprint.update(index.images.tobytes())
    return FittedSource(
        name,
        entries[kept],
        sorted(skipped, key=lambda skip: skip.row),
        shrunk=int((entries["tiles_per_image"] < limits).sum()),
        cut=int((entries["answers"] < samples["answers"]).sum()),
        fingerprint=fingerprint.hexdigest(),
    )


def _tile_counts(images: Table, limits: Table, tile: TileShape) -> Table:
    """Data sets repeat their image sizes, so each distinct one is tiled once."""
    cases, case_of_image = np.unique(
        np.stack([images["width"], images["height"], limits], axis=1), axis=0, return_inverse=True
    )
    return np.array([tile.count(*case) for case in cases.tolist()], np.int64)[case_of_image.ravel()]


def _make_fit(entry: np.void, answers: Table, sizes: list[tuple[int, int]], data: DataConfig, tile: TileShape) -> None:
    """Keeps as many whole turns as fit at one tile an image, then as many tiles as fit beside them."""
    least_tokens = answers["tokens"] + answers["images"] * tile.tokens
    count = int(((least_tokens <= data.pack_tokens) & (answers["images"] <= data.pack_tiles)).sum())
    if not count:
        raise BadSample(
            f"it needs {least_tokens[0]} tokens and {answers[0]['images']} tiles up to the end of its first answer; "
            f"raise data.pack_tokens ({data.pack_tokens}) or data.pack_tiles ({data.pack_tiles})"
        )
    text_tokens, supervised, images = answers[count - 1].tolist()
    for limit in range(entry["tiles_per_image"], 0, -1):
        tiles = sum(tile.count(width, height, limit) for width, height in sizes[:images])
        tokens = text_tokens + tiles * tile.tokens
        if tokens <= data.pack_tokens and tiles <= data.pack_tiles:
            break
    entry["tokens"], entry["tiles"], entry["supervised"] = tokens, tiles, supervised
    entry["answers"], entry["tiles_per_image"] = count, limit
