"""Gathers all parts' fingerprints on one rank, and lists for each sample the earlier ones that it may be a copy of."""

import hashlib
import json
from collections.abc import Sequence
from enum import IntEnum, auto
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from internvl_train.curate.duplicates.fingerprints import FINGERPRINT
from internvl_train.curate.duplicates.neighbours import contradictions, first_copies, near_pairs
from internvl_train.curate.duplicates.step import Duplicates
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.verdict_log import VerdictLog
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.data.tables import IntArray
from internvl_train.io.cache import cache_key
from internvl_train.io.seals import build_once

# Stored work is found by these names. A part's export is a folder with the three files.
_CANDIDATES_FOLDER = "suspects"
_FINGERPRINTS_FILE = "prints"
_ROW_INDICES_FILE = "places"
_REWRITTEN_TEXTS_FILE = "texts"
_ROW_INDEX = np.dtype("<i4")


class Relation(IntEnum):
    """What the fingerprints say of two samples."""

    EXACT_COPY = auto()
    SIMILAR = auto()
    CONTRADICTION = auto()


class Candidate(NamedTuple):
    """A sample that another may copy or contradict. It is stored as a JSON list of these fields."""

    part_key: str
    # Rows count from 0 in their part.
    row_index: int
    relation: Relation
    # Its turns' texts, if a step has rewritten them and a comparison needs them.
    rewritten_texts: list[str] | None


class _Matches(NamedTuple):
    """Pairs of samples, as arrays of shape [pairs] sorted by `sample`. Samples are numbered through all the parts."""

    sample: IntArray
    other: IntArray
    relation: IntArray


def find_candidates(
    step: Duplicates,
    examined_sources: frozenset[str],
    verdict_log: VerdictLog,
    parts: Sequence[Part],
    work_dir: Path,
    workers: PartWorkers,
) -> Path:
    """Return a folder with a JSON file for each part, which holds `[[row index, [Candidate, ...]], ...]`."""
    # Of two copies the earlier stays, so the sources that cannot lose any come first.
    exempt_parts = [part for part in parts if part.source_name not in examined_sources]
    examined_parts = [part for part in parts if part.source_name in examined_sources]
    parts = exempt_parts + examined_parts

    exports = workers.map(f"{step.name}: gathering", partial(_export_fingerprints, verdict_log, str(step.name)), parts)
    settings = [step.VERSION, step.near, step.text_similarity]
    key = cache_key([str(export) for export in exports], [part.key for part in parts], settings)
    folder = work_dir / _CANDIDATES_FOLDER / key
    workers.distributed.on_main(lambda: build_once(folder, partial(_write_candidates, step, parts, exports)))
    return folder


def _export_fingerprints(verdict_log: VerdictLog, step_name: str, part: Part) -> Path:
    """Write the fingerprints of the part's samples that no step has stopped. The folder is named for its contents."""
    states = [state for state in verdict_log.row_states(part) if not state.stopped_by]
    contents = {
        _FINGERPRINTS_FILE: bytes.fromhex("".join(state.verdicts[step_name].note for state in states)),
        _ROW_INDICES_FILE: np.array([state.row_index for state in states], _ROW_INDEX).tobytes(),
        _REWRITTEN_TEXTS_FILE: json.dumps([(state.row_index, state.texts) for state in states if state.texts]).encode(),
    }
    folder = part.folder / hashlib.sha256(b"".join(contents.values())).hexdigest()[:32]

    def write(draft: Path) -> None:
        for file_name, content in contents.items():
            (draft / file_name).write_bytes(content)

    build_once(folder, write)
    return folder


def _write_candidates(step: Duplicates, parts: Sequence[Part], exports: Sequence[Path], folder: Path) -> None:
    row_indices_by_part = [np.fromfile(export / _ROW_INDICES_FILE, _ROW_INDEX) for export in exports]
    row_indices = np.concatenate(row_indices_by_part)  # [samples]
    # Part p has the samples from `part_bounds[p]` up to `part_bounds[p + 1]`.
    part_bounds = np.cumsum([0, *map(len, row_indices_by_part)])
    matches = _find_matches(step, exports, part_bounds)

    # An exact copy is neither compared nor shown, so its original needs no texts.
    needs_texts = np.zeros(len(row_indices), bool)
    needs_texts[matches.other[matches.relation != Relation.EXACT_COPY]] = True
    texts_by_part = [
        _read_rewritten_texts(export, row_indices[start:stop][needs_texts[start:stop]])
        for export, (start, stop) in zip(exports, pairwise(part_bounds), strict=True)
    ]

    other_parts = np.searchsorted(part_bounds, matches.other, "right") - 1
    match_bounds = np.searchsorted(matches.sample, part_bounds)
    for part, (start, stop) in zip(parts, pairwise(match_bounds), strict=True):
        candidates: dict[int, list[Candidate]] = {}
        for row, other_part, other_row, relation in zip(
            row_indices[matches.sample[start:stop]].tolist(),
            other_parts[start:stop].tolist(),
            row_indices[matches.other[start:stop]].tolist(),
            matches.relation[start:stop].tolist(),
            strict=True,
        ):
            texts = texts_by_part[other_part].get(other_row)
            candidate = Candidate(parts[other_part].key, other_row, Relation(relation), texts)
            candidates.setdefault(row, []).append(candidate)
        (folder / f"{part.key}.json").write_text(json.dumps(list(candidates.items())))


def _find_matches(step: Duplicates, exports: Sequence[Path], part_bounds: IntArray) -> _Matches:
    """Pair each exact copy with its original, and each original with those that resemble or contradict it."""
    fingerprints = np.empty(part_bounds[-1], FINGERPRINT)
    for export, (start, stop) in zip(exports, pairwise(part_bounds), strict=True):
        fingerprints[start:stop] = np.fromfile(export / _FINGERPRINTS_FILE, FINGERPRINT)

    first_copy = first_copies(fingerprints)
    is_original = first_copy == np.arange(len(first_copy))
    copies = np.flatnonzero(~is_original)
    originals = np.flatnonzero(is_original)
    fingerprints = fingerprints[is_original]  # This frees the full array before the sorts.
    groups = [_with_relation(copies, first_copy[copies], Relation.EXACT_COPY)]
    if step.near:
        near = near_pairs(fingerprints, step.text_similarity)
        groups.append(_with_relation(originals[near.later], originals[near.earlier], Relation.SIMILAR))
    contradicted, contradicting = contradictions(fingerprints)
    groups.append(_with_relation(originals[contradicted], originals[contradicting], Relation.CONTRADICTION))

    samples, others, relations = map(np.concatenate, zip(*groups, strict=True))
    order = np.argsort(samples, kind="stable")
    return _Matches(samples[order], others[order], relations[order])


def _with_relation(samples: IntArray, others: IntArray, relation: Relation) -> _Matches:
    return _Matches(samples, others, np.full(len(samples), relation, np.int8))


def _read_rewritten_texts(export: Path, row_indices: NDArray[np.int32]) -> dict[int, list[str]]:
    """Return by row index the texts of those of the rows that a step has rewritten."""
    wanted = set(row_indices.tolist())
    if not wanted:
        return {}
    rewritten = json.loads((export / _REWRITTEN_TEXTS_FILE).read_bytes())
    return {row_index: texts for row_index, texts in rewritten if row_index in wanted}
