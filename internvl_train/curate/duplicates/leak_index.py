"""Builds and reads the index in which a training sample's hashes are looked up among those of the test sets.

A target is what must not leak: one picture of a test sample with one of its questions, or a question of a test sample
without pictures.
The index maps 64-bit keys to targets. A picture's keys are the bands of its pHash, and a question's are the hashes of
its shingles and of the whole question.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from internvl_train.curate.duplicates.questions import question_words
from internvl_train.curate.duplicates.texts import shingle_hashes
from internvl_train.curate.image_statistics import BLANK_CONTRAST, PHASH_BYTES
from internvl_train.curate.item import Item
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.curate.words import word_count
from internvl_train.data.sources.containers import Row
from internvl_train.errors import BadSample, UserError
from internvl_train.io.cache import mark_as_used
from internvl_train.io.seals import build_once, is_folder_intact

Keys = NDArray[np.uint64]

_SHINGLE_WORDS = 8
# A shorter question, such as "Which of the following statements is not true?", is anyone's. It counts only whole.
_MIN_DISTINCTIVE_WORDS = 12
# A shingle that is in more test questions than this is part of their template.
_MAX_QUESTIONS_PER_SHINGLE = 3

NO_PICTURE = -1
# Targets are stored in this layout, with these names.
_TARGET = np.dtype(
    [
        ("part", "<i4"),  # The index among the test sets' parts
        ("place", "<i4"),  # The row's index in that part
        ("picture", "<i4"),  # The index among the sample's pictures, or `NO_PICTURE`
        ("question", "<u8"),  # The hash of one of the sample's questions
        ("sketch", "u1", PHASH_BYTES),  # The picture's pHash
        ("digest", "S32"),  # The SHA-256 of the picture's pixels
    ]
)


class _Target(NamedTuple):
    """A target of one part, with its keys, before it is stored."""

    row_index: int
    question_hash: int
    keys: Keys
    picture_index: int = NO_PICTURE
    phash: bytes = bytes(PHASH_BYTES)
    digest: bytes = b""

    def record(self, part_index: int) -> tuple[Any, ...]:
        """Return the fields of `_TARGET`, in order."""
        return part_index, self.row_index, self.picture_index, self.question_hash, list(self.phash), self.digest


@dataclass(frozen=True)
class LeakIndex:
    """The stored index, mapped into memory."""

    targets: NDArray[Any]  # [targets] of `_TARGET`
    # How many keys each target has, without a template's shingles and the whole question's key.
    key_counts: NDArray[np.int64]  # [targets]
    sorted_keys: Keys  # [keys]
    target_of_key: NDArray[np.int64]  # [keys]

    def look_up(self, keys: Keys) -> NDArray[np.int64]:
        """Return the indices of the targets that have any of the keys, once for each key that they have."""
        starts = np.searchsorted(self.sorted_keys, keys, "left")
        stops = np.searchsorted(self.sorted_keys, keys, "right")
        hits = [self.target_of_key[starts[index] : stops[index]] for index in np.flatnonzero(stops > starts)]
        return np.concatenate([np.empty(0, np.int64), *hits])


def questions_of(item: Item) -> list[str]:
    """A document has no questions, so its text stands for one."""
    return item.questions or item.answers


def hash_question(words: list[str]) -> int:
    return int(shingle_hashes(words, len(words))[0])


def whole_question_keys(question_hashes: Keys) -> Keys:
    """Invert the hashes, so that a whole question's key differs from that of a shingle with the same words."""
    return ~question_hashes


def shingle_keys(words: list[str]) -> Keys:
    return np.unique(shingle_hashes(words, _SHINGLE_WORDS))


def phash_keys(phash: bytes) -> Keys:
    """Return each band of two neighbouring bytes, with its position. A copy nearly always has one band unchanged."""
    positions = np.arange(PHASH_BYTES, dtype=np.uint64)
    phash_bytes = np.frombuffer(phash, np.uint8).astype(np.uint64)
    return (positions << np.uint64(16)) | (phash_bytes << np.uint64(8)) | np.roll(phash_bytes, 1)


def build_leak_index(test_parts: Sequence[Part], folder: Path, workers: PartWorkers) -> None:
    """Write the index to `folder`, unless it is there already. Every rank must call this."""
    if workers.distributed.on_main(partial(is_folder_intact, folder)):
        mark_as_used(folder)
        return
    targets_by_part = workers.map("Reading test sets", _targets_of_part, test_parts)
    workers.distributed.on_main(partial(build_once, folder, partial(_write_index, targets_by_part)))


@lru_cache(maxsize=4)
def load_leak_index(folder: Path) -> LeakIndex:
    def load(file_name: str) -> NDArray[Any]:
        return np.asarray(np.load(folder / file_name, mmap_mode="r"))

    return LeakIndex(
        targets=load("targets.npy"),
        key_counts=load("runs.npy"),
        sorted_keys=load("keys.npy"),
        target_of_key=load("owners.npy"),
    )


def _targets_of_part(part: Part) -> list[_Target]:
    bad_rows = part.bad_rows()
    targets = []
    for row_index, record in enumerate(part.scan()):
        if record is not None and row_index not in bad_rows and isinstance(record.row, Row):
            targets += _targets_of_sample(Item(part, row_index, record.row))
    return targets


def _targets_of_sample(item: Item) -> list[_Target]:
    try:
        pictures = item.picture_statistics
    except BadSample as error:
        raise UserError(
            f"test set, {item.part.describe_row(item.row_index)}: {error}. Mend or remove the row."
        ) from None

    targets = []
    for turn_number, question in enumerate(questions_of(item) or [""]):
        words = question_words(question)
        question_hash = hash_question(words)
        for picture_index, picture in enumerate(pictures):
            if picture.contrast > BLANK_CONTRAST:
                keys = phash_keys(picture.phash)
                targets.append(
                    _Target(item.row_index, question_hash, keys, picture_index, picture.phash, picture.digest)
                )
        is_distinctive = word_count(" ".join(words)) >= _MIN_DISTINCTIVE_WORDS
        # A short question in a later turn, such as "Why?", means nothing without the turns before it.
        if words and not pictures and (is_distinctive or turn_number == 0):
            keys = shingle_keys(words) if is_distinctive else np.empty(0, np.uint64)
            targets.append(_Target(item.row_index, question_hash, keys))
    return targets


def _write_index(targets_by_part: list[list[_Target]], folder: Path) -> None:
    records = []
    keys_by_target = []
    seen = set()
    for part_index, part_targets in enumerate(targets_by_part):
        for target in part_targets:
            identity = (target.question_hash, target.digest)
            if identity not in seen:
                seen.add(identity)
                records.append(target.record(part_index))
                keys_by_target.append(target.keys)
    targets = np.array(records, _TARGET)
    is_picture = targets["picture"] != NO_PICTURE
    keys = np.concatenate([np.empty(0, np.uint64), *keys_by_target])
    target_of_key = np.repeat(np.arange(len(targets)), [len(target_keys) for target_keys in keys_by_target])

    # Leave out the shingles of templates.
    _, group, group_sizes = np.unique(keys, return_inverse=True, return_counts=True)
    is_kept = (group_sizes[group] <= _MAX_QUESTIONS_PER_SHINGLE) | is_picture[target_of_key]
    keys = keys[is_kept]
    target_of_key = target_of_key[is_kept]
    key_counts = np.bincount(target_of_key, minlength=len(targets))

    # Whole questions have keys of their own, which no template can take away.
    question_targets = np.flatnonzero(~is_picture)
    keys = np.concatenate([keys, whole_question_keys(targets["question"][question_targets])])
    target_of_key = np.concatenate([target_of_key, question_targets])

    order = np.argsort(keys, kind="stable")
    np.save(folder / "targets.npy", targets)
    np.save(folder / "runs.npy", key_counts)
    np.save(folder / "keys.npy", keys[order])
    np.save(folder / "owners.npy", target_of_key[order])
