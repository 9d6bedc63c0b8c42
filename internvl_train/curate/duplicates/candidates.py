"""Lists for each sample the earlier ones that it may be a copy of. Each rank holds only its share of the hashes."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from enum import IntEnum, auto
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from internvl_train.curate.changes import Changes
from internvl_train.curate.duplicates.exchange import Exchange, Records, exchanging
from internvl_train.curate.duplicates.fingerprints import FINGERPRINT, NUMBERED_FINGERPRINT
from internvl_train.curate.duplicates.neighbours import contradictions, first_copies, keep_nearest, near_pairs, pairs_of
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.row_state import RowState
from internvl_train.curate.runner.verdict_log import VerdictLog
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.io.atomic import atomic_file, atomic_folder, remove_folder
from internvl_train.io.cache import cache_key, mark_as_used
from internvl_train.io.seals import build_once, is_folder_intact, seal_folder

# Stored work is found by these names. A part's export is a folder with the three files.
_CANDIDATES_FOLDER = "suspects"
_FINGERPRINTS_FILE = "prints"
_ROW_INDICES_FILE = "places"
# This lists [index in the export, name, changes] for each sample that is not simply its row.
_CHANGED_SAMPLES_FILE = "changed"
_ROW_INDEX = np.dtype("<i4")
# A sample's number is that of its part, shifted by this, plus its index in the part's export.
_PART_SHIFT = 32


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
    changes: Changes | None
    is_made: bool


class _Export(NamedTuple):
    """What is needed of a part's export to name its samples."""

    row_indices: list[int]
    changed: dict[int, tuple[str, Changes]]

    def sample(self, index: int) -> tuple[int, str, Changes | None]:
        """Return a sample's row index, name and changes."""
        row_index = self.row_indices[index]
        name, changes = self.changed.get(index, (str(row_index), None))
        return row_index, name, changes


def find_candidates(
    title: str,
    fingerprint_of: Callable[[RowState], str],
    text_similarity: float | None,
    verdict_log: VerdictLog,
    parts: Sequence[Part],
    work_dir: Path,
    workers: PartWorkers,
) -> Path:
    """Return a folder with a JSON file for each part, which holds `[[sample's name, [Candidate, ...]], ...]`.

    `fingerprint_of` gives a sample's in hex, or nothing. Without `text_similarity`, no near copies are looked for.
    """
    exports = workers.map(f"{title}: gathering", partial(_export_fingerprints, verdict_log, fingerprint_of), parts)
    key = cache_key([str(export) for export in exports], [part.key for part in parts], text_similarity)
    folder = work_dir / _CANDIDATES_FOLDER / key
    distributed = workers.distributed
    if distributed.on_main(partial(_can_be_reused, folder)):
        return folder
    with ExitStack() as publishing:
        draft = distributed.on_main(lambda: publishing.enter_context(atomic_folder(folder)))
        with exchanging(folder.parent, distributed) as exchange:
            pairs_by_relation = _find_pairs(exports, text_similarity, exchange)
            distributed.on_each(partial(_write_candidates, pairs_by_relation, parts, exports, draft))
        distributed.on_main(partial(seal_folder, draft))
        distributed.on_main(publishing.close)
    return folder


def _can_be_reused(folder: Path) -> bool:
    if is_folder_intact(folder):
        mark_as_used(folder)
        return True
    if folder.exists():
        remove_folder(folder)
    return False


def _export_fingerprints(verdict_log: VerdictLog, fingerprint_of: Callable[[RowState], str], part: Part) -> Path:
    """Write the fingerprints of the part's samples that no step has stopped. The folder is named for its contents."""
    states = [state for state in verdict_log.row_states(part) if not state.stopped_by and fingerprint_of(state)]
    changed = [(index, state.name, state.changes) for index, state in enumerate(states) if state.changes]
    contents = {
        _FINGERPRINTS_FILE: bytes.fromhex("".join(map(fingerprint_of, states))),
        _ROW_INDICES_FILE: np.array([state.row_index for state in states], _ROW_INDEX).tobytes(),
        _CHANGED_SAMPLES_FILE: json.dumps(changed).encode(),
    }
    digest = hashlib.sha256(b"".join(file_name.encode() + content for file_name, content in contents.items()))
    folder = part.folder / digest.hexdigest()[:32]

    def write(draft: Path) -> None:
        for file_name, content in contents.items():
            (draft / file_name).write_bytes(content)

    build_once(folder, write)
    return folder


def _find_pairs(exports: Sequence[Path], text_similarity: float | None, exchange: Exchange) -> dict[Relation, Records]:
    """Pair each exact copy with its original, and each original with those that resemble or contradict it.

    A rank gets the pairs of the samples in its own parts, sorted by the sample.
    """
    fingerprints = _read_own_fingerprints(exports, exchange.distributed.rank, exchange.distributed.world_size)
    fingerprints = exchange.by_remainder(fingerprints, fingerprints["exact_digest"].astype("S4").view(np.uint32))
    first_copy = first_copies(fingerprints)
    is_original = first_copy == np.arange(len(first_copy))
    copies = pairs_of(fingerprints["sample"][~is_original], fingerprints["sample"][first_copy[~is_original]])
    fingerprints = fingerprints[is_original]  # This frees the full array before the sorts.

    pairs_by_relation = {Relation.EXACT_COPY: copies}
    if text_similarity is not None:
        pairs_by_relation[Relation.SIMILAR] = near_pairs(fingerprints, text_similarity, exchange)
    pairs_by_relation[Relation.CONTRADICTION] = contradictions(fingerprints, exchange)
    return {
        relation: keep_nearest(exchange.by_remainder(pairs, pairs["sample"] >> _PART_SHIFT))
        for relation, pairs in pairs_by_relation.items()
    }


def _read_own_fingerprints(exports: Sequence[Path], rank: int, world_size: int) -> Records:
    paths = {number: exports[number] / _FINGERPRINTS_FILE for number in range(rank, len(exports), world_size)}
    total = sum(path.stat().st_size for path in paths.values()) // FINGERPRINT.itemsize
    fingerprints = np.empty(total, NUMBERED_FINGERPRINT)
    start = 0
    for part_number, path in paths.items():
        of_part = np.fromfile(path, FINGERPRINT)
        stop = start + len(of_part)
        fingerprints[list(FINGERPRINT.names or ())][start:stop] = of_part
        fingerprints["sample"][start:stop] = (part_number << _PART_SHIFT) + np.arange(len(of_part))
        start = stop
    return fingerprints


def _write_candidates(
    pairs_by_relation: dict[Relation, Records],
    parts: Sequence[Part],
    exports: Sequence[Path],
    folder: Path,
    rank: int,
    world_size: int,
) -> None:
    """Write the file of each part that falls to this rank."""
    # Each export is read once for the samples that are wanted of it, since all of them would not fit in memory.
    wanted = np.unique(
        np.concatenate([pairs[name] for pairs in pairs_by_relation.values() for name in ("sample", "other")])
    )
    read_export = lru_cache(maxsize=1)(_read_export)
    samples = {}
    for sample in wanted.tolist():
        part_number, index = divmod(sample, 2**_PART_SHIFT)
        samples[sample] = read_export(exports[part_number]).sample(index)

    samples_by_relation = {relation: pairs["sample"].copy() for relation, pairs in pairs_by_relation.items()}
    for part_number in range(rank, len(parts), world_size):
        bounds = [part_number << _PART_SHIFT, (part_number + 1) << _PART_SHIFT]
        candidates: dict[str, list[Candidate]] = {}
        for relation, pairs in pairs_by_relation.items():
            start, stop = samples_by_relation[relation].searchsorted(bounds)
            for sample, other, _ in pairs[start:stop].tolist():
                _, name, _ = samples[sample]
                row_index, other_name, changes = samples[other]
                # An exact copy is neither compared nor shown, so its original needs no changes.
                changes = None if relation is Relation.EXACT_COPY else changes
                is_made = other_name != str(row_index)
                candidate = Candidate(parts[other >> _PART_SHIFT].key, row_index, relation, changes, is_made)
                candidates.setdefault(name, []).append(candidate)
        with atomic_file(folder / f"{parts[part_number].key}.json") as file:
            file.write(json.dumps(list(candidates.items())).encode())


def _read_export(export: Path) -> _Export:
    changed = json.loads((export / _CHANGED_SAMPLES_FILE).read_bytes())
    row_indices = np.fromfile(export / _ROW_INDICES_FILE, _ROW_INDEX).tolist()
    return _Export(row_indices, {index: (name, changes) for index, name, changes in changed})
