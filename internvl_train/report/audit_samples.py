"""Draws the samples that `audit` looks at, and keeps of each what the page needs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from io import BytesIO
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from internvl_train.config import Source
from internvl_train.curate.item import Item
from internvl_train.curate.models.encoders import embed_pictures, embed_texts
from internvl_train.curate.runner.decisions import Decisions
from internvl_train.curate.runner.part_reader import read_parts
from internvl_train.curate.runner.parts import BLANK_LINE_DIGEST, Part
from internvl_train.curate.runner.row_state import pair_with_rows
from internvl_train.curate.runner.sampling import choose_rows
from internvl_train.curate.runner.verdict_log import VerdictLog
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.distributed.ranks import SINGLE_RANK
from internvl_train.distributed.workers import map_in_threads
from internvl_train.errors import BadSample
from internvl_train.io.progress import progress
from internvl_train.report.pages import data_url

_BATCH_SIZE = 32
_THUMBNAIL_SIDE = 96
# An embedding model reads a few hundred tokens, and a font is judged well enough by as many characters.
_MAX_CHARACTERS = 2000


@dataclass
class AuditedSource:
    name: str
    is_validation: bool
    rows: int = 0
    unreadable: int = 0
    drawn: int = 0

    @property
    def weight(self) -> float:
        """How many rows each drawn sample stands for."""
        return self.rows / max(1, self.drawn)


@dataclass
class AuditedSample:
    source: AuditedSource
    place: str
    # These are its questions and its answers.
    texts: list[str]
    # This is of its first picture, as a data: URL.
    thumbnail: str | None = None
    # The keys are `image` and `text`, as far as the sample has them.
    embeddings: dict[str, NDArray[np.float32]] = field(default_factory=dict)


@dataclass(frozen=True)
class Sampler:
    samples_per_source: int
    image_model: str
    text_model: str
    cache_dir: Path

    def draw(
        self, sources: Mapping[str, Source], is_validation: bool
    ) -> tuple[list[AuditedSource], list[AuditedSample]]:
        audited_sources = []
        samples = []
        self.cache_dir.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self.cache_dir, prefix=".audit-") as work_dir:
            workers = PartWorkers(SINGLE_RANK)
            all_parts = read_parts(dict(sources), Path(work_dir), self.cache_dir, workers, text_is_optional_in=sources)
            for name in sources:
                parts = [part for part in all_parts if part.source_name == name]
                source = AuditedSource(name, is_validation)
                source.unreadable = sum(len(part.bad_rows()) for part in parts)
                source.rows = sum(map(_count_rows, parts)) - source.unreadable
                samples += self._samples_of(source, choose_rows(parts, self.samples_per_source))
                audited_sources.append(source)
        return audited_sources, samples

    def _samples_of(self, source: AuditedSource, parts: list[Part]) -> list[AuditedSample]:
        samples: list[AuditedSample] = []
        items = _chosen_items(parts)
        with progress(f"Embedding {source.name}", min(source.rows, self.samples_per_source)) as report:
            while batch := list(islice(items, _BATCH_SIZE)):
                samples += self._embedded(source, batch)
                report(len(samples))
        source.drawn = len(samples)
        return samples

    def _embedded(self, source: AuditedSource, items: list[Item]) -> list[AuditedSample]:
        samples = []
        with_pictures = []
        for item, picture in zip(items, map_in_threads(_first_picture, items), strict=True):
            if isinstance(picture, BadSample):
                source.rows -= 1
                source.unreadable += 1
                continue
            texts = [text[:_MAX_CHARACTERS] for text in (*item.questions, *item.answers) if text]
            sample = AuditedSample(source, f"{item.part.file_name}, row {item.row}", texts)
            samples.append(sample)
            if picture:
                sample.thumbnail = _thumbnail_of(picture)
                with_pictures.append((sample, picture))
        if with_pictures:
            embeddings = embed_pictures(self.image_model, [picture for _, picture in with_pictures])
            for (sample, _), embedding in zip(with_pictures, embeddings, strict=True):
                sample.embeddings["image"] = embedding
        if with_texts := [sample for sample in samples if sample.texts]:
            embeddings = embed_texts(
                self.text_model, [" ".join(sample.texts)[:_MAX_CHARACTERS] for sample in with_texts]
            )
            for sample, embedding in zip(with_texts, embeddings, strict=True):
                sample.embeddings["text"] = embedding
        return samples


def _count_rows(part: Part) -> int:
    return int((part.row_table()["digest"] != BLANK_LINE_DIGEST).sum())


def _chosen_items(parts: list[Part]) -> Iterator[Item]:
    for part in parts:
        if part.chosen_rows:
            for state, row in pair_with_rows(part, VerdictLog(Decisions()).row_states(part)):
                if row:
                    yield Item(part, state.row_index, row)


def _first_picture(item: Item) -> Image.Image | BadSample | None:
    try:
        return next(item.pictures(), None)
    except BadSample as error:
        return error


def _thumbnail_of(picture: Image.Image) -> str:
    small = picture.copy()
    small.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    file = BytesIO()
    small.save(file, "WEBP", quality=50)
    return data_url("webp", file.getvalue())
