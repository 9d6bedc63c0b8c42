"""Finds each sample's likeliest earlier copies by sorting, without comparing all pairs.

Samples are sorted by a few bytes of their fingerprints and compared with their neighbours, and then again by other
bytes. Unlike buckets, a window stays small when a million samples share one question or one look.
Here a sample is its index in the array of fingerprints.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from internvl_train.curate.duplicates.pictures import MAX_PHASH_DISTANCE
from internvl_train.curate.duplicates.texts import SIGNATURE_BYTES
from internvl_train.data.tables import IntArray

MAX_CANDIDATES = 3
# After each sort, a sample is compared with this many that follow it.
_WINDOW = 3
# 16 bytes of MinHash estimate a similarity this badly, once in some thousand times.
_SIGNATURE_ERROR = 0.4
# A sort key takes this many bytes each from the text and the pHash. The next key starts `_KEY_STRIDE` bytes on.
_KEY_BYTES = 4
_KEY_STRIDE = 2
_BITS_PER_BYTE = 8


class Pairs(NamedTuple):
    """Pairs of samples that may be copies, as three arrays of shape [pairs]."""

    later: IntArray
    earlier: IntArray
    # How far apart their fingerprints are, in bits.
    distance: IntArray

    def select(self, selection: NDArray[Any]) -> "Pairs":
        return Pairs(self.later[selection], self.earlier[selection], self.distance[selection])


def first_copies(fingerprints: NDArray[Any]) -> IntArray:
    """Return for each sample the first one that is exactly the same, which may be itself."""
    _, first_of_group, group = np.unique(fingerprints["exact_digest"], return_index=True, return_inverse=True)
    return first_of_group[group]


def contradictions(fingerprints: NDArray[Any]) -> tuple[IntArray, IntArray]:
    """Return each sample whose claim is contradicted, and one that contradicts it."""
    samples = np.flatnonzero(fingerprints["subject"])
    samples = samples[np.lexsort((fingerprints["claim"][samples], fingerprints["subject"][samples]))]
    subjects = fingerprints["subject"][samples]
    # A subject's claims are sorted, so if any differs from a sample's, the first or the last does.
    firsts = samples[subjects.searchsorted(subjects, "left")]
    lasts = samples[subjects.searchsorted(subjects, "right") - 1]
    claims = fingerprints["claim"]
    others = np.where(claims[samples] == claims[firsts], lasts, firsts)
    is_contradicted = claims[samples] != claims[others]
    return samples[is_contradicted], others[is_contradicted]


def near_pairs(fingerprints: NDArray[Any], text_similarity: float) -> Pairs:
    """Pair each sample with up to `MAX_CANDIDATES` earlier ones, sorted by the later sample and then by distance."""
    max_text_distance = SIGNATURE_BYTES / 2 * (1 - text_similarity + _SIGNATURE_ERROR)
    signatures = np.ascontiguousarray(fingerprints["text_signature"])  # [samples, 32]
    phashes = np.ascontiguousarray(fingerprints["phash"]).view(np.uint64)  # [samples, 4]
    empty = np.empty(0, np.int64)
    best = Pairs(empty, empty, empty)
    for key in _sort_keys(fingerprints):
        order = np.argsort(key, kind="stable")
        neighbours = _close_neighbours(order, signatures[order], phashes[order], max_text_distance)
        best = _keep_nearest([best, *neighbours])
    return best


def _sort_keys(fingerprints: NDArray[Any]) -> Iterator[NDArray[np.uint64]]:
    # Equal texts meet under this key even if a long template fills their signatures.
    yield _interleave(fingerprints["text_digest"], fingerprints["phash"][:, :_KEY_BYTES])
    for start in range(0, SIGNATURE_BYTES, _KEY_STRIDE):
        columns = np.arange(start, start + _KEY_BYTES) % SIGNATURE_BYTES
        yield _interleave(fingerprints["text_signature"][:, columns], fingerprints["phash"][:, columns])


def _interleave(text_bytes: NDArray[np.uint8], phash_bytes: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """Join two arrays of shape [samples, 4] into one number for each sample, taking a byte from each in turn."""
    key_bytes = np.ascontiguousarray(np.stack([text_bytes, phash_bytes], axis=2)).reshape(-1, 2 * _KEY_BYTES)
    return key_bytes.view(">u8")[:, 0].astype(np.uint64)


def _close_neighbours(
    samples: IntArray, signatures: NDArray[np.uint8], phashes: NDArray[np.uint64], max_text_distance: float
) -> Iterator[Pairs]:
    """Yield the pairs within the window whose texts and pictures are both close. All three arrays are in one order."""
    for gap in range(1, _WINDOW + 1):
        differs = signatures[gap:] != signatures[:-gap]
        # The even bytes are the answers' and the odd ones the prompts'. Both must be close.
        text_distance = np.maximum(differs[:, 0::2].sum(1), differs[:, 1::2].sum(1))
        positions = np.flatnonzero(text_distance <= max_text_distance)

        phash_distance = np.bitwise_count(phashes[positions + gap] ^ phashes[positions]).sum(1, dtype=np.int64)
        looks_alike = phash_distance <= MAX_PHASH_DISTANCE
        positions = positions[looks_alike]

        left = samples[positions]
        right = samples[positions + gap]
        yield Pairs(
            later=np.maximum(left, right),
            earlier=np.minimum(left, right),
            distance=phash_distance[looks_alike] + _BITS_PER_BYTE * text_distance[positions],
        )


def _keep_nearest(groups: list[Pairs]) -> Pairs:
    """Merge groups of pairs, and keep the few nearest of each later sample, once each."""
    pairs = Pairs(
        later=np.concatenate([group.later for group in groups]),
        earlier=np.concatenate([group.earlier for group in groups]),
        distance=np.concatenate([group.distance for group in groups]),
    )
    pairs = pairs.select(np.lexsort((pairs.earlier, pairs.distance, pairs.later)))  # The last key sorts first.

    is_new = np.ones(len(pairs.later), bool)
    is_new[1:] = (pairs.later[1:] != pairs.later[:-1]) | (pairs.earlier[1:] != pairs.earlier[:-1])
    pairs = pairs.select(is_new)

    # A pair is one too many if the pair `MAX_CANDIDATES` before it has the same later sample.
    is_among_nearest = np.ones(len(pairs.later), bool)
    is_among_nearest[MAX_CANDIDATES:] = pairs.later[MAX_CANDIDATES:] != pairs.later[:-MAX_CANDIDATES]
    return pairs.select(is_among_nearest)
