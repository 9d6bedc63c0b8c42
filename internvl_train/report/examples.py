"""Packs and samples as the page shows them. Samples come through the loader, so they are what the model gets."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from io import BytesIO
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from internvl_train.data.index.tokenizing import UNSUPERVISED
from internvl_train.data.loader.reader import PackReader
from internvl_train.data.loader.rendering import Picture, Rendered
from internvl_train.data.tables import Table
from internvl_train.errors import BadSample
from internvl_train.report.charts import data_url

PACKS = 12
SAMPLES_PER_SOURCE = 3
# These keep the page small whatever the samples hold.
_MAX_PICTURES = 32
_MAX_RUNS = 200
_MAX_CHARACTERS = 1500
_MAX_TILE_PIXELS = 112
_ENTRIES_AT_ONCE = 2**20


class PackView(NamedTuple):
    step: int
    number: int
    entries: Table


class PictureView(NamedTuple):
    grid: str
    columns: int
    rows: int
    thumbnail: str | None


class Run(NamedTuple):
    """Neighbouring tokens of one kind: `supervised`, `context`, `image` or `note`."""

    kind: str
    text: str


@dataclass
class SampleView:
    file: str
    row: int
    entry: np.void
    problem: str = ""
    pictures: list[PictureView] = field(default_factory=list)
    more_pictures: int = 0
    runs: list[Run] = field(default_factory=list)


def some_packs(reader: PackReader) -> list[PackView]:
    """From all over the run."""
    plan = reader.plan
    places = map(plan.place_of, np.linspace(0, plan.packs - 1, min(plan.packs, PACKS)).round().astype(int).tolist())
    return [PackView(step, slot + 1, np.array(plan.pack_entries(step, slot))) for step, slot in places]


def some_samples(reader: PackReader) -> dict[str, list[SampleView]]:
    """Each source's first ones in the run. The run's order is a shuffle, so they are a fair pick."""
    plan = reader.plan
    found: list[dict[int, np.void]] = [{} for _ in plan.sources]
    sizes = [len(reader.indexes[name].samples) for name in plan.sources]
    wanted = np.minimum(SAMPLES_PER_SOURCE, np.minimum(sizes, plan.totals["samples"]))
    for start in range(0, len(plan.entries), _ENTRIES_AT_ONCE):
        if not (lacking := [source for source, rows in enumerate(found) if len(rows) < wanted[source]]):
            break
        entries = plan.entries[start : start + _ENTRIES_AT_ONCE]
        for source in lacking:
            own = entries[entries["source"] == source]
            for first in np.sort(np.unique(own["row"], return_index=True)[1])[:SAMPLES_PER_SOURCE]:
                found[source].setdefault(int(own[first]["row"]), own[first].copy())
    return {
        name: [_view(reader, entry) for entry in islice(rows.values(), SAMPLES_PER_SOURCE)]
        for name, rows in zip(plan.sources, found, strict=True)
    }


def _view(reader: PackReader, entry: np.void) -> SampleView:
    view = SampleView(*reader.index_of(entry).locate(int(entry["row"])), entry)
    try:
        rendered = reader.load(entry, np.random.default_rng(0))
    except BadSample as error:
        view.problem = str(error)
        return view
    view.pictures = list(map(_picture, rendered.pictures[:_MAX_PICTURES]))
    view.more_pictures = len(rendered.pictures) - len(view.pictures)
    runs = list(islice(_runs(reader, rendered), _MAX_RUNS + 1))
    view.runs = runs if len(runs) <= _MAX_RUNS else [*runs[:-1], Run("note", "the rest is not shown")]
    return view


def _picture(picture: Picture) -> PictureView:
    tiles, thumbnail = (picture.tiles[:-1], picture.tiles[-1:]) if len(picture.tiles) > 1 else (picture.tiles, None)
    rows = len(tiles) // picture.columns
    return PictureView(_jpeg(tiles, rows), picture.columns, rows, None if thumbnail is None else _jpeg(thumbnail, 1))


def _jpeg(tiles: Tensor, rows: int) -> str:
    size, columns = tiles.shape[-1], len(tiles) // rows
    whole = tiles.view(rows, columns, 3, size, size).permute(0, 3, 1, 4, 2).reshape(rows * size, columns * size, 3)
    image, file = Image.fromarray(whole.numpy()), BytesIO()
    image.thumbnail((columns * _MAX_TILE_PIXELS, rows * _MAX_TILE_PIXELS))
    image.save(file, "JPEG", quality=85)
    return data_url("jpeg", file.getvalue())


def _runs(reader: PackReader, rendered: Rendered) -> Iterator[Run]:
    def kind_of(pair: tuple[int, int]) -> str:
        token, label = pair
        return (
            "image" if token == reader.chat.image_context_id else "context" if label == UNSUPERVISED else "supervised"
        )

    for kind, pairs in groupby(zip(*rendered.text, strict=True), kind_of):
        ids = [token for token, _ in pairs]
        text = f"{len(ids):,} image tokens" if kind == "image" else reader.chat.decode(ids)
        if len(text) <= _MAX_CHARACTERS:
            yield Run(kind, text)
        else:
            half = _MAX_CHARACTERS // 2
            yield from (
                Run(kind, text[:half]),
                Run("note", f"{len(text) - 2 * half:,} more characters"),
                Run(kind, text[-half:]),
            )
