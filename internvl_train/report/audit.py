"""Writes the page of `audit`: maps of the data's embeddings, its largest concepts, and the fonts for its languages."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.manifold import TSNE

from internvl_train.config import Source
from internvl_train.curate.concepts.clusters import CONCEPT_SIMILARITY, find_concepts
from internvl_train.errors import UserError
from internvl_train.io.atomic import is_occupied
from internvl_train.io.progress import print_line
from internvl_train.report.audit_samples import AuditedSample, Sampler
from internvl_train.report.charts import source_colour
from internvl_train.report.fonts import languages_of, load_fonts, render_texts
from internvl_train.report.pages import AUDIT, write_page
from internvl_train.wording import counted, shortened

_MIN_SAMPLES_PER_SOURCE = 20
_MAX_PERPLEXITY = 30
_MIN_SAMPLES_FOR_A_MAP = 4
_CONCEPTS_SHOWN = 10
_MIN_CONCEPT_SAMPLES = 3
_EXAMPLES_PER_CONCEPT = 8
_SHOWN_CHARACTERS = 160
_RENDERED_LINES_PER_LANGUAGE = 1000


@dataclass(frozen=True)
class Audit:
    """The command's arguments."""

    title: str
    training: Mapping[str, Source]
    validation: Mapping[str, Source]
    samples: int
    image_model: str
    text_model: str
    font_paths: Sequence[Path]
    # A language with fewer fonts is marked, and is rendered into `render_dir` if there is one.
    min_fonts: int
    render_dir: Path | None
    cache_dir: Path


def write_audit(audit: Audit, path: Path) -> None:
    if audit.render_dir and not audit.font_paths:
        raise UserError("--render: needs fonts to render in. Name them with --fonts.")
    if audit.render_dir and is_occupied(audit.render_dir):
        raise UserError(f"--render: {audit.render_dir} already exists, and would be overwritten. Name a new folder.")
    fonts = load_fonts(audit.font_paths)

    per_source = max(_MIN_SAMPLES_PER_SOURCE, audit.samples // (len(audit.training) + len(audit.validation)))
    sampler = Sampler(per_source, audit.image_model, audit.text_model, audit.cache_dir)
    training_sources, training = sampler.draw(audit.training, is_validation=False)
    validation_sources, validation = sampler.draw(audit.validation, is_validation=True)
    sources = training_sources + validation_sources
    # A source has one colour in training and in validation.
    colours = {
        name: source_colour(number) for number, name in enumerate(dict.fromkeys(source.name for source in sources))
    }
    languages = languages_of((text for sample in training for text in sample.texts), fonts)

    kinds = ("image", "text")
    write_page(
        path,
        AUDIT,
        filters={"colour": lambda source: colours[source.name], "start": _start_of},
        title=audit.title,
        audit=audit,
        sources=sources,
        maps={kind: points for kind in kinds if (points := _map_of(training + validation, kind))},
        concepts={kind: _largest_concepts(training, kind) for kind in kinds},
        similarity=CONCEPT_SIMILARITY,
        fonts=fonts,
        languages=languages,
    )
    if audit.render_dir:
        with_few_fonts = [language for language in languages if len(language.covering_fonts) < audit.min_fonts]
        if not with_few_fonts:
            print_line(f"Each language has {counted(audit.min_fonts, 'font')}, so none is rendered. Raise --min-fonts.")
            return
        pictures = render_texts(with_few_fonts, _RENDERED_LINES_PER_LANGUAGE, audit.render_dir)
        print_line(f"Rendered {counted(pictures, 'line')}, which {audit.render_dir / 'meta.json'} lists as a source.")


def _start_of(sample: AuditedSample) -> str:
    return shortened(" ".join(sample.texts), _SHOWN_CHARACTERS)


def _map_of(samples: list[AuditedSample], kind: str) -> list[tuple[AuditedSample, float, float]]:
    """Return each sample that has this kind of embedding, with its place on the map from 0 to 1."""
    samples = [sample for sample in samples if kind in sample.embeddings]
    if len(samples) < _MIN_SAMPLES_FOR_A_MAP:
        return []
    embeddings = np.stack([sample.embeddings[kind] for sample in samples])
    # t-SNE starts from the embeddings' spread, which equal ones do not have.
    embeddings += np.random.default_rng(0).normal(0, 1e-5, embeddings.shape)
    places = TSNE(perplexity=min(_MAX_PERPLEXITY, (len(samples) - 1) / 3), random_state=0).fit_transform(embeddings)
    places = (places - places.min(0)) / np.ptp(places, axis=0).clip(min=1e-9)
    return [(sample, x, y) for sample, (x, y) in zip(samples, places.tolist(), strict=True)]


def _largest_concepts(samples: list[AuditedSample], kind: str) -> list[dict[str, Any]]:
    """Return the concepts with the most rows. Sources are drawn from unevenly, so samples count by their weights."""
    samples = [sample for sample in samples if kind in sample.embeddings]
    if not samples:
        return []
    all_rows = sum(sample.source.weight for sample in samples)
    concepts: list[dict[str, Any]] = []
    for concept in find_concepts(np.stack([sample.embeddings[kind] for sample in samples]), CONCEPT_SIMILARITY):
        members = [samples[index] for index in concept.members]
        if len(members) < _MIN_CONCEPT_SAMPLES:
            continue
        rows_by_source = defaultdict[str, float](float)
        for member in members:
            rows_by_source[member.source.name] += member.source.weight
        rows = sum(rows_by_source.values())
        shares = sorted(((of_source / rows, name) for name, of_source in rows_by_source.items()), reverse=True)
        examples = members[:_EXAMPLES_PER_CONCEPT]
        concepts.append({"rows": round(rows), "share": rows / all_rows, "sources": shares, "examples": examples})
    return sorted(concepts, key=lambda concept: -concept["share"])[:_CONCEPTS_SHOWN]
